"""Seeded random calls, and helpers that run a call on every backend that claims it."""

import functools
import itertools
import math
import random

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.contract import registry
from tests.oracle import assert_matches
from tests.refusals import has_gradients, leaves


def qkv(shape=(1, 2, 16, 8), kv_len=None, kv_heads=None, value_dim=None, **options):
    batch, heads, q_len, dim = shape
    keys = (batch, kv_heads or heads, q_len if kv_len is None else kv_len)
    return tuple(
        torch.randn(size, **options) for size in (shape, (*keys, dim), (*keys, value_dim or dim))
    )


def targets(*leaving_out):
    """Parametrize a test over each backend for ordinary calls, on each device that can run it."""
    special = {"gather_picked", "triton_picked", "chunked_scaled", "chunked_functions"}
    special |= _gated_backends() - {registry.REFERENCE}
    return _on_devices(registry.backends().keys() - special - set(leaving_out), ("cpu", "cuda"))


def gated_targets(*devices):
    return _on_devices(_gated_backends(), devices or ("cpu", "cuda"))


def _gated_backends():
    return {name for name, x in registry.backends().items() if ad.Feature.GATED in x.features}


def _on_devices(names, devices):
    pairs = []
    for device in devices:
        marks = () if device == "cpu" else pytest.mark.gpu
        real = device == "cpu" or torch.cuda.is_available()
        tensors = qkv(device=device if real else "meta")
        rejected = ad.explain(*tensors, gpu=None if real else "sm90").rejected
        for name in sorted(names):
            if not any(
                why.code in ("device", "sm", "unavailable") for why in rejected.get(name, ())
            ):
                pairs.append(pytest.param(name, device, marks=marks, id=f"{name}-{device}"))
    return pytest.mark.parametrize(("backend", "device"), pairs)


def is_eligible(backend, query, key, value, backward=True, **options):
    tensors = leaves((query, key, value), backward)
    with torch.set_grad_enabled(backward):
        return ad.explain(*tensors, backend=backend, **options).chosen == backend


def on(backend):
    return functools.partial(ad.attention, backend=backend)


def check_if_eligible(backend, query, key, value, through=on, **options):
    """Compare with the formula, with gradients if the backend has them. False if it refuses."""
    for backward in (True, False):
        if is_eligible(backend, query, key, value, backward, **options):
            with torch.set_grad_enabled(backward):
                assert_matches(through(backend), query, key, value, backward=backward, **options)
            return True
    return False


def check_or_skip(backend, *tensors, **options):
    """The same for a fixed case, which the backend may refuse only if that is expected."""
    backward = has_gradients(backend, *tensors, **options)
    with torch.set_grad_enabled(backward):
        assert_matches(on(backend), *tensors, backward=backward, **options)


def random_problem(seed, device):
    """(query, key, value), options. Every option appears, alone and with others."""
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def chance(p):
        return rng.random() < p

    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
    dtype = torch.float64 if device == "cpu" and chance(0.2) else dtype
    lengths = [1, 2, 5, 17, 64, 77, 128, 192, 200] + [333, 520] * (device != "cpu")
    q_len = rng.choice(lengths)
    kv_len = q_len if chance(0.45) else rng.choice(lengths)
    dim = rng.choice([8, 20, 31, 32, 64, 64, 128] + [96, 256, 320] * (device != "cpu"))
    value_dim = rng.choice([16, 64, 72]) if chance(0.15) else dim
    batch, kv_heads = rng.choice([1, 2, 3]), rng.choice([1, 2])
    heads = kv_heads * rng.choice([1, 1, 2, 3])
    kind = rng.choice(
        ["dense"] * 7 + ["sparse", "linear"] * 2 + ["packed", "packed", "lengths", "paged"]
    )
    options = {"enable_gqa": True, "is_causal": chance(0.45)}

    def normal(*shape, dtype=dtype):
        return torch.randn(shape).to(device, dtype)

    def indices(values):
        return torch.tensor(values, dtype=rng.choice([torch.int32, torch.int64]), device=device)

    def offsets(total):
        cuts = [0, *sorted(rng.randint(0, total) for _ in range(batch)), total - chance(0.2)]
        cuts = [min(cut, cuts[-1]) for cut in cuts]
        return indices(cuts), max(b - a for a, b in itertools.pairwise(cuts))

    pool, q_batch = (batch, kv_heads, kv_len), batch
    garbage = None
    if kind == "packed":
        cu_q, max_q = offsets(q_len)
        cu_k, max_k = (cu_q, max_q) if q_len == kv_len and chance(0.7) else offsets(kv_len)
        options["seqlens"] = ad.Packed(cu_q, cu_k, max_q, max_k)
        pool, q_batch = (1, kv_heads, kv_len), 1
    elif kind == "lengths":
        ends = [rng.randint(0, kv_len) for _ in range(batch)]
        starts = indices([rng.randint(0, end) for end in ends]) if chance(0.4) else None
        options["seqlens"] = ad.KVLengths(indices(ends), starts)
        garbage = torch.arange(kv_len) >= torch.tensor(ends)[:, None]
    elif kind == "paged":
        page, sequences = rng.choice([1, 7, 16, 64]), batch + 1
        width = math.ceil(kv_len / page)
        kv_len, pool = width * page, (sequences * width, kv_heads, page)
        ends = torch.tensor([rng.randint(0, kv_len) for _ in range(sequences)])
        table = torch.randperm(sequences * width).view(sequences, width)
        garbage = torch.zeros(sequences * width, page, dtype=torch.bool)
        garbage[table.flatten()] = (torch.arange(kv_len) >= ends[:, None]).view(-1, page)
        table = table.masked_fill(
            torch.arange(width) * page >= ends[:, None], rng.choice([-1, 10**6])
        )
        packing = offsets(q_len) if chance(0.4) else ()
        options["seqlens"] = ad.Paged(indices(table.tolist()), indices(ends.tolist()), *packing)
        q_batch = 1 if packing else sequences

    if kind == "linear" and options["is_causal"]:
        pool, kv_len = (batch, kv_heads, q_len), q_len
    tensors = [normal(q_batch, heads, q_len, dim), normal(*pool, dim), normal(*pool, value_dim)]
    if garbage is not None:
        tensors[1:] = [
            x.masked_fill(garbage[:, None, :, None].to(device), math.nan) for x in tensors[1:]
        ]

    if kind == "linear":
        state = None
        if chance(0.4):
            sums = (batch, kv_heads, dim)
            wide = torch.promote_types(dtype, torch.float32)
            state = ad.LinearState(
                normal(*sums, value_dim, dtype=wide), normal(*sums, dtype=wide).abs()
            )
        feature_map = rng.choice(["elu", "relu", None])
        if feature_map != "elu":  # keeps the denominator away from 0, where no dtype is accurate
            for x in tensors[:2]:
                x[..., 0 if feature_map else slice(None)].abs_().add_(0.5)
        options["linear"] = ad.Linear(
            feature_map, chance(0.8), state=state, return_state=chance(0.4)
        )
        if chance(0.3):
            options["attn_mask"] = (torch.rand(batch, 1, 1, kv_len) < 0.7).to(device)
            options["attn_mask"][..., 0] = True
    else:
        masks = []

        def mask_shape():
            full = (q_batch, heads, q_len, kv_len)
            return [
                size if chance(p) else 1
                for size, p in zip(full, (0.5, 0.4, 0.7, 0.95), strict=True)
            ]

        def holes(shape):
            return ((torch.rand(shape) < 0.7) & (torch.rand(*shape[:3], 1) < 0.9)).to(device)

        if kind == "sparse":
            block = rng.choice([1, 12, 16, 32, 48, 64, 128])
            grid = (*mask_shape()[:2], math.ceil(q_len / block), math.ceil(kv_len / block))
            masks.append(ad.BlockSparse(torch.rand(grid) < 0.5, block))
        plain = 0.25 if kind in ("dense", "sparse") else 0.1
        if chance(plain):
            masks.append(holes(mask_shape()))
        if chance(plain):
            bias = normal(*mask_shape(), dtype=torch.float32 if chance(0.2) else dtype)
            bias = bias.where(holes(bias.shape), -math.inf) if chance(0.4) else bias
            masks.append(bias.requires_grad_(chance(0.4)))
        options["attn_mask"] = tuple(masks)
        options["align"] = rng.choice(["top_left", "bottom_right"])
        options["return_lse"] = chance(0.3)
        if chance(0.25):
            options["window"] = (rng.choice([None, 0, 3, 40, 150]), rng.choice([None, 0, 5, 70]))
        if chance(0.2):
            options["scale"] = rng.choice([0.0, -0.1, 0.05])
        if chance(0.08):
            options["softcap"] = rng.choice([1.5, 30.0])
        if chance(0.08):
            options["alibi_slopes"] = normal(heads, dtype=torch.float32).abs() / 8
        if chance(0.08):
            options["sinks"] = normal(heads, dtype=torch.float32).requires_grad_(chance(0.5))

    storage = rng.choice(["plain", "plain", "bshd", "transposed", "offset", "strided"])
    if storage in ("bshd", "transposed"):
        tensors = [x.transpose(1, 2).contiguous() for x in tensors]
        if storage == "bshd":
            options["layout"] = "bshd"
        else:
            tensors = [x.transpose(1, 2) for x in tensors]
    elif storage == "offset":
        tensors = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape) for x in tensors]
    elif storage == "strided":
        tensors = [x.repeat_interleave(2, -1)[..., ::2] for x in tensors]
    return tensors, options


def serving_problem(seed, device):
    """A softmax `random_problem` with picked keys, a cache in 8 bits, or both."""
    rng = random.Random(seed)
    problems = (random_problem(rng.randrange(2**31), device) for _ in itertools.count())
    wants_seqlens = rng.random() < 0.5
    (query, *cache), options = next(
        p for p in problems if "linear" not in p[1] and ("seqlens" in p[1]) == wants_seqlens
    )
    call = ad.explain(query, *cache, **options).call
    has_picks, is_scaled = rng.choice([(True, False), (True, True), (False, True)])

    def top_k():
        block = rng.choice([1, 1, 3, 16, 64])
        rows = (rng.choice([1, call.batch, call.batch]), rng.choice([1, call.kv_heads]), call.q_len)
        end = math.ceil((call.max_k or call.kv_len) / block) + 2
        picks = torch.randint(-2, end, (*rows, rng.choice([1, 4, 33 // block + 2])))
        picks = picks.masked_fill(torch.rand(*rows, 1) < 0.1, -1)
        return ad.TopK(picks.to(device, rng.choice([torch.int32, torch.int64])), block)

    def scaled(x):
        shape = rng.choice(
            [None, (), (call.kv_heads,), (call.sequences or call.batch, call.kv_heads)]
        )
        scale = 0.3 if shape is None else (torch.rand(shape) + 0.25).to(device)
        return ad.Scaled(x.to(rng.choice([torch.float8_e4m3fn, torch.float8_e5m2])), scale)

    if has_picks:
        options["attn_mask"] += tuple(top_k() for _ in range(rng.choice([1] * 7 + [2])))
    for place in rng.choice([(0, 1)] * 4 + [(0,), (1,)]) if is_scaled else ():
        cache[place] = scaled(cache[place])
    return (query, *cache), options
