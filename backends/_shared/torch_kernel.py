"""What the kernels that ship in torch have in common."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import geometry, roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import DECODE_QUERIES, Call, Feature
from attn_dispatch.contract.kernel_backend import KernelBackend, Repair
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.requirements import Rule
from attn_dispatch.contract.strides import ALIGNMENT, is_aligned
from attn_dispatch.options.seqlens import Packed

from . import repairs, tiles
from .repairs import dense_mask_shape, round_up, tile_size

aten: Any = torch.ops.aten

GRID_LIMIT = 65535  # batch and heads are CUDA grid dimensions
INDEX_LIMIT = 2**31 - 1
BUILT_MASK_LIMIT = 2**29

COMMON_FEATURES = frozenset(
    {Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW, Feature.GQA, Feature.VALUE_DIM}
    | {Feature.DROPOUT, Feature.LSE, Feature.BACKWARD, Feature.LSE_GRAD}
)
# A kernel that takes an additive mask serves all of these through one.
MASKED_FEATURES = COMMON_FEATURES | {Feature.MASK, Feature.BIAS, Feature.BLOCK_SPARSE}
MASKED_FEATURES |= {Feature.PACKED, Feature.KV_LENGTHS, Feature.PAGED}

HEADS_FIT_THE_GRID = Rule(
    "feature",
    f"at most {GRID_LIMIT} heads",
    lambda call, _: call.heads > GRID_LIMIT and f"{call.heads} heads",
)
DROPOUT_LIMITS = Rule(
    "feature",
    "dropout_p under 1, and no dropout beside an LSE's gradient",
    lambda call, _: (
        (call.dropout_p == 1 or (call.dropout_p and Feature.LSE_GRAD in call.features))
        and f"dropout_p {call.dropout_p}"
    ),
)


def operators(*paths: str) -> Rule:
    """Private operators, by their paths under `torch`. Any release may drop one."""

    def missing(*_: object) -> str:
        absent = (p for p in paths if not hasattr(aten if "." in p else torch, p.split(".")[-1]))
        return ", ".join(f"no torch.{path}" for path in absent)

    return Rule("unavailable", "a torch with its operators", missing)


def fits_sdpa(call: Call) -> bool:
    """Whether SDPA's own arguments say all that the call hides."""
    from_the_end = call.is_causal and call.align != "top_left"
    return not (call.seqlens or call.block or call.window or from_the_end)


def _inexact_in_float32(call: Call, _: Machine) -> str | None:
    if not call.training or call.dtype != torch.float32:
        return None
    if call.kv_len == 1:  # its weight has no gradient, but each row leaves a rounding error
        return "1 key"
    width = max(call.head_dim, call.value_dim)
    if width <= 128:
        return None
    if min(call.q_len, call.kv_len) < 16:
        return f"lengths {call.q_len} and {call.kv_len} at head dim {width}"
    return f"a mask's gradient at head dim {width}" if call.bias_grad else None


EXACT_FLOAT32_GRADIENTS = Rule(
    "dtype",
    "to train in float32: several keys; past head dim 128, lengths from 16 and no mask's gradient",
    _inexact_in_float32,
)
BIAS_HAS_THE_QUERY_DTYPE = Rule(
    "dtype",
    "an additive mask in the query's dtype",
    lambda call, _: call.bias_dtype not in (None, call.dtype) and call.bias_dtype,
    fix="cast attn_mask",
)


def mask_elements(call: Call, is_native: bool) -> int:
    """The size of the additive mask that the kernel is handed."""
    if call.seqlens == "packed" and not is_native:
        count, heads, height, width = dense_mask_shape(call)
        return count * max(heads, call.bias_shape[1] if call.bias_shape else 1) * height * width
    shapes = (call.mask_shape if is_native else dense_mask_shape(call), call.bias_shape)
    given = [shape for shape in shapes if shape]
    if not given:
        return 0
    batch, heads, rows, _ = (max(sizes) for sizes in zip(*given, strict=True))
    if call.packed_queries and call.page_size:  # its queries are spread over a padded batch
        batch, rows = call.sequences, min(rows, call.max_q)
    return int(batch * heads * rows * call.kv_len)


def _as_run(call: Call, is_native: bool) -> Call:
    """The call with the sizes that the kernel gets."""
    is_tiled = call.seqlens == "packed" and not is_native
    return tiles.tiled_call(call, tile_size(call)) if is_tiled else call


def mask_fits(is_native: Callable[[Call], bool]) -> Rule:
    """Bounds the memory of a mask that we build, and the offsets into any."""

    def offence(call: Call, _: object) -> object:
        native = is_native(call)
        size = mask_elements(call, native)
        if (tiled := _as_run(call, native)) is not call:  # its keys are copied into each tile
            size = max(size, int(roofline.key_bytes(tiled)) // 8)
        return size > (INDEX_LIMIT if native else BUILT_MASK_LIMIT) and f"{size} elements"

    return Rule("seqlen", "a mask under 2^31 elements, or 2^29 if it has to be built", offence)


def entries_within_offsets(call: Call) -> int:
    """How many batch entries one launch can take."""
    width = round_up(max(call.head_dim, call.value_dim), 8)
    elements = call.heads * max(call.q_len, call.kv_len) * width
    if call.bias_grad:
        elements = max(elements, call.heads * call.q_len * round_up(call.kv_len, 16))
    return min(GRID_LIMIT, INDEX_LIMIT // max(elements, 1))


OFFSETS_FIT = Rule(
    "seqlen",
    "under 2^31 elements in each batch entry",
    lambda call, _: not entries_within_offsets(call) and f"lengths {call.q_len} and {call.kv_len}",
)
MASKED_RULES = (DROPOUT_LIMITS, BIAS_HAS_THE_QUERY_DTYPE, HEADS_FIT_THE_GRID, OFFSETS_FIT)


def masked_repairs(is_native: Callable[[Call], bool], takes_gqa: bool) -> tuple[Repair, ...]:
    """For a GPU kernel that takes an additive mask."""
    masks = (repairs.gather_pages, repairs.as_dense_mask(is_native))
    heads = () if takes_gqa else (repairs.fold_query_heads, repairs.repeat_kv_heads)
    rows = (repairs.pad_head_dim(8), repairs.realign)
    return *masks, repairs.split_batch(entries_within_offsets), *heads, *rows


def estimate(call: Call, machine: Machine, is_native: bool, efficiency: float) -> float:
    """A mask is built, then read for every head, and hides no work from the kernel."""
    mask_bytes = mask_elements(call, is_native) * call.dtype.itemsize
    copied = not is_native and call.seqlens
    call = _as_run(call, is_native)
    pairs = None if is_native else roofline.all_pairs(call)
    if machine.sm and call.q_len > DECODE_QUERIES:
        pairs = roofline.tiled_pairs(call, 128, pairs)
        efficiency *= min(max(call.head_dim, call.value_dim) / 64, 1)  # narrower ones are padded
    return roofline.seconds(
        call,
        machine,
        efficiency=efficiency * (0.7 if mask_bytes else 1),
        pairs=pairs,
        extra_bytes=4 * mask_bytes + (2 * roofline.key_bytes(call) if copied else 0),
        launches=(6 if machine.sm else 3) + (2 if mask_bytes else 0) + (0 if is_native else 15),
    )


def _is_readable(call: Call, bias: Tensor) -> bool:
    if bias.shape[3] != call.kv_len:
        return False
    if call.device == "cpu":
        return bias.stride(3) == 1
    # A row's last vector is read whole, and what lies beside a view may be NaN.
    return call.kv_len % 8 == 0 and is_aligned(bias)


def additive_mask(call: Call, x: Inputs) -> Tensor | None:
    """The mask and the bias as one tensor, with whole rows that start on 16 bytes."""
    mask, bias = x.mask, x.bias
    if mask is None and (bias is None or _is_readable(call, bias)):
        return bias
    if call.device == "cpu" and bias is None and mask is not None:
        seen, hidden = _seen_and_hidden(call.dtype)
        result = torch.where(mask, seen, hidden)
        if _is_readable(call, result):
            return result
    shapes = [part.shape[:3] for part in (mask, bias) if part is not None]
    padded = (*map(max, shapes[0], shapes[-1]), round_up(call.kv_len, 8))
    result = x.query.new_full(padded, -math.inf, dtype=call.bias_dtype)
    if padded[3] != call.kv_len:
        result = result[..., : call.kv_len]
    if bias is None:
        assert mask is not None
        return result.masked_fill_(mask, 0)
    result.copy_(bias)
    return result if mask is None else result.masked_fill_(~mask, -math.inf)


@contextlib.contextmanager
def for_later_calls() -> Iterator[None]:
    """Build a tensor that no mode has changed, and that autograd may save."""
    with torch_private.unobserved(), torch_private.no_function_modes(), torch.inference_mode(False):
        yield


@functools.cache
@for_later_calls()
def _seen_and_hidden(dtype: torch.dtype) -> tuple[Tensor, ...]:
    return torch.tensor([0, -math.inf], dtype=dtype, device="cpu").unbind()


def mark_empty_rows(lse: Tensor, additive: Tensor | None) -> Tensor:
    """Set the LSE of rows that an additive mask hides whole, which kernels leave at 0."""
    if additive is None:
        return lse
    return lse.masked_fill(additive.amax(-1) == -math.inf, -math.inf)


def lengths(call: Call, x: Inputs) -> tuple[Tensor | None, Tensor | None, int, int]:
    """The operators' four length arguments."""
    if isinstance(x.seqlens, Packed):
        return x.seqlens.cu_q, x.seqlens.cu_k, call.max_q, call.max_k
    return None, None, call.q_len, call.kv_len


def mark_idle_rows(lse: Tensor, packed: Packed) -> Tensor:
    """Set the LSE of the rows that packed kernels never write."""
    return lse.where(geometry.facing_rows(lse.shape[2], packed.cu_q, packed.cu_k), -math.inf)


def zero_idle_rows(own: Tensor, other: Tensor, *tensors: Tensor) -> None:
    """Zero the rows that packed kernels never write: outside any sequence, or facing none."""
    idle = ~geometry.facing_rows(tensors[0].shape[2], own, other)[:, None]
    for tensor in tensors:
        tensor.masked_fill_(idle, 0)


class TorchKernel(KernelBackend):
    """Adds the LSE's gradient, and guards the kernel from the layout of the output's."""

    empty_row_lse = 0.0  # what the backward kernel expects for a row with no key

    @abc.abstractmethod
    def kernel_backward(self, call: Call, x: Inputs, outputs: Outputs, grad: Tensor) -> Gradients:
        """`grad` is laid out as the output is."""

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        output, lse, grad = outputs.output, outputs.lse, grads.output
        assert lse is not None
        if call.return_lse:
            outputs = outputs._replace(lse=lse.masked_fill(lse == -math.inf, self.empty_row_lse))
        # cuDNN reuses a plan whatever the gradient's strides, and all three fault if misaligned.
        if grad.stride() != output.stride() or torch_private.address(grad) % ALIGNMENT:
            grad = torch.empty_like(output).copy_(grad)
        found = self.kernel_backward(call, inputs, outputs, grad)
        if grads.lse is not None:
            # The scores' gradient is P * (dO.V - dO.O). With V = 1, O = 0 and dO = dLSE in a single
            # column, that is P * dLSE, which is the LSE's own share.
            ones, column = torch.ones_like(inputs.value), torch.zeros_like(output)
            column[..., 0] = grads.lse
            blank = outputs._replace(output=torch.zeros_like(output))
            extra = self.kernel_backward(call, inputs._replace(value=ones), blank, column)
            bias = None if found.bias is None or extra.bias is None else found.bias + extra.bias
            found = Gradients(found.query + extra.query, found.key + extra.key, found.value, bias)
        if isinstance(packed := inputs.seqlens, Packed):
            zero_idle_rows(packed.cu_q, packed.cu_k, found.query)
            zero_idle_rows(packed.cu_k, packed.cu_q, found.key, found.value)
        return found
