"""The block mask: what it means, how two combine, and what it remembers."""

import copy
import operator
import pickle

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch import BlockSparse
from attn_dispatch.options.derived import MAX_DERIVED
from tests.oracle import assert_close, formula
from tests.problems import qkv


def random_layout(q_len, kv_len, block, *leading):
    return BlockSparse(torch.rand(*leading, -(-q_len // block), -(-kv_len // block)) < 0.5, block)


def test_dense_form_repeats_each_block_and_cuts_the_last():
    dense = BlockSparse(torch.tensor([[1, 0, 1], [0, 1, 0]]), 2).to_dense(3, 5)
    assert dense.int().tolist() == [[1, 1, 0, 0, 1], [1, 1, 0, 0, 1], [0, 0, 1, 1, 0]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16])
def test_the_layout_is_copied(dtype):
    given = torch.eye(4).to(dtype)
    sparse = BlockSparse(given, 8)
    given.fill_(1)
    assert sparse.density == 0.25 and torch.equal(sparse.layout, torch.eye(4).bool())


@pytest.mark.parametrize("join", [operator.or_, operator.and_])
@pytest.mark.parametrize("blocks", [(16, 16), (16, 64), (12, 32), (7, 5)])
def test_combining_is_combining_the_dense_masks(join, blocks):
    first, second = random_layout(70, 100, blocks[0], 3), random_layout(70, 100, blocks[1], 2, 1)
    combined, dense = join(first, second), join(first.to_dense(70, 100), second.to_dense(70, 100))
    assert torch.equal(combined.to_dense(70, 100), dense)
    tensors = qkv((2, 3, 70, 8), 100)
    exact = formula(*(x.double() for x in tensors), dense)
    assert_close(ad.attention(*tensors, combined), exact, formula(*tensors, dense), torch.float32)


def test_derived_tables_are_built_once_and_only_so_many_are_kept():
    sparse, built = BlockSparse.local(64, 16), []
    for key in [0, 0, *range(1, MAX_DERIVED + 1), MAX_DERIVED, 0]:
        assert sparse.derived(key, lambda key=key: built.append(key) or key) == key
    assert built == [*range(MAX_DERIVED + 1), 0]


def test_one_first_used_in_inference_mode_still_trains():
    query, key, value = qkv((1, 2, 64, 8))
    with torch.inference_mode():
        sparse = BlockSparse.local(64, 16)
        ad.attention(query, key, value, sparse)
    ad.attention(query.requires_grad_(), key, value, sparse).sum().backward()
    assert query.grad.abs().sum() > 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_leaves_the_tables_behind(duplicate):
    sparse = BlockSparse.local(64, 16)
    sparse.derived("table", lambda: "old")
    other = duplicate(sparse)
    assert torch.equal(other.layout, sparse.layout) and other.block == 16
    assert other.derived("table", lambda: "new") == "new"


def test_a_meta_layout_counts_as_dense():
    sparse = BlockSparse(torch.ones(4, 4, device="meta"), 16)
    assert str(sparse) == "BlockSparse(layout=(4, 4), block=16, density=1)"


LOCAL = BlockSparse.local(64, 16)
HUGE = torch.ones(()).expand(2**16, 2**16)


@pytest.mark.parametrize(
    ("act", "error", "words"),
    [
        (lambda: BlockSparse([[1]], 16), TypeError, "layout must be.*got list"),
        (lambda: BlockSparse(torch.ones(4), 16), ValueError, r"got shape \(4,\)"),
        (lambda: BlockSparse(torch.eye(2).to_sparse(), 16), TypeError, "dense"),
        (lambda: BlockSparse(torch.eye(2) / 2, 16), ValueError, "only 0 and 1, got 0.5"),
        (lambda: BlockSparse(torch.eye(2), 0), ValueError, "block must be at least 1, got 0"),
        (lambda: BlockSparse(torch.eye(2), True), TypeError, "block must be an integer"),
        (lambda: LOCAL.to_dense(65, 64), ValueError, "need a grid of 5 x 4"),
        (lambda: ad.attention(*qkv((1, 1, 48, 8)), LOCAL), ValueError, "need a grid of 3 x 3"),
        (lambda: LOCAL | BlockSparse.local(128, 32), ValueError, "no length fits both"),
        (lambda: random_layout(8, 8, 4, 2) & random_layout(8, 8, 4, 3), ValueError, "heads differ"),
        (lambda: BlockSparse(HUGE, 16), ValueError, "65536 x 65536 blocks is over the limit"),
        (lambda: BlockSparse.from_mask(torch.tensor(True).expand_as(HUGE), 1), ValueError, "limit"),
        (
            lambda: BlockSparse.local(2**20, 2**12) | BlockSparse.local(2**20, 4095),
            ValueError,
            "limit",
        ),
        (lambda: BlockSparse.local(2**15, 1).members(range(1), (0, 0, 0)), ValueError, "limit"),
        (lambda: LOCAL | 1, TypeError, "unsupported operand"),
    ],
)
def test_bad_input_is_named(act, error, words):
    with pytest.raises(error, match=words):
        act()
