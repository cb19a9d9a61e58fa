import itertools
import random

import pytest
import torch

from attn_dispatch.parallel.schedule import Schedule
from attn_dispatch.parallel.zigzag import Zigzag


def schedule_for(length, ranks, band=(None, 0)):
    return Schedule(Zigzag(length, ranks), Zigzag(length, ranks), band, 0)


def band_mask(rows, columns, band, shift):
    distance = torch.arange(columns) - torch.arange(rows)[:, None] - shift
    left, right = (rows + columns if side is None else side for side in band or (None, None))
    return (distance >= -left) & (distance <= right)


def mask_of(piece):
    rows, columns = len(piece.queries), len(piece.keys)
    return band_mask(rows, columns, piece.window, (columns - rows) * (piece.align != "top_left"))


def test_a_rank_holds_an_early_and_a_late_chunk():
    zigzag, whole = Zigzag(11, 2), torch.arange(11)
    assert [zigzag.shard(whole, 0, rank).tolist() for rank in (0, 1)] == [
        [0, 1, 2, 9, 10],
        [3, 4, 5, 6, 7, 8],
    ]
    assert torch.equal(zigzag.by_position(zigzag.by_rank(whole, 0), 0), whole)


def test_the_pieces_cover_the_band_once_and_have_no_idle_row():
    rng = random.Random(0)
    for _ in range(150):
        ranks, q_len = rng.randint(1, 5), rng.randint(0, 40)
        kv_len = rng.choice([q_len, rng.randint(0, 40)])
        band = rng.choice([None, rng.randint(0, 25)]), rng.choice([None, 0, rng.randint(0, 25)])
        shift = rng.choice([0, kv_len - q_len])
        schedule = Schedule(Zigzag(q_len, ranks), Zigzag(kv_len, ranks), band, shift)
        covered = torch.zeros(q_len, kv_len, dtype=torch.int64)
        for rank, hop in itertools.product(range(ranks), schedule.hops):
            rows = schedule.queries.shard(torch.arange(q_len), 0, rank)
            columns = schedule.keys.shard(torch.arange(kv_len), 0, (rank - hop) % ranks)
            for piece in schedule.visit(rank, rank - hop).pieces:
                seen = mask_of(piece)
                assert seen.any(0).all() and seen.any(1).all()
                assert all(side is None or side >= 0 for side in piece.window or ())
                covered[rows[list(piece.queries), None], columns[list(piece.keys)]] += seen
        assert torch.equal(covered, band_mask(q_len, kv_len, band, shift).long())


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize("length", [960, 1001, 1031])
def test_causal_work_is_within_five_percent_at_every_hop(length, ranks):
    schedule = schedule_for(length, ranks)
    assert schedule.hops == list(range(ranks))
    work = torch.zeros(ranks, ranks)
    for rank, hop in itertools.product(range(ranks), schedule.hops):
        (piece,) = schedule.visit(rank, rank - hop).pieces
        work[rank, hop] = mask_of(piece).sum()
    assert work.sum() == length * (length + 1) / 2
    assert work.sum(1).max() < 1.05 * work.sum(1).min()
    assert (work.amax(0) < 1.05 * work.amin(0)).all()


@pytest.mark.parametrize(
    ("left", "hops"), [(0, [0]), (100, [0, 1, 7]), (101, [0, 1, 2, 6, 7]), (800, list(range(8)))]
)
def test_a_window_skips_the_hops_that_it_cannot_see(left, hops):
    assert schedule_for(1600, 8, (left, 0)).hops == hops
