"""Calls on a whole sequence, and `parallel.attention` dressed as a function of one."""

import dataclasses

import torch
import torch.distributed as dist

import attn_dispatch as ad
from attn_dispatch import parallel
from tests.problems import qkv


def case(
    shape=(2, 4, 37, 8), dtype=torch.float64, kv_len=None, kv_heads=None, value_dim=None, **options
):
    """Options that hold tensors are given as functions, so that every rank can draw its own."""

    def build(device="cpu"):
        tensors = qkv(shape, kv_len, kv_heads, value_dim, dtype=dtype, device=device)
        if options.get("layout") == "bshd":
            tensors = [x.transpose(1, 2).contiguous() for x in tensors]
        with torch.device(device):
            drawn = {name: x() if callable(x) else x for name, x in options.items()}
        return tensors, {"enable_gqa": True, **drawn}

    return build


def trained(*shape):
    return lambda: torch.randn(shape, dtype=torch.float64, requires_grad=True)


def with_an_empty_row():
    mask = torch.rand(2, 4, 37, 37) < 0.3
    mask[:, :, 5] = False
    return mask


def padding():
    return (torch.arange(37) < torch.tensor([[37], [11]]))[:, None, None]


def lowest_padding():
    return torch.zeros(2, 1, 1, 37).masked_fill(~padding(), torch.finfo(torch.float32).min)


def packed():
    offsets = torch.tensor([0, 3, 3, 25, 37])
    return ad.Packed(offsets, offsets, 22, 22)


def state(kv_heads=2):
    sums = torch.rand(2, kv_heads, 8, dtype=torch.float64)
    return ad.LinearState(torch.randn(2, kv_heads, 8, 8, dtype=torch.float64), sums)


# No number of ranks divides 37.
FOR_BOTH = {
    "full": case(),
    "causal": case(is_causal=True),
    "even": case((1, 12, 48, 8), is_causal=True),
    "float32": case(dtype=torch.float32, is_causal=True),
    "bfloat16": case(dtype=torch.bfloat16, is_causal=True, kv_heads=2),
    "one kv head": case(kv_heads=1, is_causal=True),
    "two kv heads": case((2, 8, 37, 8), kv_heads=2),
    "window": case(window=(5, 0), kv_heads=2),
    "two-sided window": case(window=(13, 3)),
    "fewer rows than chunks": case((1, 4, 3, 8), is_causal=True),
    "one row": case((1, 4, 1, 8), is_causal=True),
    "cross": case(kv_len=22, value_dim=12, scale=-0.2),
    "bottom right": case(kv_len=22, is_causal=True, align="bottom_right", return_lse=True),
    "bshd": case(layout="bshd", is_causal=True, kv_heads=2, return_lse=True),
    "softcap and sinks": case(is_causal=True, softcap=2.0, sinks=trained(4), return_lse=True),
    "mask": case(attn_mask=with_an_empty_row, return_lse=True),
    "padding": case(attn_mask=padding, is_causal=True),
    "additive padding": case(dtype=torch.float32, attn_mask=lowest_padding),
    "bias": case(attn_mask=trained(4, 37, 37), is_causal=True),
    "key bias": case(attn_mask=trained(2, 1, 1, 37), window=(9, 9)),
}
FOR_ALL_TO_ALL = {
    "block-sparse": case(attn_mask=lambda: ad.BlockSparse.local(37, 4), is_causal=True),
    "block-sparse by head": case(
        attn_mask=lambda: ad.BlockSparse(torch.rand(2, 4, 5, 5) < 0.5, 8), kv_heads=2
    ),
    "alibi": case(alibi_slopes=lambda: torch.rand(2, 4, requires_grad=True), is_causal=True),
    "packed": case((1, 4, 37, 8), seqlens=packed, is_causal=True),
    "kv lengths": case(seqlens=lambda: ad.KVLengths(torch.tensor([30, 9]), torch.tensor([2, 0]))),
}
LINEAR = {
    "causal": case(is_causal=True, linear=ad.Linear()),
    "full": case(kv_len=22, linear=ad.Linear("relu", normalize=False)),
    "float32": case(dtype=torch.float32, is_causal=True, kv_heads=1, linear=ad.Linear()),
    "padding": case(is_causal=True, attn_mask=padding, layout="bshd", linear=ad.Linear()),
    "callable": case(is_causal=True, linear=ad.Linear(torch.sigmoid)),
    "fewer rows than chunks": case((1, 4, 3, 8), is_causal=True, linear=ad.Linear()),
    "state": case(
        is_causal=True, kv_heads=2, linear=lambda: ad.Linear(state=state(), return_state=True)
    ),
    "full state": case(kv_heads=2, linear=lambda: ad.Linear(state=state(), return_state=True)),
}


def gated(length=37, decay="head", beta=True, layout="bhsd", dtype=torch.float64, **keys):
    """Two key heads and four value heads, of which one is wiped now and then."""
    of_gated = {name: keys.pop(name) for name in ("state", "return_state") if name in keys}

    def build(device="cpu"):
        wide = {"dtype": torch.promote_types(dtype, torch.float32), "device": device}
        query, key, _ = qkv((2, 2, length, 8), dtype=dtype, device=device)
        value = torch.randn(2, 4, length, 6, **wide).to(dtype)
        logs = -torch.rand(2, 4, length, *[8] * (decay == "feature"), **wide) / 8
        logs[:, 0, 2::11] = -torch.inf
        tokens = [query, key, value, logs, 2 * torch.rand(2, 4, length, **wide)]
        *tensors, logs, rates = (x.transpose(1, 2) if layout == "bshd" else x for x in tokens)
        state = torch.randn(2, 4, 8, 6, **wide) if of_gated.get("state") else None
        gates = (x.requires_grad_() if used else None for x, used in [(logs, decay), (rates, beta)])
        linear = ad.Gated(*gates, l2norm=beta, **of_gated | {"state": state})
        options = {name: x() if callable(x) else x for name, x in keys.items()}
        return tensors, {
            "is_causal": True,
            "enable_gqa": True,
            "layout": layout,
            "linear": linear,
            **options,
        }

    return build


STATES = {"state": True, "return_state": True}
GATED = {
    "gdn": gated(**STATES),
    "kda": gated(decay="feature", layout="bshd", attn_mask=padding, **STATES),
    "mamba2": gated(beta=False, layout="bshd", scale=1.0, attn_mask=padding, **STATES),
    "gla": gated(decay="feature", beta=False, return_state=True),
    "no decay": gated(decay=None, dtype=torch.float32),
    "no gates": gated(decay=None, beta=False, state=True),
    "bfloat16": gated(dtype=torch.bfloat16),
    "fewer rows than chunks": gated(3, **STATES),
}


class _Replicated(torch.autograd.Function):
    """A tensor that every rank holds: its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None


def on_shards(query, key, value, *, group=None, **options):
    """Takes and returns whole tensors, so that it can be held against the formula."""
    processes = group.get_group() if isinstance(group, dist.DeviceMesh) else group

    def replicated(x):
        return _Replicated.apply(x, processes) if getattr(x, "requires_grad", False) else x

    dim = -3 if options.get("layout") == "bshd" else -2
    shards = [parallel.shard(replicated(x), group=group, dim=dim) for x in (query, key, value)]
    options = {name: replicated(x) for name, x in options.items()}
    linear = options.get("linear")
    if isinstance(linear, ad.Gated):
        gates = {name: getattr(linear, name) for name in ("decay", "beta")}
        gates = {
            name: parallel.shard(replicated(x), group=group, dim=value.ndim + dim)
            for name, x in gates.items()
            if x is not None
        }
        options["linear"] = dataclasses.replace(linear, state=replicated(linear.state), **gates)
    elif linear and linear.state:
        options["linear"] = dataclasses.replace(linear, state=tuple(map(replicated, linear.state)))
    result = parallel.attention(*shards, group=group, **options)
    if not isinstance(result, tuple):
        return parallel.unshard(result, group=group, dim=dim)
    output, extra = parallel.unshard(result[0], group=group, dim=dim), result[1]
    if not linear:
        return output, parallel.unshard(extra, group=group, dim=-1)
    # Every rank puts the same loss on the state, so each bears a share of its gradient.
    share = 1 / dist.get_world_size(processes)

    def shared(x):
        return share * x + (1 - share) * x.detach()

    return output, shared(extra) if torch.is_tensor(extra) else ad.LinearState(*map(shared, extra))
