import math

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends._shared import key_strips
from tests import oracle
from tests.problems import on

OPTIONS = {"is_causal": True, "enable_gqa": True, "backward": False}


@pytest.fixture
def stripped(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    calls, real = [], key_strips.in_strips
    monkeypatch.setattr(key_strips, "in_strips", lambda whole: calls.append(1) or real(whole))
    return calls


def tensors(length):
    return [torch.randn(1, heads, length, 16) for heads in (2, 1, 1)]


@pytest.mark.parametrize(("length", "scale"), [(448, None), (513, 3.0), (1024, None)])
def test_strips_match_the_formula(stripped, length, scale):
    options = OPTIONS | {"scale": scale, "return_lse": True}
    oracle.assert_matches(on("torch_sdpa"), *tensors(length), **options)
    assert stripped


def test_a_strip_that_a_row_does_not_see_weighs_nothing(stripped):
    query, key, value = tensors(500)
    query[..., 0], key[:, :, 256, 0] = 1, -math.inf
    oracle.assert_matches(on("torch_sdpa"), query, key, value, **OPTIONS)
    assert stripped


def test_training_runs_whole(stripped):
    query, key, value = (x.requires_grad_() for x in tensors(500))
    ad.attention(query, key, value, is_causal=True, enable_gqa=True, backend="torch_sdpa")
    assert not stripped
