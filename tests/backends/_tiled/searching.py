"""Calls whose tiles are found on the device, and ways to run them with or without a GPU."""

import contextlib
import functools
import math
from dataclasses import dataclass, field, replace
from unittest import mock

import torch

import attn_dispatch as ad
from attn_dispatch.backends._tiled.search import sizes
from tests import oracle
from tests.backends import triton_cases
from tests.backends.triton_cases import CAUSAL, FROM_THE_END, LSE, Case


def documents(device):
    document = torch.repeat_interleave(torch.tensor([70, 1, 150, 300])).to(device)
    return lambda b, h, p, j: (j <= p) & (document[p] == document[j])


def neighbours(device):
    return lambda b, h, p, j: (abs(p // 20 - j // 20) <= 1) & (abs(p % 20 - j % 20) <= 2)


def midpoints(device):
    document = torch.arange(100, device=device) // 30
    return lambda b, h, p, j: document[j + (p - j) // 2] == document[p]


def by_member(device):
    reach = torch.tensor([[3, 90], [40, 0], [200, 7], [5, 5]], dtype=torch.int16, device=device)
    return lambda b, h, p, j: (j < b) | (abs(p - j) <= reach[b, h])


def window(device):
    return lambda b, h, p, j: (j <= p) & (p - j < 50)


def _learned(function, device, **shapes):
    generator = torch.Generator().manual_seed(2)
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return functools.partial(
        function, **{n: x.to(device).requires_grad_() for n, x in drawn.items()}
    )


def relative(device):
    return _learned(lambda s, b, h, p, j, table: s + table[h, p - j + 399], device, table=(2, 800))


def forgetting(device):
    return _learned(lambda s, b, h, p, j, c: s + c[b, h, p] - c[b, h, j], device, c=(4, 2, 400))


def bucketed(device):
    def score_mod(score, b, h, p, j, table, gain):
        bucket = torch.log2(abs(j + 1 - p).float() + 1).long() + 10 * (p - j > 0)
        return score * gain[j // 7].sigmoid() + table[bucket, h] * (j // 3 % 2 == 0)

    return _learned(score_mod, device, table=(20, 2), gain=(60,))


def capped(device):
    def score_mod(score, b, h, p, j, gain, slopes):
        return 3 * torch.tanh(score * gain / 3) - slopes[h].abs() * torch.log1p(abs(p - j)) / 4

    return _learned(score_mod, device, gain=(), slopes=(2,))


@dataclass(frozen=True)
class Searched:
    """A `Case`, and makers of its functions. A layout is taken to lie on a GPU."""

    case: Case
    functions: dict = field(default_factory=dict)
    picks: tuple | None = None  # batch, heads, picks and block
    learns_slopes: bool = False
    room: int | None = None  # bytes for a function's bits and lists

    def build(self, device):
        qkv, options = self.case.build(device)
        options |= {name: make(device) for name, make in self.functions.items()}
        options["attn_mask"] = tuple(
            ad.BlockSparse(x.layout.to(device), x.block) if isinstance(x, ad.BlockSparse) else x
            for x in options["attn_mask"]
        )
        if self.learns_slopes:
            options["alibi_slopes"].requires_grad_()
        if self.picks:
            batch, heads, count, block = self.picks
            q_len, kv_len = self.case.shape[3:5]
            generator, shape = torch.Generator().manual_seed(3), (batch, heads, q_len, count)
            picks = torch.randint(-2, math.ceil(kv_len / block) + 2, shape, generator=generator)
            picks[:, :, 3], picks[..., 0] = -1, picks[..., -1].clone()
            options["attn_mask"] += (ad.TopK(picks.to(device), block),)
        return qkv, options

    @contextlib.contextmanager
    def on(self, device):
        with contextlib.ExitStack() as stack:
            stack.enter_context(triton_cases.on_device(self.case, device))
            if device == "cpu":
                stack.enter_context(mock.patch.object(ad.BlockSparse, "is_on_gpu", True))
                stack.enter_context(mock.patch("torch.cuda.current_stream"))
            if self.room is not None:
                stack.enter_context(mock.patch.object(sizes, "room_for", lambda _: self.room))
            yield


def check(searched, device="cpu"):
    qkv, options = searched.build(device)
    with searched.on(device):
        oracle.assert_matches(triton_cases.attention, *qkv, **options)


def train_once(searched, device="cpu"):
    qkv, options = searched.build(device)
    with searched.on(device):
        out = triton_cases.attention(*(x.requires_grad_() for x in qkv), **options)
        out = out[0] if isinstance(out, tuple) else out
        torch.autograd.grad(out, qkv, torch.ones_like(out))


PACKED = Case(
    (1, 2, 1, 230, 220, 32),
    options=FROM_THE_END | LSE,
    cuts=((2, 90, 90, 91, 225), (5, 105, 110, 110, 215)),
)
PACKED_SQUARES = Case((1, 2, 1, 200, 200, 32), cuts=((0, 70, 70, 190),) * 2, sinks=True)
CACHE = Case((3, 2, 1, 20, 200, 64), options=FROM_THE_END, lengths=(200, 0, 131), starts=(70, 0, 0))

CASES = {
    "buckets, packed": Searched(PACKED, {"score_mod": bucketed}),
    "documents": Searched(Case((1, 2, 1, 270, 270, 128), options=LSE), {"mask_mod": documents}),
    "129 tokens, in the kernel": Searched(
        Case((1, 2, 1, 129, 129, 20)), {"mask_mod": documents}, room=900
    ),
    "an index between p and j": Searched(Case((1, 1, 1, 100, 100, 32)), {"mask_mod": midpoints}),
    "lists that overflow": Searched(
        Case((1, 1, 1, 300, 300, 32)), {"mask_mod": by_member}, room=80
    ),
    "neighbours, narrow tiles": Searched(
        Case((1, 1, 1, 90, 90, 128), torch.float32, sm=86), {"mask_mod": neighbours}
    ),
    "by member, with a mask and a bias": Searched(
        Case(
            (2, 2, 1, 70, 270, 32), mask="b11k", bias="1hqk", bias_grad=True, options=FROM_THE_END
        ),
        {"mask_mod": by_member},
    ),
    "packed mask": Searched(PACKED, {"mask_mod": by_member}),
    "cached mask": Searched(CACHE, {"mask_mod": by_member}),
    "relative bias": Searched(Case((2, 2, 1, 100, 130, 64)), {"score_mod": relative}),
    "packed gates": Searched(PACKED_SQUARES, {"score_mod": forgetting, "mask_mod": window}),
    "cached gates": Searched(
        Case((2, 2, 1, 20, 100, 32), lengths=(100, 31), starts=(9, 0)), {"score_mod": forgetting}
    ),
    "capped twice": Searched(
        Case(
            (1, 2, 2, 70, 140, 32),
            torch.float32,
            options={"softcap": 4.0} | LSE,
            alibi=True,
            mask="11qk",
            bias="1hqk",
            bias_grad=True,
        ),
        {"score_mod": capped},
    ),
    "learned slopes": Searched(
        Case((2, 2, 1, 70, 100, 32), torch.float32, options=CAUSAL | FROM_THE_END, alibi=True),
        {"score_mod": relative},
        learns_slopes=True,
    ),
    "picks": Searched(Case((2, 4, 2, 70, 200, 32), options=LSE, sinks=True), picks=(1, 2, 35, 1)),
    "picked blocks": Searched(
        Case((1, 2, 1, 150, 300, 128), options=CAUSAL | FROM_THE_END, mask="11qk"),
        picks=(1, 1, 2, 64),
    ),
    "packed picks": Searched(PACKED, {"mask_mod": by_member}, picks=(1, 1, 4, 11)),
    "cached picks": Searched(CACHE, picks=(1, 1, 3, 40)),
    "layout": Searched(Case((2, 2, 1, 200, 260, 64), block=64, options=CAUSAL)),
    "layout of 12": Searched(Case((2, 2, 1, 70, 100, 32), block=12, layout="b1", mask="b11k")),
    "layout and a function": Searched(
        Case((1, 2, 1, 100, 100, 32), block=32), {"mask_mod": window}
    ),
    "packed layout": Searched(replace(PACKED, block=64)),
    "cached layout": Searched(replace(CACHE, block=16, starts=None, layout="")),
}
