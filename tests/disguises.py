"""What the sweep adds to a random problem: more options, other values, and odd places in memory."""

import math
import random

import torch

import attn_dispatch as ad
from tests.problems import random_problem


def harder_problem(seed, device):
    """A random problem with more options at once, values off centre, and NaN in spare rows."""
    tensors, options = random_problem(seed, device)
    rng = random.Random(f"harder {seed}")
    if options.pop("layout", None):
        tensors = [x.transpose(1, 2) for x in tensors]
    query, key, value = (x.clone() for x in tensors)
    if "linear" not in options:
        if rng.random() < 0.3:
            options["window"] = (rng.choice([1, 9, 63, 64, 130]), rng.choice([0, 0, 17]))
        if rng.random() < 0.15:
            slopes, sinks = torch.rand(2, query.shape[1]).to(device)
            extras = {"softcap": 5.0, "alibi_slopes": slopes / 8, "sinks": sinks.clone()}
            options |= dict(rng.sample(list(extras.items()), 2))
    # Float32's tolerance is promised for unit normals alone. `disguised` varies its sizes.
    if query.dtype.itemsize == 2:
        value += rng.choice([0, 0, 1])
        query *= rng.choice([1, 1, 3])
    seqlens = options.get("seqlens")
    if getattr(seqlens, "cu_q", None) is not None:
        query[:, :, seqlens.cu_q[-1] :] = math.nan
    if isinstance(seqlens, ad.Packed):
        key[:, :, seqlens.cu_k[-1] :] = value[:, :, seqlens.cu_k[-1] :] = math.nan
    return (query, key, value), options


def disguised(backend):
    """`attention()` on that backend, which gets the same problem in another form.

    Powers of two change the sizes that a kernel sees, and no digit of the result.
    """

    def attend(query, key, value, attn_mask=(), **options):
        rng = random.Random(f"disguise {torch.initial_seed()}")
        sizes = (1, 1, 1)
        if "linear" not in options:
            big = 4 if query.dtype == torch.float16 else 256  # gradients shrink by its square
            sizes = rng.choice([sizes, (big, big, 1), (1 / big, big, big), (big, 1, 1 / big)])
            options["scale"] = options.get("scale", query.shape[3] ** -0.5) / sizes[0] / sizes[1]
        tensors = [among_nan(x * n, rng) for x, n in zip((query, key, value), sizes, strict=True)]
        masks = attn_mask if isinstance(attn_mask, tuple) else (attn_mask,)
        masks = tuple(among_nan(x, rng) if torch.is_tensor(x) else x for x in masks)
        leave_nan_in_freed_memory(query.device)
        result = ad.attention(*tensors, masks, **options, backend=backend)
        output, *rest = result if isinstance(result, tuple) else (result,)
        if output.requires_grad:
            output.register_hook(lambda grad: among_nan(grad, rng))
        return (output / sizes[2], *rest) if rest else output / sizes[2]

    return attend


def among_nan(x, rng):
    """A differentiable copy of a 4-D tensor, as a view with NaN (or True) on every side."""
    order = rng.choice([(0, 1, 2, 3)] * 3 + [(0, 2, 1, 3)] * 2 + [(2, 0, 1, 3), (0, 1, 3, 2)])
    is_aligned = rng.random() < 0.7
    strides, size = [0] * 4, 1 if is_aligned else rng.choice([1, 1, 2])
    for dim in reversed(order):
        strides[dim] = size
        size *= x.shape[dim] + rng.choice([0, 1, 3])
        size += -size % 8 * is_aligned
    margin = 64 if is_aligned else rng.choice([1, 64])
    filler = math.nan if x.is_floating_point() else True
    return x.new_full((size + 2 * margin,), filler).as_strided(x.shape, strides, margin).copy_(x)


def leave_nan_in_freed_memory(device):
    """CUDA's allocator hands these blocks to the next `torch.empty`."""
    if device.type == "cuda":
        sizes = [2**10, 2**14, 2**18] * 8 + [2**23]
        blocks = [torch.full((size,), math.nan, device=device) for size in sizes]
        blocks.clear()
