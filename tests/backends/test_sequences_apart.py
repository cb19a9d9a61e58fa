"""Sequences are strangers: nothing outside a sequence reaches its results, NaN included."""

import math
from typing import NamedTuple

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.backends._shared import pieces
from tests.oracle import assert_matches
from tests.problems import on, targets
from tests.refusals import has_gradients

HEADS, KV_HEADS, DIM, PAGE = 4, 2, 64, 16
KINDS = ["packed", "packed unevenly", "lengths", "starts", "paged", "paged, queries packed"]
FORMS = ["plain", "causal, with an LSE", "window", "bias", "mask", "soft cap"]
# These have tests of their own.
TRITON = ("triton_decode", "triton_fused", "triton_sparse")
backends = targets("chunked_linear", "cuda_linear", "gather_sparse", *TRITON)


class Batch(NamedTuple):
    """Sequences, and what one of them owns: bool (batch or pages, rows)."""

    seqlens: object
    queries: torch.Tensor
    keys: torch.Tensor
    columns: torch.Tensor  # of a mask


def marked(shape, *place):
    marks = torch.zeros(shape, dtype=torch.bool)
    marks[place] = True
    return marks


def batch_of(kind, device):
    def indices(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    if kind == "packed":
        offsets, own = indices(0, 21, 58, 90), marked((1, 90), 0, slice(21, 58))
        return Batch(ad.Packed(offsets, offsets, 37, 37), own, own, own[0])
    if kind == "packed unevenly":  # spare rows at both ends, and sequences that face nothing
        packed = ad.Packed(indices(2, 5, 5, 75, 79, 82), indices(3, 9, 20, 101, 101, 110), 70, 81)
        keys = marked((1, 115), 0, slice(20, 101))
        return Batch(packed, marked((1, 85), 0, slice(5, 75)), keys, keys[0])
    if kind in ("lengths", "starts"):
        start = 7 * (kind == "starts")
        lengths = ad.KVLengths(indices(80, 53, 0), indices(0, start, 0) if start else None)
        keys = marked((3, 80), 1, slice(start, 53))
        return Batch(lengths, marked((3, 5), 1), keys, keys[1])
    table, lengths = indices([7, 1, 3, 8], [5, 2, 6, 4], [0, 0, 0, 0]), indices(64, 53, 9)
    keys = marked((9, PAGE), [5, 2, 6]) | marked((9, PAGE), 4, slice(5))
    columns = marked(64, slice(53))
    if kind == "paged":
        return Batch(ad.Paged(table, lengths), marked((3, 5), 1), keys, columns)
    paged = ad.Paged(table, lengths, indices(1, 4, 9, 9), 5)
    return Batch(paged, marked((1, 11), 0, slice(4, 9)), keys, columns)


def tensors_of(batch, device, dtype):
    shapes = ((batch.queries, HEADS), (batch.keys, KV_HEADS), (batch.keys, KV_HEADS))
    return [torch.randn(len(x), heads, x.shape[1], DIM).to(device, dtype) for x, heads in shapes]


def options_of(form, batch, query):
    scores = (len(query), HEADS, query.shape[2], len(batch.columns))
    options = {"seqlens": batch.seqlens, "enable_gqa": True, "align": "bottom_right"}
    return options | {
        "plain": {},
        "causal, with an LSE": {"is_causal": True, "return_lse": True},
        "window": {"window": (9, 2)},
        "bias": {"attn_mask": torch.randn(scores).to(query)},
        "mask": {"attn_mask": (torch.rand(scores) < 0.8).to(query.device), "is_causal": True},
        "soft cap": {"softcap": 4.0, "sinks": torch.randn(HEADS).to(query.device)},
    }[form]  # fmt: skip


def results(backend, tensors, seed, options, backward):
    """Everything that has a row for each query, and everything that has one for each key."""
    leaves = [x.detach().requires_grad_(backward) for x in tensors]
    found = ad.attention(*leaves, **options, backend=backend)
    ends = [found[0], found[1][..., None]] if options.get("return_lse") else [found]
    if not backward:
        return ends, []
    seeds = [seed[..., : end.shape[3]].to(end.dtype) for end in ends]
    query, key, value = torch.autograd.grad(ends, leaves, seeds)
    return [*ends, query], [key, value]


def check_strangers(backend, device, kind, form):
    batch = batch_of(kind, device)
    tensors = tensors_of(batch, device, torch.float32 if device == "cpu" else torch.bfloat16)
    options, seed = options_of(form, batch, tensors[0]), torch.randn_like(tensors[0])
    backward = has_gradients(backend, *tensors, **options)
    assert_matches(on(backend), *tensors, backward=backward, **options)
    clean = results(backend, tensors, seed, options, backward)
    queries, keys = (x[:, None, :, None].to(device) for x in (batch.queries, batch.keys))
    for poison in (math.nan, math.inf):
        dirty = [tensors[0].where(queries, poison), *(x.where(keys, poison) for x in tensors[1:])]
        if form == "bias":
            own = queries & batch.columns.to(device)
            options["attn_mask"] = options["attn_mask"].where(own, poison)
        found = results(backend, dirty, seed.where(queries, poison), options, backward)
        for own, parts, wanted in zip((queries, keys), found, clean, strict=True):
            torch.testing.assert_close(
                [x.where(own, 0) for x in parts], [x.where(own, 0) for x in wanted]
            )


@backends
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_outside_a_sequence_reaches_it(backend, device, kind, form):
    check_strangers(backend, device, kind, form)


@pytest.mark.parametrize("form", FORMS[:-1])
@pytest.mark.parametrize("kind", KINDS)
def test_nor_through_the_repairs_that_a_gpu_uses(kind, form, monkeypatch):
    monkeypatch.setattr(pieces, "can_cut", lambda _: False)
    check_strangers("torch_sdpa", "cpu", kind, form)


@backends
@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("kind", ["paged", "paged, queries packed"])
def test_pages_behind_a_window_may_have_been_freed(backend, device, kind, softcap):
    batch = batch_of(kind, device)
    query, key, value = tensors = tensors_of(batch, device, torch.bfloat16)
    options = options_of("window", batch, query) | {"window": (7, 0), "softcap": softcap}
    backward, seed = has_gradients(backend, *tensors, **options), torch.randn_like(query)
    clean = results(backend, tensors, seed, options, backward)
    key[[7, 1, 3, 5, 2]] = value[[7, 1, 3, 5, 2]] = math.nan
    table = batch.seqlens.block_table
    table[0, :3], table[1, :2], table[2, 1:] = -1, 2**31 - 1, 7
    torch.testing.assert_close(results(backend, tensors, seed, options, backward), clean)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["naive", "cudnn", "torch_efficient", "torch_flash"])
@pytest.mark.parametrize("kind", ["packed unevenly", "starts", "paged, queries packed"])
def test_keeping_them_apart_costs_no_sync(backend, kind):
    batch = batch_of(kind, "cuda")
    tensors = tensors_of(batch, "cuda", torch.bfloat16)
    options, seed = options_of("window", batch, tensors[0]), torch.randn_like(tensors[0])
    backward = has_gradients(backend, *tensors, **options)
    first = results(backend, tensors, seed, options, backward)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = results(backend, tensors, seed, options, backward)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(second, first)
