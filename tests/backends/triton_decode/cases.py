"""Seeded decode calls, and a way to run them on any device."""

import itertools
import math
from dataclasses import dataclass, field, replace
from unittest import mock

import torch

import attn_dispatch as ad
from attn_dispatch.backends.triton_decode import TritonDecode
from attn_dispatch.contract.machine import imagined
from tests.backends.undispatched import attention_by
from tests.oracle import assert_matches

FROM_THE_END = {"is_causal": True, "align": "bottom_right"}
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


attention = attention_by(TritonDecode, trains=False)


def planned_for(sm, multiprocessors=6):
    """Plan as that card would. With few multiprocessors, small calls are split and still quick."""
    from attn_dispatch.backends.triton_decode import host

    machine = replace(imagined(sm), multiprocessors=multiprocessors)
    return mock.patch.object(host, "machine_of", lambda _: machine)


def leading(key, dim, value=None):
    """The view `key[..., :dim]`. A Scaled one takes the scale of `value`."""
    if isinstance(key, ad.Scaled):
        return ad.Scaled(key.data[..., :dim], value.scale)
    return key[..., :dim]


@dataclass(frozen=True)
class Case:
    """Whatever lies outside `starts:lengths` is NaN, and unused table entries are out of range."""

    shape: tuple  # sequences, heads, kv heads, queries, keys, head dim
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float16
    value_dim: int | None = None
    lengths: tuple | None = None
    starts: tuple | None = None
    page: int | None = None
    cu_q: tuple | None = None
    mask: str | None = None  # "right" or "left" padding, "holes" in each row, or "lowest" bias
    bias: bool = False
    alibi: bool = False
    sinks: bool = False
    narrow: tuple = (None, None)  # the dtypes of a Scaled key and value
    scale_dims: int = 2
    latent: bool = False  # the value is a view of the key
    seed: int = 0

    def build(self, device):
        """Query, key and value, and the options."""
        sequences, heads, kv_heads, q_len, kv_len, dim = self.shape
        torch.manual_seed(self.seed)
        query = torch.randn(1 if self.cu_q else sequences, heads, q_len, dim)
        cache = [torch.randn(sequences, kv_heads, kv_len, d) for d in (dim, self.value_dim or dim)]
        options = {"enable_gqa": True, "attn_mask": tuple(x.to(device) for x in self._masks())}
        if self.lengths:
            cache, options["seqlens"] = self._ragged(cache, device)
        if self.alibi:
            options["alibi_slopes"] = torch.rand(heads).to(device) / 16
        if self.sinks:
            options["sinks"] = torch.randn(heads).to(device) + 3
        tensors = [x.to(device, self.dtype) for x in (query, *cache)]
        if self.options.get("layout") == "bshd":
            tensors = [x.transpose(1, 2).contiguous() for x in tensors]
        for place, dtype in enumerate(self.narrow, 1):
            if dtype:
                scale = torch.rand((sequences, kv_heads)[2 - self.scale_dims :]) + 0.25
                tensors[place] = ad.Scaled(tensors[place].to(dtype), scale.to(device))
        if self.latent:
            tensors[2] = leading(tensors[1], self.value_dim or dim, tensors[2])
        return tensors, options | self.options

    def _masks(self):
        sequences, heads, _, q_len, kv_len, _ = self.shape
        kept = torch.linspace(kv_len, 0, sequences).view(-1, 1, 1, 1)
        padding = torch.arange(kv_len) < kept
        if self.mask in ("right", "left"):
            yield padding if self.mask == "right" else padding.flip(-1)
        elif self.mask == "lowest":
            padding[..., 0] = True
            yield torch.where(padding, 0, torch.finfo(self.dtype).min).to(self.dtype)
        elif self.mask == "holes":
            yield padding & (torch.rand(sequences, 1, q_len, kv_len) < 0.6)
        if self.bias:
            yield torch.randn(1, heads, q_len, kv_len)

    def _ragged(self, cache, device):
        def indices(values):
            return None if values is None else torch.as_tensor(values).to(device, torch.int32)

        keys, lengths = torch.arange(self.shape[4]), torch.tensor(self.lengths)[:, None]
        gone = (keys >= lengths) | (keys < torch.tensor(self.starts or (0,))[:, None])
        cache = [x.masked_fill(gone[:, None, :, None], math.nan) for x in cache]
        if not self.page:
            return cache, ad.KVLengths(indices(self.lengths), indices(self.starts))
        pools = [x.unflatten(2, (-1, self.page)).transpose(1, 2).flatten(0, 1) for x in cache]
        order = torch.randperm(len(pools[0]))
        table = order.argsort().view(len(lengths), -1).masked_fill(gone[:, :: self.page], 10**9)
        longest = self.cu_q and max(b - a for a, b in itertools.pairwise(self.cu_q))
        paged = ad.Paged(indices(table), indices(self.lengths), indices(self.cu_q), longest)
        return [pool[order].contiguous() for pool in pools], paged


CASES = {
    "one query": Case((1, 8, 2, 1, 700, 128)),
    "one key": Case((3, 8, 2, 1, 1, 128)),
    "draft": Case((2, 4, 1, 4, 333, 128), FROM_THE_END | {"layout": "bshd", "return_lse": True}),
    "more queries than keys": Case((1, 3, 1, 16, 5, 64), FROM_THE_END | {"return_lse": True}),
    "right padding": Case((3, 4, 1, 1, 400, 128), mask="right"),
    "left padding": Case((3, 4, 1, 1, 400, 128), mask="left"),
    "lowest padding": Case((3, 2, 2, 1, 300, 64), mask="lowest"),
    "holes and bias": Case((3, 2, 1, 3, 300, 40), mask="holes", bias=True, value_dim=20),
    "lengths": Case((4, 4, 1, 1, 600, 128), lengths=(600, 0, 1, 257), starts=(70, 0, 0, 257)),
    "window, sinks, cap and alibi": Case(
        (3, 4, 2, 2, 600, 64),
        {"window": (300, 0), "align": "bottom_right", "softcap": 2.0, "return_lse": True},
        lengths=(600, 0, 90),
        sinks=True,
        alibi=True,
    ),
    "pages of 16": Case((3, 4, 1, 1, 512, 128), lengths=(512, 17, 0), page=16),
    "pages of 7 in float32": Case(
        (2, 2, 2, 2, 140, 32), FROM_THE_END, torch.float32, lengths=(139, 1), page=7
    ),
    "prefill beside decode": Case(
        (4, 4, 1, 45, 400, 64),
        FROM_THE_END | {"return_lse": True},
        lengths=(40, 400, 9, 300),
        page=1,
        cu_q=(1, 41, 42, 42, 43),
    ),
    "wide heads": Case((1, 2, 1, 1, 100, 512)),
    "a value of another width": Case((1, 4, 1, 1, 100, 192), value_dim=128),
    "a value wider than a tile": Case((1, 2, 1, 2, 70, 576), FROM_THE_END | {"return_lse": True}),
}
SCALED = {
    "pages in e4m3": Case(
        (3, 8, 2, 1, 512, 128), lengths=(512, 17, 0), page=16, narrow=(E4M3, E4M3)
    ),
    "keys alone in e5m2": Case(
        (2, 4, 2, 2, 300, 48),
        FROM_THE_END | {"layout": "bshd", "softcap": 2.0, "return_lse": True},
        lengths=(300, 90),
        sinks=True,
        narrow=(E5M2, None),
        scale_dims=1,
    ),
    "prefill in 8 bits": replace(CASES["prefill beside decode"], narrow=(E4M3, E5M2)),
    "narrow heads in 8 bits": Case((1, 2, 1, 1, 300, 16), dtype=torch.float32, narrow=(E4M3, E4M3)),
    "values alone in e4m3": Case((1, 2, 1, 1, 150, 576), value_dim=512, narrow=(None, E4M3)),
}
MLA = Case((1, 16, 1, 1, 200, 576), {"scale": 192**-0.5}, value_dim=512, latent=True)
PAGED_MLA = replace(MLA, shape=(3, 16, 1, 1, 160, 576), lengths=(160, 17, 0), page=16)
LATENT = {
    "16 heads": MLA,
    "128 heads with lengths": replace(
        MLA, shape=(2, 128, 1, 1, 300, 576), lengths=(300, 40), starts=(3, 0), sinks=True
    ),
    "latent pages": PAGED_MLA,
    "latent pages in e4m3": replace(PAGED_MLA, narrow=(E4M3, E4M3)),
    "latent prefill": replace(
        MLA, shape=(1, 2, 1, 70, 90, 576), options=FROM_THE_END | {"return_lse": True}
    ),
    "many rows, packed in pages": Case(
        (3, 24, 2, 9, 304, 288),
        {"window": (150, 0), "align": "bottom_right", "softcap": 2.0, "return_lse": True},
        value_dim=248,
        latent=True,
        lengths=(300, 0, 4),
        page=16,
        cu_q=(1, 7, 7, 8),
        alibi=True,
        sinks=True,
    ),
    "288 as 256 and 32": Case(
        (2, 4, 2, 2, 90, 288), {"layout": "bshd"}, value_dim=256, latent=True, mask="holes"
    ),
    "a padded tail in e5m2": Case(
        (1, 4, 1, 1, 150, 272), value_dim=256, latent=True, narrow=(E5M2, E5M2)
    ),
    "a padded value in float32": Case(
        (1, 4, 1, 1, 90, 192), dtype=torch.float32, value_dim=104, latent=True, bias=True
    ),
    "all of the key": replace(MLA, shape=(1, 4, 1, 1, 70, 512)),
    "a small part of the key": replace(MLA, value_dim=32),
}


def check(case, device):
    tensors, options = case.build(device)
    assert_matches(attention, *tensors, backward=False, **options)


def check_interpreted(case):
    from tests.backends.latent_stand_in import standing_in

    with planned_for(90), standing_in():
        check(case, "cpu")


def check_every_byte(sm, device):
    """With one key, the output is its value. In the interpreter, Triton's own e4m3 has no NaN."""
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(1, 1, 1, 256)
    query = torch.zeros(codes.shape, dtype=torch.float16, device=device)
    key = ad.Scaled(query.to(E4M3), 1.0)
    for dtype in (E4M3, E5M2) if device == "cpu" else (E4M3,):
        with planned_for(sm):
            found = attention(query, key, ad.Scaled(codes.view(dtype), 0.5))
        wanted = (codes.view(dtype).float() * 0.5).half()
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def check_sums_of_131072_keys(device, dim):
    half = {"device": device, "dtype": torch.float16}
    cache = ad.Scaled(torch.full((1, 1, 131072, dim), 1.5, **half).to(E4M3), 0.5)
    assert (attention(torch.zeros(1, 1, 1, dim, **half), cache, cache) == 0.75).all()


def check_range_of_bfloat16(device):
    """Bytes are multiplied in float16, whose range neither these queries nor their weights fit."""
    case = replace(MLA, dtype=torch.bfloat16, narrow=(E4M3, E4M3))
    (query, key, value), options = case.build(device)

    for factor in (2.0**60, 2.0**-60):
        scaled = ad.Scaled(key.data, key.scale / factor)
        assert_matches(attention, query * factor, scaled, value, backward=False, **options)

    # The first key is 2^28 times as heavy as any other, and its value is 0.
    key, value = torch.zeros(2, 1, 1, 65, 32, device=device)
    key[:, :, 0, 0], value[:, :, 1:] = 28, 1
    query = torch.ones(1, 1, 1, 32, dtype=torch.bfloat16, device=device)
    found = attention(query, *(ad.Scaled(x.to(E4M3), 1.0) for x in (key, value)), scale=math.log(2))
    torch.testing.assert_close(found, torch.full_like(found, 64 * 2.0**-28), rtol=2**-7, atol=0)


def check_latent_and_its_twin(attend, device):
    """The twin has the view's shape and strides, in other memory."""
    (query, key, value), options = MLA.build(device)
    twin = leading(torch.randn_like(key), 512)
    for each in (value, twin, value, twin):
        found = attend(query, key, each, **options)
        assert_matches(
            lambda *_, found=found, **__: found, query, key, each, backward=False, **options
        )


def run_for(sm, case):
    tensors, options = case.build("cpu")
    with planned_for(sm):
        attention(*tensors, **options)
