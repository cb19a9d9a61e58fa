"""Layouts that are held as lists: they mean what dense ones do, in less memory."""

import operator
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attn_dispatch as ad
from attn_dispatch import BlockSparse
from attn_dispatch.backends.triton_sparse import tables
from attn_dispatch.options import grids
from tests.oracle import assert_matches
from tests.problems import on, qkv

BUILDERS = {
    "local": lambda: BlockSparse.local(100, 7, 2, causal=True),
    "strided": lambda: BlockSparse.strided(100, 6, 5),
    "fixed": lambda: BlockSparse.fixed(100, 6, 5, 2, global_rows=True, heads=3, variants=2),
    "longformer": lambda: BlockSparse.longformer(100, 8, 0, [-1, 3, 3]),
    "bigbird": lambda: BlockSparse.bigbird(100, 4, random_blocks=3, heads=3, causal=True),
}


def list_everything(monkeypatch):
    monkeypatch.setattr(grids, "suits_dense", lambda *_: False)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_list_means_what_its_dense_grid_does(name, monkeypatch, device):
    dense = BUILDERS[name]()
    list_everything(monkeypatch)
    listed = pickle.loads(pickle.dumps(BUILDERS[name]()))
    assert dense.blocks.is_dense and not listed.blocks.is_dense
    assert torch.equal(listed.layout, dense.layout) and str(listed) == str(dense)
    heads = (2, 0, 2) if len(dense.shape) == 3 else (0, 0)
    assert torch.equal(listed.members((0, 0), heads).layout, dense.members((0, 0), heads).layout)
    for backend in ("gather_sparse", "naive"):
        assert_matches(on(backend), *qkv((2, 3, 100, 8), device=device), attn_mask=listed)


@pytest.mark.parametrize("join", [operator.or_, operator.and_])
@pytest.mark.parametrize("name", BUILDERS)
def test_lists_combine_as_their_dense_masks_do(name, join, monkeypatch):
    list_everything(monkeypatch)
    first = BUILDERS[name]()
    for second in (BUILDERS["fixed"](), BlockSparse(torch.rand(2, 1, 9, 9) < 0.5, 12)):
        expected = join(first.to_dense(100, 100), second.to_dense(100, 100))
        assert torch.equal(join(first, second).fitted(100, 100).to_dense(100, 100), expected)


def test_a_compiled_call_takes_a_list(monkeypatch):
    list_everything(monkeypatch)
    compiled = torch.compile(ad.attention, backend="eager", fullgraph=True)
    tensors, sparse = qkv((1, 3, 100, 8)), BUILDERS["bigbird"]()
    torch.testing.assert_close(compiled(*tensors, sparse), ad.attention(*tensors, sparse))


class Largest(TorchDispatchMode):
    """The bytes of the largest tensor that an operator returns."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(
    "build",
    [
        lambda n: BlockSparse.local(n, 128),
        lambda n: BlockSparse.strided(n, 128, 64, causal=True),
        lambda n: BlockSparse.fixed(n, 128, 64, causal=True),
        lambda n: BlockSparse.local(n, 128) | BlockSparse.longformer(n, 256),
        lambda n: BlockSparse.longformer(n, 128) & BlockSparse(torch.ones(2, 2), n // 2),
    ],
)
def test_memory_follows_the_live_blocks(build, monkeypatch):
    monkeypatch.setattr(grids, "SMALL_GRID", 2**16)
    with Largest() as largest:
        sparse = build(2**19)
        str(sparse)
        tables.route(sparse.blocks, 128, tables.Tiling(128, 64, 4096, 8192, None, 0, True, 1))
    assert sparse.shape == (4096, 4096)
    assert largest.size <= 64 * sparse.density * 4096**2


def test_a_call_never_builds_the_whole_grid():
    tensors = qkv((1, 1, 8192, 1), requires_grad=True)
    sparse = BlockSparse.local(8192, 1)
    on("gather_sparse")(*tensors, BlockSparse.local(8192, 1))  # the first-use check
    with Largest() as largest:
        on("gather_sparse")(*tensors, sparse).sum().backward()
    assert largest.size <= 64 * 3 * 8192
