"""Compiled FlexAttention, with its block mask built beforehand unless the case is fresh."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
)

from attn_dispatch.bench import functions
from attn_dispatch.bench.functions import Rule
from attn_dispatch.bench.pattern import Pattern, sum_tiles
from attn_dispatch.bench.peers.compiling import compiled
from attn_dispatch.bench.problem import Entry, Problem, UnsupportedError
from attn_dispatch.contract.machine import machine_of

DEFAULT_TILE = 128

MaskSource = Callable[[], BlockMask | None]


def default(problem: Problem, mode: str | None = None) -> Entry:
    if problem.spec.page:
        return _paged(problem, mode)
    return _entry(problem, problem.qkv, mask_source(problem.pattern), mode)


def flash(problem: Problem) -> Entry:
    """On flash-attn 4's kernels."""
    spec = problem.spec
    if not (spec.mod or spec.is_fresh):
        raise UnsupportedError("takes part in cases with mod, fresh or topk only")
    if spec.torch_dtype.itemsize > 2 or max(spec.shape.head_dim, spec.value_dim) > 256:
        raise UnsupportedError("takes 16 bits, and head dims up to 256")
    if problem.training and spec.has_score_mod:
        raise UnsupportedError("has no gradient for a captured tensor")
    # Blackwell's kernel takes two tiles of queries at once.
    rows = DEFAULT_TILE * (2 if (machine_of(problem.device).sm or 0) // 10 in (10, 11) else 1)
    # Without a mask function, this backend would ignore the lists of tiles.
    masks = mask_source(problem.pattern, rows, always_a_function=True)
    return _entry(problem, problem.qkv, masks, kernel_options={"BACKEND": "FLASH"})


def at_layout_block(problem: Problem, warps: int = 4, stages: int = 3) -> Entry:
    """With a block mask as fine as the layout, and kernel tiles that fit its blocks."""
    block = problem.spec.layout_block
    if block is None or block % 16 or block == DEFAULT_TILE:
        raise UnsupportedError("needs a layout whose block is a multiple of 16, other than 128")
    mask, tile = mask_source(problem.pattern, block, block), math.gcd(block, DEFAULT_TILE)
    if warps < 4 and tile >= 64:
        raise UnsupportedError("its tiles are large enough for four warps")
    if tile == DEFAULT_TILE:
        return _entry(problem, problem.qkv, mask)
    sides = ("fwd_BLOCK_M", "fwd_BLOCK_N", *(f"bwd_BLOCK_{s}" for s in ("M1", "N1", "M2", "N2")))
    options = dict.fromkeys(sides, tile) | {"num_warps": warps, "num_stages": stages}
    entry = _entry(problem, problem.qkv, mask, kernel_options=options)
    return replace(entry, context=_small_backward_tiles if problem.training else nullcontext)


@contextmanager
def _small_backward_tiles() -> Iterator[None]:
    """Inductor drops a backward configuration whose own tiles do not divide the block before it
    reads kernel_options. Offer it the smallest, which the options then override."""
    from torch._inductor.choices import InductorChoices

    offered = InductorChoices.get_flex_attention_bwd_configs

    def smallest(*args: Any, **kwargs: Any) -> list[Any]:
        config = offered(*args, **kwargs)[0]
        return [replace(config, block_m1=16, block_n1=16, block_m2=16, block_n2=16)]

    with mock.patch.object(InductorChoices, "get_flex_attention_bwd_configs", smallest):
        yield


def _entry(
    problem: Problem,
    inputs: tuple[Tensor, ...],
    masks: MaskSource,
    mode: str | None = None,
    **options: Any,
) -> Entry:
    problem.refuse("linear")
    if problem.training and problem.device.type == "cpu":
        raise UnsupportedError("has no backward pass on a CPU")
    options["enable_gqa"] = problem.group_size > 1
    if (captured := problem.tensors.get("captured")) is None:
        options["score_mod"] = _score_mod(problem.spec.softcap, problem.bias)
    else:  # it has no gradient for a tensor that is indexed twice
        options["score_mod"] = functions.score_mod(problem.spec, captured, captured.clone())
    if problem.sinks is None:
        attend = partial(compiled(flex_attention, mode), *inputs, **options)
    else:
        attend = partial(compiled(_with_sinks, mode), problem.sinks, *inputs, **options)
    return Entry(lambda: attend(block_mask=masks()), inputs)


def _with_sinks(sinks: Tensor, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    out, aux = flex_attention(query, key, value, return_aux=AuxRequest(lse=True), **options)
    assert aux.lse is not None
    return (out * torch.sigmoid(aux.lse - sinks[:, None]).unsqueeze(-1)).to(out.dtype)


def _score_mod(cap: float | None, bias: Tensor | None) -> Callable[..., Tensor] | None:
    def modify(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if cap is not None:
            score = cap * torch.tanh(score / cap)
        return score if bias is None else score + bias[0 * b, h, i, j]

    return None if cap is None and bias is None else modify


def mask_source(
    pattern: Pattern,
    rows: int = DEFAULT_TILE,
    keys: int = DEFAULT_TILE,
    always_a_function: bool = False,
) -> MaskSource:
    """What a call asks for its block mask. A fresh one is built then, by compiled code."""
    spec = pattern.spec
    if spec.linear or not pattern.rules:
        return lambda: None
    if spec.is_fresh and not spec.layout_block:
        batch, heads, _, q_len, kv_len, _ = spec.shape
        by_batch, by_head = spec.topk or spec.mod == "prefix_lm", spec.topk and spec.pick_heads > 1
        sizes = (batch if by_batch else None, heads if by_head else None, q_len, kv_len)
        create = partial(compiled(create_block_mask), BLOCK_SIZE=(rows, keys))
        return lambda: create(_joined(pattern.rules), *sizes, pattern.device)
    # Where no tile straddles two blocks, the kernel need not read the layout.
    is_whole = spec.block and spec.block % rows == spec.block % keys == 0
    rules = pattern.token_rules if is_whole and not always_a_function else pattern.rules
    given = (
        pattern.tile_counts(rows, keys),
        (pattern.layout, spec.block) if spec.block else None,
        (rows, keys),
        _joined(rules) if rules else None,
        (spec.rows, spec.shape.kv_len),
    )
    if spec.is_fresh:
        return partial(compiled(_from_counts), *given)
    mask = _from_counts(*given)
    return lambda: mask


def _joined(rules: list[Rule]) -> Rule:
    """A single function goes in as its user would pass it."""
    return rules[0] if len(rules) == 1 else and_masks(*rules)


def _from_counts(
    counts: Tensor,
    layout: tuple[Tensor, int] | None,
    tile: tuple[int, int],
    rule: Rule | None,
    lengths: tuple[int, int],
) -> BlockMask:
    """What create_block_mask gives, without evaluating the layout at every token."""
    rows, keys = tile
    live, full = counts > 0, counts == rows * keys
    if layout:
        cells, block = layout
        unit = math.gcd(block, rows, keys)
        for axis in (-2, -1):
            cells = cells.repeat_interleave(block // unit, axis)
        down, across = counts.shape[-2:]
        inside = sum_tiles(cells, rows // unit, keys // unit)[:, :down, :across]
        live, full = live & (inside > 0), full & (inside == rows * keys // unit**2)
    return BlockMask.from_kv_blocks(
        *_listed(live & ~full), *_listed(full), BLOCK_SIZE=tile, mask_mod=rule, seq_lengths=lengths
    )


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of tiles: how many are set, and their columns first."""
    tiles = tiles.to(torch.int32)
    return tiles.sum(-1).int(), tiles.argsort(dim=-1, descending=True, stable=True).int()


def _paged(problem: Problem, mode: str | None) -> Entry:
    """The whole pool as one sequence, and a block mask that lists each batch entry's pages."""
    page, rows = problem.spec.page, problem.spec.rows
    if page is None or page % 16:
        raise UnsupportedError("needs pages of a multiple of 16")
    *pools, table = problem.paged
    key, value = (pool.transpose(0, 1).flatten(1, 2).unsqueeze(0).contiguous() for pool in pools)
    slot, width = table.flatten().argsort().int(), table.shape[1]
    rule: Rule = and_masks(*problem.pattern.token_rules)

    def in_pool(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        position = (slot[j // page] - b * width) * page + j % page
        return (position >= 0) & rule(b, h, i, position)

    down = (len(table), 1, -(-rows // DEFAULT_TILE))
    used = (problem.pattern.lengths + page - 1) // page
    mask = BlockMask.from_kv_blocks(
        used.view(-1, 1, 1).expand(down).contiguous(),
        table[:, None, None].expand(*down, -1).contiguous(),
        BLOCK_SIZE=(DEFAULT_TILE, page),
        mask_mod=in_pool,
        seq_lengths=(rows, key.shape[2]),
        compute_q_blocks=False,
    )
    options = {"BLOCK_N": math.gcd(page, 64)}
    inputs = (problem.qkv[0], key, value)
    return _entry(problem, inputs, lambda: mask, mode, kernel_options=options)
