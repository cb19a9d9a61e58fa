"""Calls for the tiled Triton kernels, and a way to run them on any device."""

import contextlib
import functools
import math
import os
from dataclasses import dataclass, field, replace
from unittest import mock

import torch

from attn_dispatch.backends.triton_fused import TritonFused
from attn_dispatch.backends.triton_sparse import TritonSparse
from attn_dispatch.contract.machine import imagined
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.seqlens import KVLengths, Packed
from tests import oracle
from tests.backends.undispatched import attention_by

attention = attention_by(TritonFused, for_layouts=TritonSparse)


@contextlib.contextmanager
def tiles_of(sm, interpreted=False):
    """Choose tiles as that card would."""
    from attn_dispatch.backends._tiled.host import tiles
    from attn_dispatch.backends._tiled.search import plan as searched
    from attn_dispatch.backends.triton_fused import plan as fused
    from attn_dispatch.backends.triton_sparse import plan as sparse

    def portable(*arguments, choose=tiles.choose):
        """The interpreter runs no Gluon, and its products of bfloat16 planes are wrong."""
        chosen = choose(*arguments)
        return tiles.Tiles(*(x._replace(hopper=False, planes=False) for x in chosen))

    with contextlib.ExitStack() as stack:
        for plans in (fused.plan_for, searched.plan_for):
            plans.cache_clear()
            stack.callback(plans.cache_clear)
        for module in (fused, sparse, searched):
            stack.enter_context(mock.patch.object(module, "machine_of", lambda _: imagined(sm)))
        if interpreted:
            stack.enter_context(mock.patch.object(tiles, "choose", portable))
        yield


@dataclass(frozen=True)
class Case:
    """A seeded call. In the shape of a mask, a bias or a layout, "b1qk" broadcasts the heads."""

    shape: tuple  # batch, heads, kv heads, queries, keys, head dim
    dtype: torch.dtype = torch.float16
    value_dim: int | None = None
    options: dict = field(default_factory=dict)
    mask: str | None = None
    bias: str | None = None
    bias_dtype: torch.dtype | None = None
    bias_grad: bool = False
    block: int | None = None
    layout: str = "1h"
    density: float = 0.4
    skewed: bool = False  # the first row and column of blocks are full
    alibi: bool = False
    sinks: bool = False
    cuts: tuple | None = None  # of the queries and of the keys
    lengths: tuple | None = None
    starts: tuple | None = None
    sm: int | None = None  # whose tiles to use; by default the GPU's own, or Hopper's on a CPU

    def build(self, device):
        """Query, key and value, and the options."""
        batch, heads, kv_heads, q_len, kv_len, dim = self.shape
        generator = torch.Generator().manual_seed(0)
        normal = functools.partial(_normal, generator, device, self.dtype)
        qkv = [
            normal(batch, heads, q_len, dim),
            normal(batch, kv_heads, kv_len, dim),
            normal(batch, kv_heads, kv_len, self.value_dim or dim),
        ]
        options = {"attn_mask": self._masks(generator, device), **self.options}
        if self.alibi:
            options["alibi_slopes"] = normal(batch, heads).float().abs() / 16
        if self.sinks:
            options["sinks"] = normal(heads).requires_grad_()
        indices = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        if self.cuts:
            options["seqlens"] = Packed(*map(indices, self.cuts), q_len, kv_len)
            self._spoil(qkv, [(self.cuts[1][0], self.cuts[1][-1])])
        if self.lengths:
            starts = self.starts and indices(self.starts)
            options["seqlens"] = KVLengths(indices(self.lengths), starts)
            self._spoil(qkv, zip(self.starts or [0] * batch, self.lengths, strict=True))
        if options.get("layout") == "bshd":
            qkv = [x.transpose(1, 2).contiguous() for x in qkv]
        return qkv, options

    def _spoil(self, qkv, spans):
        """Keys that do not exist hold NaN."""
        for member, (start, end) in enumerate(spans):
            for tensor in qkv[1:]:
                tensor[member, :, :start] = tensor[member, :, end:] = math.nan

    def _sizes(self, letters):
        batch, heads, _, q_len, kv_len, _ = self.shape
        return [{"b": batch, "h": heads, "q": q_len, "k": kv_len, "1": 1}[x] for x in letters]

    def _masks(self, generator, device):
        masks = []
        if self.block:
            blocks = [math.ceil(length / self.block) for length in self._sizes("qk")]
            layout = torch.rand(*self._sizes(self.layout), *blocks, generator=generator)
            layout = layout < self.density
            layout[..., 0, 0] = True
            if self.skewed:
                layout[..., 0, :] = layout[..., 0] = True
            if blocks[0] > 2:
                layout[..., 1, :] = False
            masks.append(BlockSparse(layout, self.block))
        if self.mask:
            masks.append(_patchy(generator, self._sizes(self.mask)).to(device))
        if self.bias:
            sizes = self._sizes(self.bias)
            bias = _normal(generator, "cpu", self.bias_dtype or self.dtype, *sizes)
            bias = bias.where(_patchy(generator, sizes), -math.inf).to(device)
            masks.append(bias.requires_grad_(self.bias_grad))
        return tuple(masks)


def _normal(generator, device, dtype, *shape):
    return torch.randn(shape, generator=generator).to(device, dtype)


def _patchy(generator, shape):
    """A bool mask with hidden, open and mixed squares of 128, and a row with no key."""
    rows, columns = (torch.arange(size) // 128 for size in shape[2:])
    shift = torch.randint(3, (*shape[:2], 1, 1), generator=generator)
    shift[0, 0] = 1
    share = (shift + rows[:, None] + columns) % 3 / 2
    mask = torch.rand(shape, generator=generator) < share
    if shape[2] > 5:
        mask[:, :, 5] = False
    return mask


def on_device(case, device):
    if device == "cpu":
        return tiles_of(case.sm or 90, interpreted=os.environ.get("TRITON_INTERPRET") == "1")
    return tiles_of(case.sm) if case.sm else contextlib.nullcontext()


def check(case, device="cpu"):
    """Compare the output, the LSE and every gradient with the formula."""
    qkv, options = case.build(device)
    with on_device(case, device):
        oracle.assert_matches(attention, *qkv, **options)


def train_once(case, device="cpu"):
    """A forward and a backward pass. Returns the output and the three gradients."""
    qkv, options = case.build(device)
    with on_device(case, device):
        out = attention(*(x.requires_grad_() for x in qkv), **options)
        out = out[0] if isinstance(out, tuple) else out
        return out, *torch.autograd.grad(out, qkv, torch.ones_like(out))


def check_dropout(case, share, device="cpu"):
    """Read the dropout mask through one-hot values, then hold both passes to that mask."""
    (query, key, value), options = case.build(device)
    kv_len, dim = value.shape[2:]

    def dropped(*qkv, dropout_p=share):
        torch.manual_seed(3)
        return attention(*qkv, dropout_p=dropout_p, **options)

    def weights_of(function):
        one_hot = torch.eye(math.ceil(kv_len / dim) * dim, device=device)[:kv_len].to(value.dtype)
        parts = [function(query, key, part.expand_as(value)) for part in one_hot.split(dim, 1)]
        return torch.cat(parts, 3)[..., :kv_len]

    def with_that_mask(q, k, v):
        one_hot = torch.eye(kv_len, device=device, dtype=v.dtype).expand(*v.shape[:3], -1)
        weights = oracle.formula(q, k, one_hot, **options) * kept / (1 - share)
        return weights @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)

    with on_device(case, device):
        kept = weights_of(dropped) != 0  # with no gradient asked for
        seen = weights_of(functools.partial(oracle.formula, **options)) != 0
        spread = math.sqrt(share * (1 - share) / seen.sum())
        assert abs(1 - kept.sum() / seen.sum() - share) < 4 * spread
        assert not torch.equal(kept[0, 0] & seen[0, 1], kept[0, 1] & seen[0, 0])
        got, exact, plain = (
            oracle._evaluate(function, (query, key, value), {}, convert, True)
            for function, convert in (
                (dropped, torch.clone),
                (with_that_mask, torch.Tensor.double),
                (with_that_mask, torch.clone),
            )
        )
    for what in exact:
        oracle.assert_close(got[what], exact[what], plain[what], case.dtype, what)


CAUSAL = {"is_causal": True}
LSE = {"return_lse": True}
FROM_THE_END = {"align": "bottom_right"}

FUSED = {
    "causal": Case((1, 2, 1, 150, 150, 64), options=CAUSAL | LSE),
    "window": Case((1, 2, 2, 200, 330, 128), options={"window": (70, 9)} | FROM_THE_END),
    "more queries than keys": Case(
        (2, 1, 1, 90, 37, 40), torch.float32, 24, CAUSAL | FROM_THE_END | LSE, sinks=True
    ),
    "soft cap and ALiBi": Case(
        (2, 2, 1, 70, 100, 32), torch.float32, options={"softcap": 1.5}, alibi=True
    ),
    "soft cap": Case((1, 2, 2, 130, 130, 128), options={"softcap": 30.0, "layout": "bshd"}),
    "key padding": Case((2, 2, 2, 70, 400, 64), mask="b11k", options=LSE),
    "dense mask": Case((2, 2, 1, 260, 390, 64), mask="b1qk", options=CAUSAL),
    "short with a bias": Case((3, 2, 2, 49, 49, 32), bias="1hqk", bias_grad=True),
    "mask and bias": Case(
        (1, 2, 1, 140, 272, 16), mask="1hqk", bias="bhqk", bias_grad=True, options=LSE, sm=86
    ),
    "bias of keys": Case(
        (2, 2, 2, 40, 300, 7), bias="b11k", bias_dtype=torch.float32, bias_grad=True, mask="11q1"
    ),
    "float64 bias of queries": Case(
        (2, 2, 1, 70, 130, 32), bias="b1q1", bias_dtype=torch.float64, bias_grad=True
    ),
    "packed": Case(
        (1, 2, 1, 300, 280, 64),
        options=CAUSAL | FROM_THE_END | LSE,
        cuts=((0, 140, 140, 141, 280), (0, 150, 170, 170, 260)),
    ),
    "packed with masks": Case(
        (1, 1, 1, 150, 150, 32),
        options={"window": (40, 40)},
        cuts=((3, 77, 150), (5, 70, 150)),
        mask="11qk",
        bias="1hqk",
        bias_grad=True,
        alibi=True,
    ),
    "cache": Case(
        (3, 2, 1, 20, 200, 64),
        options=CAUSAL | FROM_THE_END,
        lengths=(200, 0, 131),
        starts=(70, 0, 0),
        sinks=True,
    ),
    "masked cache": Case((2, 2, 1, 70, 200, 64), lengths=(200, 131), starts=(70, 0), mask="b11k"),
    "wide heads": Case((1, 1, 1, 70, 40, 320), value_dim=512, options=LSE),
    "no tensor cores": Case((1, 1, 1, 40, 50, 192), value_dim=128, mask="11qk", sm=75),
}

# Hopper's backward kernels for wide heads, which the interpreter cannot run.
WIDE = {
    "256": Case((2, 4, 2, 700, 650, 256), options=CAUSAL | LSE, sinks=True),
    "192 and 128": Case(
        (1, 2, 2, 300, 400, 192), value_dim=128, mask="11qk", options={"softcap": 9.0}
    ),
    "64 and 160": replace(FUSED["packed"], value_dim=160),
    "136, with lengths": replace(FUSED["cache"], shape=(3, 2, 1, 140, 200, 136)),
    "200, block-sparse": Case((1, 2, 1, 1100, 1100, 200), block=128, skewed=True, density=0.1),
}
# On an H100, these have the rows to fill tiles of so many warp groups. Too large to interpret.
TALL = {
    3: Case((33, 4, 2, 190, 1100, 64), options=LSE),
    4: Case((33, 4, 2, 250, 77, 40), options=LSE),
    "3, causal": Case((2, 8, 2, 1800, 1800, 64), options=CAUSAL | LSE, sinks=True),
    "3, wide": Case((3, 8, 4, 1100, 1030, 72), options=LSE),
    "3, wide and causal": Case((2, 8, 2, 1800, 1800, 80), options=CAUSAL),
    "3, packed": Case((1, 8, 2, 3400, 3400, 64), options=CAUSAL, cuts=((2, 2001, 3390),) * 2),
    "3, with rows before the keys": Case((2, 8, 1, 2000, 1601, 48), options=CAUSAL | FROM_THE_END),
}
# On Hopper, their queries see enough keys for one kernel to add up all three gradients.
LONG = {
    "128": Case((2, 4, 2, 3700, 3700, 128), torch.bfloat16, options=CAUSAL | LSE, sinks=True),
    "a window": Case((1, 2, 1, 700, 2501, 120), options={"window": (1900, 33)} | FROM_THE_END),
    "40, in rows": Case((9, 2, 2, 333, 1990, 40), options={"layout": "bshd"}),
    "64": Case((1, 2, 2, 200, 4100, 64), options=LSE),
    "72": Case((1, 2, 2, 200, 3100, 72)),
    "96 and 64": Case((1, 2, 2, 130, 3100, 96), value_dim=64),
    "48 and 128": Case((1, 2, 2, 130, 1900, 48), value_dim=128),
    "128 and 256": Case((1, 2, 2, 130, 1900, 128), value_dim=256),
    "block-sparse": Case((1, 2, 1, 1100, 9000, 128), block=128, skewed=True, density=0.25),
}
# So few tiles of keys that several programs share each.
FEW_KEYS = {
    "cross-attention": Case((2, 2, 1, 1500, 40, 16), options=LSE),
    "masked": Case((1, 4, 1, 700, 130, 16), mask="b1qk", bias="b11k", bias_grad=True),
    "packed": Case((1, 16, 1, 300, 300, 24), options=CAUSAL, cuts=((3, 270, 290),) * 2),
    "a cache": Case((2, 8, 1, 400, 70, 32), lengths=(70, 31), starts=(9, 0)),
}

SPARSE = {
    "block 32 at head dim 80": Case((1, 2, 1, 100, 150, 80), block=32, mask="b11k"),
    "block 1": Case((1, 2, 2, 70, 90, 32), block=1),
    "block 12": Case((2, 2, 1, 100, 130, 64), block=12, layout="b1", options=LSE),
    "block 16": Case((1, 2, 1, 100, 100, 64), block=16, density=0.1, options=CAUSAL),
    "block 48": Case((1, 1, 1, 150, 200, 40), torch.float32, block=48, layout=""),
    "block 64 with masks": Case(
        (2, 2, 2, 200, 200, 64), block=64, layout="bh", mask="b11k", bias="1hqk", bias_grad=True
    ),
    "block 128": Case((1, 2, 1, 300, 400, 128), block=128, options=CAUSAL | FROM_THE_END),
    "block 512": Case((1, 1, 1, 600, 530, 16), block=512, options={"window": (100, 50)}),
    "skewed": Case(
        (1, 2, 1, 400, 390, 16), block=16, density=0.02, skewed=True, sinks=True, options=LSE
    ),
}
