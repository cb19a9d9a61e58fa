"""flash-attn 4 (`flash_attn.cute`), which compiles its kernels at first use."""

import contextlib
import functools
import inspect
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.contract import roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs, Runner
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import DTypes, HeadDim, Installed, Rule, Sm
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged
from attn_dispatch.settings import config

from ._shared import flash_common, repairs, torch_kernel
from ._shared.flash_common import from_kernel, is_cached, kernel_qkv, to_kernel
from ._shared.repairs import Inner, round_up

CACHE_SWITCH = "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"
CACHE_FOLDER = "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"
MLA_DIMS = (192, 128)
# Its Python costs two thirds of this. The rest keeps calls that it cannot win from compiling it.
HOST_LAUNCHES = 44


@functools.cache
def _interface() -> Any:
    with _kernels_kept_on_disk():
        import flash_attn.cute.interface as interface
    if "learnable_sink" not in inspect.signature(interface._flash_attn_bwd).parameters:
        raise ImportError(
            "flash_attn.cute is an old copy: flash-attn 2 ships one, and overwrites flash-attn 4's"
        )
    # Its compiler says this of every kernel that it builds, and nothing is amiss.
    warnings.filterwarnings("ignore", "Argument aux_data ", module="cutlass")
    return interface


@contextlib.contextmanager
def _kernels_kept_on_disk() -> Iterator[None]:
    """By default it compiles again in every process. It reads these variables at import."""
    added = {}
    if CACHE_SWITCH not in os.environ and CACHE_FOLDER not in os.environ:
        folder = config.settings().cache_dir / "flash_attn4"
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            added = {CACHE_SWITCH: "1", CACHE_FOLDER: str(folder)}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@functools.cache
def _soft_cap(cap: float | None) -> tuple[object, object]:
    """Given `softcap=`, it builds these anew and hashes their source text at every call."""
    if cap is None:
        return None, None
    utils = _interface().utils
    return utils.create_softcap_scoremod(cap), utils.create_softcap_scoremod_bwd(cap)


def _keeps_two_widths(call: Call) -> bool:
    return (call.head_dim, call.value_dim) == MLA_DIMS and not (call.training and call.group > 1)


def _multiple(call: Call) -> int:
    # Its backward pass sums dq in rows of a multiple of 16, and reads them as a multiple of 32.
    return 32 if call.training else 16 if is_cached(call) else 8


def _width(call: Call) -> int:
    return round_up(max(call.head_dim, call.value_dim), _multiple(call))


def _pad(call: Call, inner: Inner) -> Runner:
    return repairs.pad_head_dim(_multiple(call), equal=not _keeps_two_widths(call))(call, inner)


def _key_tiles(call: Call) -> tuple[int, ...]:
    """The rows that a key tile may have. A page of just that size is read whole, garbage and
    all, and a weight of 0 does not stop a NaN. Other pages are read row by row."""
    width = _width(call)
    return (128, 144) if width <= 128 else (96, 112, 128) if width <= 192 else (64, 80, 128)


def _guard_cache(call: Call, inner: Inner) -> Runner:
    """Read a padded cache as one page a sequence where that is safe, else from a clean copy."""
    if call.seqlens != "kv_lengths":
        return inner(call)
    if call.training or call.kv_len in _key_tiles(call):
        clean = inner(call.but(aligned=False))
        return lambda x: clean(repairs.without_garbage(call, x))
    run = inner(call.but(seqlens="paged", page_size=call.kv_len))

    def paged(x: Inputs) -> Outputs:
        assert isinstance(x.seqlens, KVLengths)
        table = torch.arange(call.batch, dtype=torch.int32, device=x.query.device)[:, None]
        return run(x._replace(seqlens=Paged(table, x.seqlens.lengths)))

    return paged


def _packed_as_pages(call: Call, inner: Inner) -> Runner:
    """Its packed kernels read whole tiles, into the next sequence. So each key becomes a page."""
    if call.seqlens != "packed":
        return inner(call)
    run = inner(call.but(seqlens="paged", page_size=1, kv_len=call.max_k))

    def paged(x: Inputs) -> Outputs:
        assert isinstance(x.seqlens, Packed)
        cu_q, cu_k = x.seqlens.cu_q, x.seqlens.cu_k
        keys = torch.arange(call.max_k, dtype=cu_k.dtype, device=cu_k.device)
        table = (cu_k[:-1, None] + keys).clamp_max_(call.kv_len - 1)
        key, value = (part.transpose(0, 2) for part in (x.key, x.value))
        return run(x._replace(key=key, value=value, seqlens=Paged(table, cu_k.diff(), cu_q)))

    return paged


def _unfit_packing(call: Call, _: Machine) -> str | None:
    if call.seqlens != "packed":
        return None
    if call.training:
        return "gradients"
    return f"{call.sequences} by {call.max_k}" if call.sequences * call.max_k > 2**26 else None


def _too_wide_for_blackwell(call: Call, machine: Machine) -> str | None:
    if (machine.sm or 0) < 100 or _width(call) <= 128 or _keeps_two_widths(call):
        return None
    extras = call.window or call.softcap or call.sinks_grad or call.return_lse
    if _width(call) == 256 and not (call.training and extras):
        return None
    return f"{call.head_dim} and {call.value_dim}"


def _unfit_cache(call: Call, _: Machine) -> str | None:
    if call.has_starts:
        return "starts"
    if call.page_size and call.training:
        return "gradients through pages"
    if call.page_size and call.band[0] is not None:  # a tile reaches into the pages behind it
        return "a window over pages"
    return f"pages of {call.page_size}" if call.page_size in _key_tiles(call) else None


@register
class FlashAttn4(KernelBackend):
    """flash-attn 4, on Hopper and data-centre Blackwell."""

    name = "flash_attn4"
    starts_slowly = True
    requires = (
        # Its sm80 and sm120 kernels are FlashAttention 2's design, which torch ships compiled.
        Sm(min=90, max=110),
        Installed("flash-attn-4"),
        DTypes(torch.float16, torch.bfloat16),
        HeadDim(max=256),
        Rule(
            "head_dim",
            "from sm100: head dim to 128, 192 with values of 128, or 256 with plain gradients",
            _too_wide_for_blackwell,
        ),
        flash_common.RIGHT_ALIGNED,
        Rule(
            "feature",
            "a cache without starts; pages without gradients or a window, and not of its key "
            "tile's size",
            _unfit_cache,
        ),
        Rule(
            "feature",
            "packed sequences without gradients, their number times max_k at most 2^26",
            _unfit_packing,
        ),
        flash_common.SEQUENCES_FIT_THE_GRID,
        torch_kernel.HEADS_FIT_THE_GRID,
        torch_kernel.OFFSETS_FIT,
    )
    features = torch_kernel.COMMON_FEATURES - {Feature.DROPOUT} | {
        *(Feature.PACKED, Feature.KV_LENGTHS, Feature.PAGED, Feature.SOFTCAP, Feature.SINKS),
        *(Feature.SINKS_GRAD, Feature.DETERMINISTIC),
    }
    repairs = (_packed_as_pages, _guard_cache, _pad, repairs.realign)

    def load(self) -> None:
        _interface()

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        return self.bind(call)(inputs)

    def bind(self, call: Call) -> Runner:
        wants_lse = call.training or call.return_lse
        kernel = functools.partial(
            _interface()._flash_attn_fwd, return_lse=wants_lse, **_keywords(call)
        )

        def run(x: Inputs) -> Outputs:
            lengths = _lengths(call, x)
            with torch.cuda.device(x.query.get_device()):
                found = kernel(*kernel_qkv(call, *x.qkv), learnable_sink=x.sinks, **lengths)
            output = from_kernel(call, found[0])
            if not wants_lse:
                return Outputs(output)
            return Outputs(output, found[1][None] if call.packed_queries else found[1])

        return run

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        def rows(x: Tensor | None) -> Tensor | None:
            return None if x is None else x.contiguous()

        tensors = (*inputs.qkv, outputs.output, repairs.aligned(grads.output))
        found = _interface()._flash_attn_bwd(
            *(to_kernel(call, x) for x in tensors),
            rows(outputs.lse),
            dlse=rows(grads.lse),
            learnable_sink=inputs.sinks if call.sinks_grad else None,
            score_mod_bwd=_soft_cap(call.softcap)[1],
            deterministic=call.deterministic,
            **_keywords(call),
            **_lengths(call, inputs),
        )
        query, key, value = (from_kernel(call, gradient) for gradient in found[:3])
        return Gradients(query, key, value, sinks=found[3] if call.sinks_grad else None)

    def estimate(self, call: Call, machine: Machine) -> float:
        # It does not split the keys, so a few queries leave most multiprocessors idle.
        tiles = call.batch * call.kv_heads * math.ceil(call.group * call.q_len / 128)
        idle = max(machine.multiprocessors / max(tiles, call.sequences * call.kv_heads) - 1, 0)
        efficiency = 0.86 if _width(call) > 64 else 0.45
        return roofline.seconds(
            call,
            machine,
            efficiency=efficiency * (0.55 if call.softcap else 1),
            pairs=roofline.tiled_pairs(call, 128) if call.q_len >= 128 else None,
            extra_bytes=0.4 * idle * roofline.key_bytes(call),
            launches=HOST_LAUNCHES,
        )


def _keywords(call: Call) -> dict[str, object]:
    left, right = call.window or (None, None)
    return {
        "softmax_scale": call.scale,
        "causal": call.is_causal,
        "window_size_left": left,
        "window_size_right": right,
        "score_mod": _soft_cap(call.softcap)[0],
    }


def _lengths(call: Call, x: Inputs) -> dict[str, Tensor]:
    """The kernel never writes a row that lies outside every sequence. So such rows become
    sequences of their own that face nothing, which costs far less than a pass to zero them."""
    seqlens = x.seqlens
    if seqlens is None:
        return {}
    if isinstance(seqlens, KVLengths):
        return {"seqused_k": seqlens.lengths}
    assert isinstance(seqlens, Paged)
    if seqlens.cu_q is None:
        return {"page_table": seqlens.block_table, "seqused_k": seqlens.lengths}
    table = seqlens.block_table
    ends = torch.arange(0, call.q_len + 1, call.q_len, dtype=table.dtype, device=table.device)
    zero, queries = ends.chunk(2)  # made on the device
    return {
        "cu_seqlens_q": torch.cat([zero, seqlens.cu_q, queries]),
        "page_table": torch.cat([table[:1], table, table[:1]]),
        "seqused_k": torch.cat([zero, seqlens.lengths, zero]),
    }
