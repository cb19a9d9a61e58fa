"""Seeded random functions, and calls that have them."""

import functools
import itertools
import math
import random

import torch

import attn_dispatch as ad
from tests.problems import qkv, random_problem, serving_problem

REACH = 1024  # past any index of a random problem


def random_mask_mod(rng, device):
    document = torch.randint(0, 60, (REACH,)).eq(0).cumsum(0).to(device)
    widths = torch.randint(0, 90, (8, 8), dtype=torch.int32).to(device)
    blocks = (torch.rand(64, 64) < 0.5).to(device)
    narrow = torch.randint(-128, 128, (REACH,), dtype=torch.int8).to(device)
    n, x = rng.choice([3, 16, 50, 128]), rng.uniform(0.2, 2)
    terms = [
        lambda b, h, p, j: p - j,
        lambda b, h, p, j: abs(j - p) - n,
        lambda b, h, p, j: p * x - j,
        lambda b, h, p, j: (p - j) % n - 1,
        lambda b, h, p, j: (j - p) // n,
        lambda b, h, p, j: p // n - j // n,
        lambda b, h, p, j: document[p] - document[j],
        lambda b, h, p, j: widths[b, h] + p - j,
        lambda b, h, p, j: narrow[p] + narrow[j],  # overflows
        lambda b, h, p, j: (p - n) * (n - j),
        lambda b, h, p, j: (p - j) / (j - n),  # NaN and infinite in places
        lambda b, h, p, j: torch.where(j < n, 0, (p - j).clamp(-n, n)),
        lambda b, h, p, j: -((p - j).square() * x).long() + n,
        lambda b, h, p, j: blocks[p // 16, j // 16].int(),
        lambda b, h, p, j: (p ^ j) - n,
        lambda b, h, p, j: j - n,
        lambda b, h, p, j: p - n - b,
    ]

    def drawn(depth):
        if depth and rng.random() < 0.7:
            first, second = drawn(depth - 1), drawn(depth - 1)
            join = rng.choice([torch.logical_and, torch.bitwise_or, lambda a, b: ~a ^ b])
            return lambda *at: join(first(*at), second(*at))
        term = rng.choice(terms)
        compare = rng.choice([torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne])
        return lambda *at: compare(term(*at), 0)

    return drawn(2)


def random_score_mod(rng, device, dtype):
    """A partial, so that the oracle finds the tensors that it captures."""
    x, n = rng.uniform(0.5, 1.5), rng.choice([2, 7, 40])
    steps = [
        lambda s, b, h, p, j, t: s * t["gain"],
        lambda s, b, h, p, j, t: s - t["slopes"][h].abs() * (p - j).abs() / 64,
        lambda s, b, h, p, j, t: s + t["table"][h, (p - j).clamp(-n, n) + n],
        lambda s, b, h, p, j, t: s + t["by_token"][p] * t["by_token"][j],
        lambda s, b, h, p, j, t: x * torch.tanh(s / x) + t["table"][b, 0],
        lambda s, b, h, p, j, t: torch.where((p + j) % n == 1, -math.inf, 0.0) + s,
        lambda s, b, h, p, j, t: torch.where(j > p, s * x, torch.sigmoid(s + t["gain"])),
    ]
    # The step that hides comes last: a later one would make NaN of its gradient, in any formula.
    chosen = sorted(rng.sample(steps, rng.choice([1, 2, 3])), key=lambda step: step is steps[5])

    def score_mod(score, b, h, p, j, **tensors):
        for step in chosen:
            score = step(score, b, h, p, j, tensors)
        return score

    shapes = {"gain": (), "slopes": (8,), "table": (8, 81), "by_token": (REACH,)}
    dtype = rng.choice([dtype, torch.promote_types(dtype, torch.float32)])
    tensors = {
        name: (torch.rand(shape) + 0.25).to(device, dtype).requires_grad_(rng.random() < 0.7)
        for name, shape in shapes.items()
    }
    return functools.partial(score_mod, **tensors)


def function_problem(seed, device):
    """A softmax `random_problem` with a `mask_mod`, a `score_mod` or both."""
    rng = random.Random(seed)
    source = serving_problem if seed % 6 == 5 else random_problem
    problems = (source(rng.randrange(2**31), device) for _ in itertools.count())
    tensors, options = next(
        p for p in problems if "linear" not in p[1] and ("seqlens" in p[1]) == bool(seed % 2)
    )
    has_mask, has_score = rng.choice([(True, False), (True, True), (False, True)])
    if has_mask:
        options["mask_mod"] = random_mask_mod(rng, device)
    if has_score:
        options["score_mod"] = random_score_mod(rng, device, tensors[0].dtype)
    return tensors, options


def strict_problem(kind):
    """Its `mask_mod` reads out of range at any query or key that does not exist."""
    tensors, options = qkv((1, 2, 129, 8)), {}
    queries = keys = [range(129)]
    if kind == "packed":  # with spare rows, and sequences that lack queries or keys
        tensors = qkv((1, 2, 150, 8), kv_len=160)
        cu_q, cu_k = torch.tensor([0, 0, 4, 133, 140]), torch.tensor([0, 9, 9, 139, 142])
        options["seqlens"] = ad.Packed(cu_q, cu_k, 150, 160)
        queries, keys = [[], [], range(129), range(7)], [[], [], range(130), range(3)]
    elif kind != "dense":
        lengths, first = torch.tensor([0, 131, 5]), 2 * (kind == "lengths")
        tensors = qkv((3, 2, 3, 8), kv_len=200)
        options = {"seqlens": ad.KVLengths(lengths, lengths.clamp_max(first))}
        if kind == "paged":
            options = {"seqlens": ad.Paged(torch.tensor([[-1], [2], [0]]), lengths)}
        options["align"] = "bottom_right"
        queries, keys = [[], range(128, 131), range(2, 5)], [[], range(first, 131), range(first, 5)]
    strays = torch.ones(2, len(keys), 256, dtype=torch.int64)
    for side, spans in zip(strays, (queries, keys), strict=True):
        for row, span in zip(side, spans, strict=True):
            row[list(span)] = 0
    only = torch.ones(1, dtype=torch.bool)

    def function(b, h, p, j):
        return only[strays[0, b, p] + strays[1, b, j]] & (j <= p)

    return tensors, options | {"mask_mod": function}


def window_of(width):
    return lambda b, h, p, j: (j <= p) & (p - j < width)
