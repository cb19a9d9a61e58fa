"""The kernels that take (batch, length, heads, dim): torch's flash operator, flash-attn 4 and
xformers. Each gets contiguous inputs in that layout."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.bench.peers.sdpa import repeated
from attn_dispatch.bench.problem import Entry, Problem, UnsupportedError, swap_heads
from attn_dispatch.contract import packages


def _require_flash_like(problem: Problem) -> None:
    spec = problem.spec
    problem.refuse("linear", "mask", "topk", "block", "mod")
    if spec.torch_dtype.itemsize > 2:
        raise UnsupportedError(f"has no {spec.dtype} kernel")
    _require_right_aligned(problem)


def _require_right_aligned(problem: Problem) -> None:
    spec = problem.spec
    unequal = spec.page or spec.shape.q_len != spec.shape.kv_len
    if spec.uses("causal", "window") and spec.align == "top_left" and unequal:
        raise UnsupportedError("aligns bottom-right only")


def _band(problem: Problem) -> tuple[int | None, int | None]:
    spec = problem.spec
    return (spec.window[0], 0 if spec.causal else spec.window[1]) if spec.window else (None, None)


def _unpack(out: Tensor) -> Tensor:
    return swap_heads(out.unsqueeze(0))


def torch_operator(problem: Problem) -> Entry:
    _require_flash_like(problem)
    problem.refuse("softcap", "sinks", "page")
    spec = problem.spec
    if spec.value_dim != spec.shape.head_dim or spec.value_dim > 256 or spec.value_dim % 8:
        raise UnsupportedError("takes one head dim, a multiple of 8 up to 256")
    inputs = problem.length_major
    lengths: tuple[object, ...] = (None, None, spec.rows, spec.shape.kv_len)
    if spec.docs:
        boundaries, longest = problem.cumulative_lengths
        inputs = tuple(tensor.squeeze(0) for tensor in inputs)
        lengths = (boundaries, boundaries, longest, longest)
    left, right = _band(problem)
    operator = partial(
        torch.ops.aten._flash_attention_forward.default,
        *(*inputs, *lengths, 0.0, spec.causal, False),
        window_size_left=left,
        window_size_right=right,
    )
    return Entry(lambda: operator()[0], inputs, _unpack if spec.docs else swap_heads)


def flash_attn4(problem: Problem) -> Entry:
    _require_flash_like(problem)
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    spec, inputs = problem.spec, problem.length_major
    options: dict[str, Any] = {
        "causal": spec.causal,
        "window_size": _band(problem),
        "softcap": spec.softcap or 0.0,
        "learnable_sink": problem.sinks,
    }
    if spec.rows <= 16 and torch.cuda.get_device_capability(problem.device)[0] in (10, 11):
        options["num_splits"] = 0  # its own choice of split; other cards have no split kernel
    if spec.docs:
        boundaries, longest = problem.cumulative_lengths
        inputs = tuple(tensor.squeeze(0) for tensor in inputs)
        options |= {"cu_seqlens_q": boundaries, "cu_seqlens_k": boundaries}
        options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
    if spec.page:
        *pools, table = problem.paged
        inputs = (inputs[0], *(swap_heads(pool).contiguous() for pool in pools))
        options |= {"page_table": table, "seqused_k": problem.pattern.lengths}
    function = flash_attn_varlen_func if spec.uses("docs", "page") else flash_attn_func
    call = partial(function, *inputs, **options)
    return Entry(lambda: call()[0], inputs, _unpack if spec.docs else swap_heads)


def xformers(problem: Problem) -> Entry:
    problem.refuse("linear", "topk", "block", "mod", "softcap", "sinks")
    _require_right_aligned(problem)
    fmha = packages.fmha()
    spec, group = problem.spec, problem.group_size
    query, key, value = inputs = problem.length_major
    bias = _xformers_bias(problem, fmha.attn_bias)
    attend = partial(fmha.memory_efficient_attention, attn_bias=bias)
    if spec.page:
        query = query.flatten(0, 1).unsqueeze(0)
        key, value = (swap_heads(pool).flatten(0, 1).unsqueeze(0) for pool in problem.paged[:2])
        attend = partial(attend, op=(fmha.triton_splitk.FwOp, None))
    if problem.training or isinstance(bias, Tensor):  # its grouped form serves neither

        def call() -> Tensor:
            out: Tensor = attend(query, repeated(key, group, 2), repeated(value, group, 2))
            return out

        return Entry(call, inputs, swap_heads)
    if group > 1:
        query = query.unflatten(2, (-1, group))
        key, value = (t.unsqueeze(3).expand(-1, -1, -1, group, -1) for t in (key, value))
    shape = (*inputs[0].shape[:-1], spec.value_dim)
    return Entry(partial(attend, query, key, value), inputs, lambda o: swap_heads(o.reshape(shape)))


def _xformers_bias(problem: Problem, biases: ModuleType) -> object:
    spec, pattern = problem.spec, problem.pattern
    if spec.mask:
        return _padded_bias(problem)
    if spec.page:
        problem.refuse("causal", "window")
        lengths = ([spec.rows] * spec.shape.batch, pattern.lengths.tolist())
        return biases.PagedBlockDiagonalPaddedKeysMask.from_seqlens(
            *lengths, problem.paged[2], spec.page
        )
    if spec.docs:
        problem.refuse("window")
        packed = biases.BlockDiagonalCausalMask if spec.causal else biases.BlockDiagonalMask
        return packed.from_seqlens(torch.tensor(pattern.boundaries).diff().tolist())
    if spec.window and spec.causal:
        return biases.LowerTriangularFromBottomRightLocalAttentionMask(spec.window[0] + 1)
    if spec.window:
        return biases.LocalAttentionFromBottomRightMask(*spec.window)
    return biases.LowerTriangularFromBottomRightMask() if spec.causal else None


def _padded_bias(problem: Problem) -> Tensor:
    """The mask in the one form that xformers takes: additive, 4-D, in rows of a multiple of 8."""
    shape, visible = problem.spec.shape, problem.pattern.dense
    bias = problem.qkv[0].new_zeros(()) if problem.bias is None else problem.bias
    if visible is not None:
        bias = torch.where(visible, bias, -torch.inf)
    padded = torch.nn.functional.pad(bias, (0, -shape.kv_len % 8))
    return padded[..., : shape.kv_len].expand(shape.batch, shape.heads, shape.q_len, -1)
