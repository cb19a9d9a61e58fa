"""Seeded calls with picked keys, and a way to run them on any device."""

import contextlib
import itertools
import math
from dataclasses import dataclass, field, replace
from unittest import mock

import torch

import attn_dispatch as ad
from attn_dispatch.backends.triton_picked import TritonPicked
from attn_dispatch.contract.machine import imagined
from tests.backends.interpreting import strict
from tests.backends.triton_decode.cases import leading
from tests.backends.undispatched import attention_by
from tests.oracle import assert_matches, formula

CAUSAL = {"is_causal": True}
FROM_THE_END = {"is_causal": True, "align": "bottom_right"}
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


attention = attention_by(TritonPicked)


@contextlib.contextmanager
def planned_for(sm, multiprocessors=1):
    """Plan as that card would. With one multiprocessor, a program lists several queries' picks."""
    from attn_dispatch.backends.triton_picked import host

    machine = replace(imagined(sm), multiprocessors=multiprocessors)
    with mock.patch.object(host, "passes_for", lambda call, _: host.Passes(call, machine)):
        yield


@dataclass(frozen=True)
class Case:
    """Picks have repeats, both kinds of padding and an empty row. Keys that do not exist: NaN."""

    shape: tuple  # sequences, heads, kv heads, queries, keys, head dim
    picks: int
    block: int = 1
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float16
    value_dim: int | None = None
    latent: bool = False
    shared: bool = False  # one list of picks for all key heads
    index_dtype: torch.dtype = torch.int32
    lengths: tuple | None = None
    starts: tuple | None = None
    page: int | None = None
    cu_q: tuple | None = None
    cu_k: tuple | None = None
    alibi: bool = False
    sinks: bool = False
    narrow: tuple = (None, None)  # the dtypes of a Scaled key and value
    trains: bool = True
    multiprocessors: int = 1

    def build(self, device):
        """Query, key and value, and the options."""
        sequences, heads, kv_heads, q_len, kv_len, dim = self.shape
        torch.manual_seed(0)
        query = torch.randn(1 if self.cu_q else sequences, heads, q_len, dim)
        rows = (1 if self.cu_k else sequences, kv_heads, kv_len)
        cache = [torch.randn(*rows, width) for width in (dim, self.value_dim or dim)]
        top = ad.TopK(self._indices(len(query)).to(device), self.block)
        options = {"enable_gqa": True, "attn_mask": top}
        if self.lengths or self.cu_k:
            cache, options["seqlens"] = self._ragged(cache, device)
        if self.alibi:
            options["alibi_slopes"] = torch.rand(len(query), heads).to(device) / 16
        if self.sinks:
            options["sinks"] = torch.randn(heads).to(device).requires_grad_(self.trains)
        tensors = [x.to(device, self.dtype) for x in (query, *cache)]
        if self.options.get("layout") == "bshd":
            tensors = [x.transpose(1, 2).contiguous() for x in tensors]
        for place, dtype in enumerate(self.narrow, 1):
            if dtype:
                scale = torch.rand(sequences, kv_heads) + 0.25
                tensors[place] = ad.Scaled(tensors[place].to(dtype), scale.to(device))
        return tensors, options | self.options

    def given(self, function):
        """With `latent`, the function takes the key's first columns for its value."""

        def attend(query, key, value, **options):
            return function(query, key, leading(key, self.value_dim, value), **options)

        return attend if self.latent else function

    def _indices(self, batch):
        _, _, kv_heads, q_len, kv_len, _ = self.shape
        blocks = math.ceil((_longest(self.cu_k) or kv_len) / self.block)
        shape = (self.picks, q_len, 1 if self.shared else kv_heads, batch)
        picks = torch.randint(-1, blocks + 1, shape, dtype=self.index_dtype).permute(3, 2, 1, 0)
        picks[..., -1] = picks[..., 0]
        limits = torch.iinfo(self.index_dtype)
        # Narrowed to 32 bits, these would be block 1.
        vast = [1 - 2**32, 1 + 2**32] if limits.bits == 64 else [limits.min, limits.max]
        picks[0, 0, 0, 1:3] = torch.tensor(vast)
        if q_len > 2:
            picks[0, :, 2] = -1
        return picks

    def _ragged(self, cache, device):
        def indices(values):
            return None if values is None else torch.as_tensor(values).to(device, torch.int32)

        keys = torch.arange(self.shape[4])
        if self.cu_k:
            ends, starts = self.cu_k[-1:], self.cu_k[:1]
        else:
            ends, starts = self.lengths, self.starts or (0,)
        gone = (keys >= torch.tensor(ends)[:, None]) | (keys < torch.tensor(starts)[:, None])
        cache = [x.masked_fill(gone[:, None, :, None], math.nan) for x in cache]
        if self.cu_k:
            offsets = (self.cu_q, self.cu_k)
            return cache, ad.Packed(*map(indices, offsets), *map(_longest, offsets))
        if not self.page:
            return cache, ad.KVLengths(indices(ends), indices(self.starts))
        pools = [x.unflatten(2, (-1, self.page)).transpose(1, 2).flatten(0, 1) for x in cache]
        order = torch.randperm(len(pools[0]))
        table = order.argsort().view(len(ends), -1).masked_fill(gone[:, :: self.page], 10**9)
        paged = ad.Paged(indices(table), indices(ends), indices(self.cu_q), _longest(self.cu_q))
        return [pool[order].contiguous() for pool in pools], paged


def _longest(offsets):
    return offsets and max(b - a for a, b in itertools.pairwise(offsets))


EVERYTHING = {"window": (70, 3), "align": "bottom_right", "softcap": 2.0, "return_lse": True}
PACKED = {"cu_q": (1, 4, 4, 5, 7), "cu_k": (2, 43, 50, 50, 97)}
CASES = {
    "single keys": Case((2, 6, 2, 1, 300, 32), 150, index_dtype=torch.int64),
    "blocks of 3, shared": Case(
        (1, 4, 2, 4, 4, 20), 4, 3, CAUSAL | {"layout": "bshd"}, torch.float32, 40, shared=True
    ),
    "blocks of 64": Case((1, 16, 1, 5, 200, 64), 4, 64, FROM_THE_END),
    "blocks of 100, shared": Case((1, 6, 2, 2, 130, 16), 4, 100, shared=True),
    "many blocks": Case((1, 1, 1, 1, 17000, 16), 20, 16),
    "one vast block": Case((1, 2, 1, 4, 70, 16), 6, 2**31 - 1, FROM_THE_END),
    "every option": Case(
        (3, 2, 1, 3, 120, 16),
        40,
        2,
        EVERYTHING,
        lengths=(120, 0, 50),
        starts=(0, 0, 7),
        alibi=True,
        sinks=True,
    ),
    "packed": Case(
        (2, 2, 1, 4, 99, 16), 30, 1, FROM_THE_END, sinks=True, cu_q=(0, 1, 4), cu_k=(2, 43, 97)
    ),
    "packed blocks": Case((4, 2, 1, 8, 99, 16), 4, 16, EVERYTHING, alibi=True, **PACKED),
    "pages": Case((2, 2, 1, 2, 70, 16), 40, lengths=(69, 8), page=7),
    "blocks across pages": Case(
        (3, 3, 1, 6, 96, 16), 4, 32, EVERYTHING, lengths=(96, 5, 41), page=12, cu_q=(0, 3, 3, 5)
    ),
    "split": Case(
        (2, 2, 1, 1, 9000, 24),
        1100,
        options={"return_lse": True},
        lengths=(9000, 100),
        sinks=True,
        trains=False,
        multiprocessors=9,
    ),
    "latent": Case((1, 80, 1, 1, 100, 576), 130, value_dim=512, latent=True),
    "latent, split among many rows": Case(
        (2, 80, 2, 3, 400, 288),
        150,
        2,
        EVERYTHING | {"window": (300, 0)},
        value_dim=248,
        latent=True,
        lengths=(400, 20),
        page=8,
        alibi=True,
        sinks=True,
        multiprocessors=24,
    ),
    "latent blocks": Case((1, 2, 1, 3, 60, 48), 4, 16, value_dim=24, latent=True),
    "latent pages in e4m3": Case(
        (2, 4, 1, 2, 64, 80),
        40,
        value_dim=64,
        latent=True,
        lengths=(64, 17),
        page=16,
        narrow=(E4M3, E4M3),
    ),
    "packed keys in e5m2": Case(
        (2, 1, 1, 2, 40, 16), 4, 16, narrow=(E5M2, None), cu_q=(0, 1, 2), cu_k=(0, 19, 40)
    ),
    "values in e4m3": Case((2, 4, 2, 1, 40, 16), 20, narrow=(None, E4M3), sinks=True),
    "one key, in e4m3": Case((2, 16, 1, 1, 1, 64), 9, options={"scale": 1.0}, narrow=(E4M3, E4M3)),
}


def check(case, device, function=attention):
    tensors, options = case.build(device)
    reference = case.given(formula)
    assert_matches(
        case.given(function), *tensors, backward=case.trains, reference=reference, **options
    )


@contextlib.contextmanager
def interpreting(sm=90, multiprocessors=1):
    """Runs are short, so that a block has several."""
    from attn_dispatch.backends.triton_picked import pickers
    from tests.backends.latent_stand_in import standing_in

    short_runs = mock.patch.object(pickers, "run_length", lambda _: 3)
    with planned_for(sm, multiprocessors), short_runs, standing_in(), strict():
        yield


def in_the_interpreter(function, *args, multiprocessors=1):
    with interpreting(multiprocessors=multiprocessors):
        function(*args, "cpu")


def check_interpreted(case, sm=90):
    with interpreting(sm, case.multiprocessors):
        check(case, "cpu")


def launches_of(sm, case):
    """Each launch of both passes, by the kernel's name."""
    from tools import offline

    (query, key, value), options = case.build("cpu")

    def run():
        output = case.given(attention)(query.requires_grad_(case.trains), key, value, **options)
        if case.trains:
            (output[0] if isinstance(output, tuple) else output).sum().backward()

    with planned_for(sm, case.multiprocessors):
        return {each.kernel.__name__: each for each in offline.launches_of(run)}


def _results(tensors, grad=None, **options):
    """The output, the LSE and the gradients."""
    leaves = [x.clone().requires_grad_() for x in tensors]
    output, lse = attention(*leaves, return_lse=True, **options)
    leaves += [options["sinks"]] if "sinks" in options else []
    grad = torch.ones_like(output) if grad is None else grad
    return output, lse, *torch.autograd.grad(output, leaves, grad)


def check_unseen_nan(block, device):
    """Block 0 is picked by nobody, and block 3 by all. The last query alone sees its last key."""
    tensors = [torch.randn(1, 1, length, 16, device=device) for length in (3, 4 * block, 4 * block)]
    top = ad.TopK(torch.tensor([[[[3, 1], [-1, 3], [2, 3]]]], device=device), block)
    wanted = _results(tensors, attn_mask=top, **FROM_THE_END)
    for x in tensors[1:]:
        x[:, :, :block] = x[:, :, -1] = math.nan
    found = _results(tensors, attn_mask=top, **FROM_THE_END)
    assert found[0][:, :, 2].isnan().all()
    for got, want, rows in zip(found, wanted, (2, 2, 2, 2 * block, 2 * block), strict=True):
        torch.testing.assert_close(got[:, :, :rows], want[:, :, :rows])


def check_strangers(block, device):
    """Rows 1 and 2, with keys 5 to 24, lie between a spare row and a sequence of NaN."""
    tensors = [torch.randn(1, 1, length, 16, device=device) for length in (4, 30, 30, 4)]
    offsets = (torch.tensor(each, device=device) for each in ([1, 3, 4], [5, 25, 30]))
    picks = torch.arange(-2, 30, device=device).expand(1, 1, 4, -1)
    options = {"attn_mask": ad.TopK(picks, block), "seqlens": ad.Packed(*offsets, 2, 20)}
    options["sinks"] = torch.zeros(1, device=device, requires_grad=True)
    wanted = _results(tensors[:3], tensors[3], **options)
    for x, first in zip(tensors, (1, 5, 5, 1), strict=True):
        x[:, :, :first] = math.nan
    torch.testing.assert_close(_results(tensors[:3], tensors[3], **options), wanted)
    ends = (3, 25, 25, 3)
    for x, end in zip(tensors, ends, strict=True):
        x[:, :, end:] = math.nan
    found = _results(tensors[:3], tensors[3], **options)
    for got, want, end in zip(found, wanted, (3, 3, *ends[:3]), strict=False):
        torch.testing.assert_close(got[:, :, :end], want[:, :, :end])


def check_any_order(device):
    """Each call has as many picks, since the splits follow from that count."""
    tensors = [torch.randn(1, 1, length, 16, device=device) for length in (1, 200, 200)]
    picks = torch.randperm(200, device=device)[:70].view(1, 1, 1, -1)
    again = torch.cat([picks.flip(-1), picks], -1)
    padded = torch.cat([picks, torch.full_like(picks, -1)], -1)
    outputs = [attention(*tensors, ad.TopK(x)) for x in (padded, again.int())]
    assert torch.equal(*outputs)


def check_far_rows(device):
    """Rows past 2^31 elements, in memory that is otherwise never touched."""
    stride, near = 2**21, torch.randn(1, 1, 16, 16, device=device).half()
    far = torch.empty(1040 * stride, dtype=near.dtype, device=device)
    far = far.as_strided((1, 1, 1040, 16), (0, 0, stride, 1))
    far[:, :, 1024:] = near
    query, block = near[:, :, :1].clone(), torch.zeros(1, 1, 1, 1, dtype=torch.int32, device=device)
    found = attention(query, far, far, ad.TopK(block + 64, 16))
    assert torch.equal(found, attention(query, near, near, ad.TopK(block, 16)))
