"""Inputs that make no sense are refused by name, before any kernel runs."""

import math

import numpy
import pytest
import torch

import attn_dispatch as ad
from tests.problems import qkv

OFFSETS, ONE = torch.tensor([0, 6, 16]), torch.tensor([16])
BAD = [
    ({"query": [1.0]}, TypeError, "query must be a tensor, got list"),
    ({"key": None}, TypeError, "key must be a tensor"),
    ({"query": torch.ones(8)}, ValueError, r"query must be .*got shape \(8,\)"),
    ({"value": torch.ones(1, 2, 17, 8)}, ValueError, "one length, got 16 and 17"),
    ({"key": torch.ones(1, 2, 16, 4)}, ValueError, "one head dim, got 8 and 4"),
    ({"key": torch.ones(1, 2, 16, 8).half()}, TypeError, "one dtype.*float16"),
    ({"key": torch.ones(1, 2, 16, 8).long()}, TypeError, "key must be.*int64"),
    ({"key": torch.ones(1, 2, 16, 8, device="meta")}, ValueError, "key is on meta"),
    ({"query": torch.ones(1, 4, 16, 8)}, ValueError, "enable_gqa=True"),
    ({"query": torch.ones(1, 3, 16, 8), "enable_gqa": True}, ValueError, "3 heads.*divide"),
    ({"query": torch.ones(2, 2, 16, 8), "key": torch.ones(3, 2, 16, 8)}, ValueError, "broadcast"),
    ({"attn_mask": torch.ones(16, 15)}, ValueError, r"attn_mask of shape \(16, 15\)"),
    ({"attn_mask": torch.ones(16, 16).long()}, TypeError, "attn_mask must be bool.*int64"),
    ({"attn_mask": "causal"}, TypeError, "attn_mask must be.*got str"),
    ({"attn_mask": (torch.ones(3), torch.ones(16))}, ValueError, "do not combine"),
    ({"attn_mask": ad.BlockSparse(torch.ones(3, 3), 8)}, ValueError, "3"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p.*1.5"),
    ({"dropout_p": "0.1"}, TypeError, "dropout_p must be a number"),
    ({"is_causal": "yes"}, TypeError, "is_causal.*'yes'"),
    ({"scale": math.nan}, ValueError, "scale must be finite"),
    ({"layout": "bhld"}, ValueError, "layout must be 'bhsd' or 'bshd', got 'bhld'"),
    ({"align": "right"}, ValueError, "align.*'right'"),
    ({"window": (-1, 0)}, ValueError, "window's left side.*-1"),
    ({"window": 4}, TypeError, r"window must be \(left, right\)"),
    ({"window": (1.5, 0)}, TypeError, "window's left side.*1.5"),
    ({"softcap": 0.0}, ValueError, "softcap must be positive"),
    ({"sinks": torch.ones(3)}, ValueError, r"sinks of shape \(3,\)"),
    ({"alibi_slopes": [1.0, 2.0]}, TypeError, "alibi_slopes must be a tensor"),
    ({"seqlens": ONE}, TypeError, "seqlens must be Packed"),
    ({"seqlens": ad.Packed(OFFSETS, OFFSETS, 4, 10)}, ValueError, "max_q.*got 6"),
    ({"seqlens": ad.Packed(OFFSETS, OFFSETS[:2], 10, 10)}, ValueError, "got 3 and 2"),
    ({"seqlens": ad.Packed(OFFSETS.float(), OFFSETS, 10, 10)}, TypeError, "cu_q.*float32"),
    ({"seqlens": ad.KVLengths(ONE + 1)}, ValueError, "lengths must be from 0 to 16, got 17"),
    ({"seqlens": ad.KVLengths(OFFSETS)}, ValueError, "lengths must have an entry"),
    ({"seqlens": ad.Paged(ONE[None], ONE)}, ValueError, "block_table.*got 16"),
    ({"seqlens": ad.Paged(ONE[None], ONE, OFFSETS)}, ValueError, "max_q must be given"),
    ({"linear": True}, TypeError, "linear must be a Linear"),
    ({"linear": ad.Linear("gelu")}, ValueError, "feature_map.*'gelu'"),
    ({"linear": ad.Linear(), "scale": 0.5}, ValueError, "cannot take scale, got 0.5"),
    ({"linear": ad.Linear(), "attn_mask": torch.ones(16, 16) > 0}, ValueError, "key-padding"),
    ({"linear": ad.Linear(state=(ONE.float(), ONE.float()))}, ValueError, "state.kv must be"),
    ({"backend": "cudn"}, ad.ConfigError, "Did you mean 'cudnn'"),
    ({"backend": 3}, ad.ConfigError, "backend.*got 3"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_input_is_named_even_after_a_good_call(change, error, message):
    good = dict(zip(("query", "key", "value"), qkv(), strict=True))
    ad.attention(**good)
    with ad.record() as decisions, pytest.raises(error, match=message):
        ad.attention(**good | change)
    assert not decisions


def test_numbers_and_lists_of_other_types_mean_the_same():
    tensors = qkv()
    wanted = ad.attention(*tensors, scale=0.5, window=(3, 0), backend="naive")
    loose = {"window": [numpy.int64(3), 0], "backend": [" Naive "]}
    assert torch.equal(ad.attention(*tensors, scale=numpy.float32(0.5), **loose), wanted)
    scale = torch.tensor(0.1)
    ad.attention(*tensors, scale=scale, **loose)
    assert torch.equal(ad.attention(*tensors, scale=scale.fill_(0.5), **loose), wanted)
