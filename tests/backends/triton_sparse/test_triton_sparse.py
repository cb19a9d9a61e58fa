import math
import random
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from attn_dispatch.backends.triton_sparse import tables
from attn_dispatch.options import grids
from attn_dispatch.options.block_sparse import BlockSparse
from tests.backends.triton_cases import (
    CAUSAL,
    SPARSE,
    Case,
    attention,
    check,
    check_dropout,
    train_once,
)
from tests.backends.triton_workers import interpreted

BLOCKS = (1, 12, 16, 32, 48, 64, 128, 256, 512, 1024)
DROPPED = Case((1, 2, 1, 70, 100, 64), block=48, density=0.6)


def visits(route, tiling, batch, head):
    """How many times the route visits each tile of one head, and which tiles it flags."""
    seen = torch.zeros(tiling.row_tiles + 1, tiling.column_tiles, dtype=torch.int32)
    flagged = torch.zeros_like(seen)
    for tile, first, count, _ in route.walk.lists.items[batch, head].tolist():
        for entry in route.walk.lists.entries[first : first + count].tolist():
            seen[tile, entry // 2] += 1
            flagged[tile, entry // 2] = entry % 2
    return seen[:-1], flagged[:-1].bool()


@pytest.mark.parametrize("seed", range(30))
def test_a_route_visits_each_live_tile_once(seed):
    draw = random.Random(seed)
    block, own, step = draw.choice(BLOCKS[:8]), draw.choice((16, 64)), draw.choice((16, 32, 128))
    rows, columns = draw.randint(1, 6), draw.randint(1, 6)
    blocks = (math.ceil(rows * own / block), math.ceil(columns * step / block))
    torch.manual_seed(seed)
    grid = torch.rand(2, 2, *blocks) < draw.choice((0.0, 0.01, 0.5, 1.0))
    tiling = tables.Tiling(own, step, rows, columns, None, None, False, 2)
    route = tables.route(grids.from_dense(grid), block, tiling)
    dense = grid.repeat_interleave(block, 2).repeat_interleave(block, 3)
    tiles = dense[1, 1, : rows * own, : columns * step].reshape(rows, own, columns, step)
    live, whole = tiles.any(3).any(1), tiles.all(3).all(1)
    seen, flagged = visits(route, tiling, 1, 1)
    assert torch.equal(seen, live.int())
    assert torch.equal(flagged, live & ~whole)


@pytest.mark.parametrize("seed", range(30))
def test_a_list_of_blocks_gives_the_route_of_its_dense_grid(seed, device, monkeypatch):
    draw = random.Random(seed)
    block, own, step = draw.choice(BLOCKS[:8]), draw.choice((16, 64)), draw.choice((16, 32, 128))
    rows, columns, owns_keys = draw.randint(1, 300), draw.randint(1, 300), draw.random() < 0.5
    torch.manual_seed(seed)
    layout = torch.rand(2, 2, -(-rows // block), -(-columns // block)) < draw.choice((0.05, 0.9))
    dense = grids.from_dense(layout.mT if owns_keys else layout).to(device)
    band = draw.choice((None, -40)), draw.choice((None, 0))
    tiling = tables.Tiling(own, step, -(-rows // own), -(-columns // step), *band, owns_keys, 2)

    def planned(grid):
        parts = tree_leaves(tables.route(grid, block, tiling))
        return tables.cheapest_side(grid, block), [
            x.tolist() if torch.is_tensor(x) else x for x in parts
        ]

    expected = planned(dense)
    monkeypatch.setattr(grids, "suits_dense", lambda *_: False)
    assert planned(grids.from_cells(dense.shape, dense.cells())) == expected


def test_causality_drops_tiles_from_the_lists():
    tiling = tables.Tiling(64, 64, 8, 8, None, 0, False, 1)
    route = tables.route(grids.from_dense(torch.ones(1, 1)), 512, tiling)
    assert torch.equal(visits(route, tiling, 0, 0)[0], torch.ones(8, 8).tril().int())


@pytest.mark.parametrize("owns_keys", [False, True])
def test_global_rows_and_columns_are_shared_among_programs(owns_keys):
    grid = BlockSparse.longformer(64 * 512, 64).grid("cpu")
    tiling = tables.Tiling(64, 64, 512, 512, None, None, owns_keys, 1)
    route = tables.route(grids.from_dense(grid), 64, tiling)
    steps = route.walk.lists.items[0, 0, :, 2]
    assert steps.max() <= 32
    assert torch.equal(visits(route, tiling, 0, 0)[0], grid[0, 0].int())
    assert route.splits.count == 1


def test_small_blocks_get_large_tiles_only_where_they_cluster():
    torch.manual_seed(0)
    assert tables.cheapest_side(grids.from_dense(torch.rand(256, 256) < 0.05), 16) == 16
    assert tables.cheapest_side(BlockSparse.local(4096, 16, radius=16).blocks, 16) == 64


@pytest.mark.parametrize("name", SPARSE)
def test_interpreted(name):
    interpreted(check, SPARSE[name])


def test_interpreted_dropout_uses_one_mask():
    interpreted(check_dropout, DROPPED, 0.3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPARSE)
def test_on_the_gpu(name):
    check(SPARSE[name], "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("block", BLOCKS)
def test_random_layouts(block):
    draw = random.Random(block)
    for _ in range(4):
        lengths = [draw.randint(block + 1, max(3 * block, 1500)) for _ in range(2)]
        case = Case(
            (2, 4, draw.choice((1, 2, 4)), *lengths, 64),
            torch.bfloat16,
            options={"is_causal": draw.random() < 0.5},
            block=block,
            layout=draw.choice(("", "1h", "b1", "bh")),
            density=draw.choice((0.02, 0.3, 0.9)),
            skewed=draw.random() < 0.5,
        )
        check(case, "cuda")


@pytest.mark.gpu
def test_head_dim_256():
    check(Case((1, 2, 1, 700, 700, 256), torch.bfloat16, options=CAUSAL, block=128), "cuda")


@pytest.mark.gpu
def test_dropout_uses_one_mask():
    check_dropout(replace(DROPPED, shape=(1, 2, 1, 600, 700, 64), block=512), 0.1, "cuda")


@pytest.mark.gpu
def test_block_512_with_dropout_at_8192():
    case = Case((1, 16, 16, 8192, 8192, 64), block=512, density=0.25, options={"dropout_p": 0.1})
    qkv, options = case.build("cuda")
    out = attention(*(x.requires_grad_() for x in qkv), **options)
    out_grad = torch.randn_like(out)
    grads = torch.autograd.grad(out, qkv, out_grad)
    assert all(x.isfinite().all() for x in (out, *grads))
    # The output is linear in the values, so these sums agree only if both passes drop alike.
    terms = out.double() * out_grad.double()
    difference = terms.sum(2) - (qkv[2].double() * grads[2].double()).sum(2)
    assert (difference.abs() < 0.01 * terms.norm(dim=2)).all()


@pytest.mark.gpu
def test_split_rows_give_the_same_bits_each_time():
    first, second = (train_once(SPARSE["skewed"], "cuda") for _ in range(2))
    assert all(map(torch.equal, first, second))
