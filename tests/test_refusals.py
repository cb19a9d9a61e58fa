import pytest

import attn_dispatch as ad
from attn_dispatch.contract import registry
from tests.problems import qkv
from tests.refusals import EXPECTED, takes


def test_a_refusal_that_nobody_expected_fails(monkeypatch):
    assert takes("torch_sdpa", *qkv(), is_causal=True)
    assert not takes("torch_sdpa", *qkv(), softcap=5.0)
    backend = type(registry.backends()["torch_sdpa"])
    monkeypatch.setattr(backend, "requires", (*backend.requires, ad.HeadDim(max=4)))
    with pytest.raises(pytest.fail.Exception, match=r"expected to take .* head dim"):
        takes("torch_sdpa", *qkv())


def test_every_backend_but_naive_has_a_row():
    assert EXPECTED.keys() == registry.backends().keys() - {"naive"}
