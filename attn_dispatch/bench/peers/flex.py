"""Compiled FlexAttention, with its block mask built beforehand."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, flex_attention

from attn_dispatch.bench.pattern import Pattern, Rule, sum_tiles
from attn_dispatch.bench.peers.compiling import compiled
from attn_dispatch.bench.problem import Entry, Problem, UnsupportedError

DEFAULT_TILE = 128


def default(problem: Problem, mode: str | None = None) -> Entry:
    if problem.spec.page:
        return _paged(problem, mode)
    return _entry(problem, problem.qkv, block_mask(problem.pattern, DEFAULT_TILE), mode)


def at_layout_block(problem: Problem, warps: int = 4, stages: int = 3) -> Entry:
    """With a block mask as fine as the layout, and kernel tiles that fit its blocks."""
    block = problem.spec.block
    if block is None or block % 16 or block == DEFAULT_TILE:
        raise UnsupportedError("needs a layout whose block is a multiple of 16, other than 128")
    mask, tile = block_mask(problem.pattern, block), math.gcd(block, DEFAULT_TILE)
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
    mask: BlockMask | None,
    mode: str | None = None,
    **options: Any,
) -> Entry:
    problem.refuse("linear")
    options |= {"block_mask": mask, "enable_gqa": problem.group_size > 1}
    options["score_mod"] = _score_mod(problem.spec.softcap, problem.bias)
    if problem.sinks is None:
        return Entry(partial(compiled(flex_attention, mode), *inputs, **options), inputs)
    return Entry(partial(compiled(_with_sinks, mode), problem.sinks, *inputs, **options), inputs)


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


def block_mask(pattern: Pattern, tile: int) -> BlockMask | None:
    """What create_block_mask gives, without evaluating the layout at every token."""
    spec = pattern.spec
    if spec.linear or not pattern.rules:
        return None
    counts = pattern.tile_counts(tile, tile)
    live, full = counts > 0, counts == tile * tile
    rules = pattern.rules
    if spec.block:
        unit = math.gcd(spec.block, tile)
        cells = pattern.layout
        for axis in (-2, -1):
            cells = cells.repeat_interleave(spec.block // unit, axis)
        down, across = counts.shape[-2:]
        inside = sum_tiles(cells, tile // unit, tile // unit)[:, :down, :across]
        live, full = live & (inside > 0), full & (inside == (tile // unit) ** 2)
        if unit == tile:  # no tile straddles two blocks, so the kernel need not read the layout
            rules = pattern.token_rules
    return BlockMask.from_kv_blocks(
        *_listed(live & ~full),
        *_listed(full),
        BLOCK_SIZE=tile,
        mask_mod=and_masks(*rules) if rules else None,
        seq_lengths=(spec.rows, spec.shape.kv_len),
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
    return _entry(problem, (problem.qkv[0], key, value), mask, mode, kernel_options=options)
