"""Tensors and masks whose offsets do not fit 32 bits."""

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.contract import registry
from tests.oracle import assert_close, formula

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def room():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def check_everyone(tensors, mask, batch, rows):
    """Compare a slice of each eligible backend's output with the formula on that slice."""
    query, key, value = (x[batch] for x in tensors)
    part = None if mask is None else mask[batch][:, :, rows]
    picked = (query[:, :, rows], key, value)
    exact, plain = formula(*(x.double() for x in picked), part), formula(*picked, part)
    names = ad.explain(*tensors, mask).eligible.keys() - {registry.REFERENCE}
    assert names
    for name in names:
        found = ad.attention(*tensors, mask, backend=name)[batch][:, :, rows]
        assert_close(found, exact, plain, torch.bfloat16, name)


def test_offsets_past_2_to_the_32():
    # One test, so that its cases never hold their memory side by side.
    keys = normal(4100, 2, 8192, 64)
    check_everyone((normal(4100, 2, 32, 64), keys, keys), None, [0, 2050, 4099], slice(None))
    del keys
    torch.cuda.empty_cache()
    length = 2**16 + 128
    mask = torch.empty(1, 1, length, length, dtype=torch.bool, device="cuda").bernoulli_(0.5)
    check_everyone([normal(1, 1, length, 64) for _ in range(3)], mask, [0], [0, 2**15 + 99, -1])
