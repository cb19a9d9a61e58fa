"""torch's own choice of kernel, on every device but NVIDIA's."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import geometry, registry, roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs, Runner
from attn_dispatch.contract.call import DECODE_QUERIES, Call, Feature, Shape
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.requirements import Devices, Rule

from ._shared import key_strips, pieces, ready_masks, repairs, torch_kernel
from ._shared.ready_masks import causal_and_mask, skips_by_itself
from ._shared.repairs import Inner
from ._shared.torch_kernel import TorchKernel, aten

KEPT_SHAPES = 1024  # of pieces, for each call
# A call under a band runs whole only within these.
WHOLE_BAND_PAIRS, WHOLE_MASK_ELEMENTS = 2**20, 2**25
FOLDED_KEYS = 512  # with fewer, folding query heads costs more than it saves

_new = tuple.__new__  # a third of the cost of calling a NamedTuple


def _has_cpu_kernel(call: Call) -> bool:
    return call.device == "cpu" and not call.dropout_p and not call.bias_grad


def _is_native(call: Call) -> bool:
    return torch_kernel.fits_sdpa(call) and (not call.is_causal or _takes_causal(call))


def _takes_causal(call: Call) -> bool:
    """Whether `is_causal` can go beside the call's masks."""
    masked = call.mask_shape or call.bias_shape or call.block
    return not masked or (_has_cpu_kernel(call) and not call.return_lse)


def _is_cut(call: Call) -> bool:
    has_dead_work = call.seqlens or call.band != (None, None)
    if _has_ready_masks(call) and not call.window and skips_by_itself(call):
        return False  # the kernel skips all that the pieces would
    return bool(has_dead_work) and not _is_native(call) and pieces.can_cut(call)


def _has_ready_masks(call: Call) -> bool:
    return _has_cpu_kernel(call) and not call.seqlens


def _trains_on_one_key(call: Call, keys: int) -> bool:
    """Whether no row sees more than one of these. See EXACT_FLOAT32_GRADIENTS."""
    is_alone = keys == 1 or (call.window == (0, 0) and _has_cpu_kernel(call))
    return is_alone and call.training and call.dtype == torch.float32


def _runs_in_pieces(call: Call) -> bool:
    """Of the calls that can be cut, a CPU runs the small ones whole."""
    if not _is_cut(call):
        return False
    if not _has_ready_masks(call):
        return True
    if _trains_on_one_key(call, call.kv_len):
        return True
    is_large = call.q_len * call.kv_len > WHOLE_BAND_PAIRS
    is_large = is_large or torch_kernel.mask_elements(call, False) > WHOLE_MASK_ELEMENTS
    return is_large or pieces.saves_time(call)


def _in_pieces(call: Call, inner: Inner) -> Runner:
    """Hand the kernel a sequence at a time, and under a band a few queries at a time."""
    if not _runs_in_pieces(call):
        return inner(call)
    plain, takes_causal, left = geometry.unrestricted(call), _takes_causal(call), call.band[0]

    @functools.lru_cache(KEPT_SHAPES)
    def runner(
        batch: int, q_len: int, kv_len: int, causal: bool, mask: Shape | None, bias: Shape | None
    ) -> Runner:
        piece = plain.but(
            batch=batch,
            q_len=q_len,
            kv_len=kv_len,
            is_causal=causal,
            mask_shape=mask,
            bias_shape=bias,
            bias_dtype=bias and (call.bias_dtype or call.dtype),
            aligned=call.aligned and call.device == "cpu",  # which alone reads any slice
        )
        if _trains_on_one_key(call, kv_len):
            return registry.reference().prepare(piece)
        return inner(piece)

    def is_causal(piece: pieces.Piece) -> bool:
        starts_on_the_diagonal = takes_causal and call.is_causal and piece.position == 0
        return starts_on_the_diagonal and (left is None or left >= piece.q_len - 1)

    def run(x: Inputs) -> Outputs:
        cut = pieces.cut(call, x, whole_if_causal=takes_causal and not call.block)
        banded = [piece for piece in cut if not is_causal(piece) and piece.hides_keys(call)]
        bands = _band_masks(call, banded, x.query.device)

        def attend(piece: pieces.Piece, x: Inputs) -> Outputs:
            mask, bias = x.mask, x.bias
            if bands and (band := bands.get(piece)) is not None:
                if bias is None:
                    bias = band
                else:
                    mask = band if mask is None else mask & band
            mask_shape = None if mask is None else mask.shape
            bias_shape = None if bias is None else bias.shape
            sizes = (piece.batch, piece.q_len, piece.kv_len)
            kernel = runner(*sizes, is_causal(piece), mask_shape, bias_shape)
            return kernel(x._replace(mask=mask, bias=bias))

        return pieces.run(call, x, cut, attend)

    return run


def _band_masks(
    call: Call, cut: Sequence[pieces.Piece], device: torch.device
) -> dict[pieces.Piece, Tensor]:
    """Views of one mask. It is additive, as the kernel wants, unless the call has a bias."""
    if not cut:
        return {}
    mask, origin = ready_masks.band_mask(
        call.band,
        max(piece.q_len for piece in cut),
        max(piece.position for piece in cut),
        max(piece.kv_len - piece.position for piece in cut),
        torch.bool if call.bias_shape else call.dtype,
        device,
    )
    return {p: ready_masks.band_part(mask, origin - p.position, p.q_len, p.kv_len) for p in cut}


def _sharing_keys(call: Call, inner: Inner) -> Runner:
    """In decoding, the CPU kernel reads the keys once for each query head, and a head at a time."""
    groups = call.batch * call.kv_heads
    pays = call.q_len <= DECODE_QUERIES and groups * call.kv_len >= FOLDED_KEYS
    pays = pays and _has_cpu_kernel(call) and not call.training
    if pays and 2 * groups >= torch.get_num_threads():
        return repairs.fold_query_heads(call, inner)
    return inner(call)


def _through_sdpa(call: Call, inner: Inner) -> Runner:
    """Where we do not call the kernel ourselves, SDPA chooses one and differentiates it."""
    if _has_cpu_kernel(call):
        return inner(call)

    def run(x: Inputs) -> Outputs:
        mask, empty = x.mask if x.bias is None else x.bias.to(call.dtype), None
        if mask is not None:
            if x.mask is not None and x.bias is not None:
                mask = mask.where(x.mask, -math.inf)
            # Not every device's kernel copes with a row that has no key.
            empty = ~(mask if x.bias is None else mask != -math.inf).any(-1, keepdim=True)
            mask = mask.masked_fill(empty, 1).expand(-1, -1, -1, call.kv_len)
        output = torch_private.sdpa(
            *x.qkv,
            mask,
            call.dropout_p,
            call.is_causal,
            scale=call.scale,
            enable_gqa=call.group > 1,
        )
        return Outputs(output if empty is None else output.masked_fill(empty, 0))

    return repairs.realign(call, lambda _: run)


def _dense_rows(call: Call, inner: Inner) -> Runner:
    """The CPU kernel needs no alignment, but takes the last stride for 1.

    It lays its output out like the query, so no other dimension of the query may tie for innermost.
    """
    if call.aligned:
        return inner(call)
    copied = call.seqlens and call.device != "cpu"
    dense = not copied and all(strides[3] == 1 for strides in call.strides)
    if dense and call.strides:
        outer = zip((call.batch, call.heads, call.q_len), call.strides[0], strict=False)
        dense = all(size == 1 or stride > 1 for size, stride in outer)
    return repairs.realign(call.but(aligned=dense), inner)


def _bias_is_rounded(call: Call, _: Machine) -> torch.dtype | None:
    takes_float32 = _has_cpu_kernel(call) and call.dtype != torch.float64
    kept = (None, call.dtype, torch.float32 if takes_float32 else None)
    return None if call.bias_dtype in kept else call.bias_dtype


@registry.register
class TorchSdpa(TorchKernel):
    """torch's own choice on CPU, MPS, XPU and ROCm."""

    name = "torch_sdpa"
    sdpa_kernel = "any"
    features = torch_kernel.MASKED_FEATURES | {Feature.BIAS_GRAD, Feature.DETERMINISTIC}
    requires = (
        Devices("cpu", "mps", "xpu", "rocm"),
        torch_kernel.operators(
            "_scaled_dot_product_flash_attention_for_cpu",
            "ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
        ),
        Rule(
            "feature",
            "for an LSE: the CPU, no dropout and no gradient for the mask",
            lambda call, _: call.return_lse and not _has_cpu_kernel(call) and "lse",
        ),
        Rule("dtype", "an additive mask in the query's dtype", _bias_is_rounded),
        torch_kernel.EXACT_FLOAT32_GRADIENTS,
        torch_kernel.mask_fits(lambda call: _is_native(call) or _is_cut(call)),
    )
    repairs = (
        _dense_rows,
        _in_pieces,
        repairs.gather_pages,
        repairs.as_dense_mask(lambda call: _is_native(call) or _has_ready_masks(call)),
        _through_sdpa,
        _sharing_keys,
        repairs.pad_head_dim(1, equal=True),
    )

    def prepare(self, call: Call) -> Runner:
        # Each new length asks, and walking the repairs takes longer than a tiny kernel.
        is_plain = call.aligned and call.head_dim == call.value_dim and _has_ready_masks(call)
        if is_plain and not _runs_in_pieces(call):
            return _sharing_keys(call, self.differentiable)
        return super().prepare(call)

    def bind(self, call: Call) -> Runner:
        causal, mask_of = causal_and_mask(call)
        scale, marks = call.scale, call.return_lse and mask_of is not None
        kernel = torch._scaled_dot_product_flash_attention_for_cpu

        def run(x: Inputs) -> Outputs:
            mask = None if mask_of is None else mask_of(x)
            found = kernel(x[0], x[1], x[2], 0.0, causal, attn_mask=mask, scale=scale)
            lse = torch_kernel.mark_empty_rows(found[1], mask) if marks else found[1]
            return _new(Outputs, (found[0], lse, None, ()))

        def run_bare(x: Inputs) -> Outputs:  # keywords cost a tiny call 5%
            found = kernel(x[0], x[1], x[2], 0.0, causal)
            return _new(Outputs, (found[0], found[1], None, ()))

        # The kernel's own default may differ from ours in a double's last bit.
        is_default = scale == call.head_dim**-0.5 and call.dtype != torch.float64
        runner = run_bare if mask_of is None and is_default else run
        return key_strips.in_strips(runner) if key_strips.pays(call) else runner

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        return self.bind(call)(inputs)

    def torch_differentiates(self, call: Call) -> bool:
        return call.dtype.itemsize > 2

    def kernel_backward(self, call: Call, x: Inputs, outputs: Outputs, grad: Tensor) -> Gradients:
        causal, mask_of = causal_and_mask(call)
        tensors, mask = [grad, *x.qkv, outputs.output], mask_of(x) if mask_of else None
        if is_narrow := call.dtype.itemsize == 2:
            # The kernel sums each gradient in its own dtype, so its error grows with the length.
            tensors, mask = [t.float() for t in tensors], None if mask is None else mask.float()
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *tensors, outputs.lse, 0.0, causal, attn_mask=mask, scale=call.scale
        )
        return Gradients(*(t.to(call.dtype) for t in found) if is_narrow else found)

    def estimate(self, call: Call, machine: Machine) -> float:
        stores_scores = call.device == "cpu" and not _has_cpu_kernel(call)
        is_cut = _runs_in_pieces(call)
        if not (stores_scores or is_cut or (_has_ready_masks(call) and not _is_native(call))):
            return torch_kernel.estimate(call, machine, _is_native(call), 0.7)
        pairs, count = pieces.work(call) if is_cut else (roofline.all_pairs(call), 1)
        copied = 2 * roofline.key_bytes(call) if call.page_size else 0
        return roofline.seconds(
            call,
            machine,
            efficiency=0.5 if stores_scores else 0.7,
            pairs=pairs,
            extra_bytes=copied + 64 * pairs * stores_scores,
            launches=(20 if stores_scores else 6) * count,
        )
