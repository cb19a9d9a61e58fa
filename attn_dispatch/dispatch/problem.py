"""A small, seeded problem of a call's kind."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import Call, Feature, Shape, operand
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged, SeqLens


def shrunk(call: Call, lengths: bool) -> Call:
    def shorter(length: int) -> int:
        # The remainder by 128 is kept, because kernels branch on it. Their loops go round twice.
        least = max(256, 2 * (call.block or 0), 2 * min(call.pick_block, 256))
        return min(length, least + length % 128) if lengths else length

    kv_heads = min(call.kv_heads, 2)
    q_len, kv_len = shorter(call.q_len), shorter(call.kv_len)
    if call.page_size:
        kv_len = math.ceil(kv_len / call.page_size) * call.page_size
    left, right = call.window or (None, None)
    return call.resized(
        batch=min(call.batch, 2),
        heads=kv_heads * call.group,
        kv_heads=kv_heads,
        gated=call.gated and dataclasses.replace(call.gated, group=min(call.gated.group, 2)),
        q_len=q_len,
        kv_len=kv_len,
        picks=min(call.picks, max(160 // max(call.pick_block, 1), 3)),
        dropout_p=0.0,
        window=call.window and (left and min(left, 70), right and min(right, 70)),
        sequences=min(call.sequences, 3 if call.packed_queries else 2),
        max_q=min(call.max_q, q_len),
        max_k=min(call.max_k, kv_len) if call.seqlens == "packed" else call.max_k and kv_len,
        aligned=call.head_dim % 8 == 0 and call.value_dim % 8 == 0,
        strides=(),
    )


class Problem:
    """Seeded inputs for a call. Its masks leave a row with no key, where kernels often err."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self.call, self.device = call, device
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        drawn = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return drawn.to(self.device, self.call.dtype)

    def inputs(self) -> Inputs:
        call = self.call
        pool = (call.batch, call.kv_heads, call.kv_len)
        if call.page_size:
            pool = (call.sequences * call.kv_len // call.page_size, call.kv_heads, call.page_size)
        query = self.normal(call.batch, call.heads, call.q_len, call.head_dim)
        key = self.normal(*pool, call.head_dim)
        value = self.normal(pool[0], call.value_heads, pool[2], call.value_dim)
        if call.gated and not call.gated.l2norm:  # longer keys make the delta rule diverge
            key = torch.nn.functional.normalize(key, dim=-1)
        bias = sparse = None
        if call.linear is None:
            query = query * min(1.0, call.head_dim**-0.5 / call.scale)
        elif call.linear.feature_map != "elu":
            query, key = query.abs() + 0.1, key.abs()
        if call.bias_shape:
            bias = self.normal(*call.bias_shape).where(self._mask(call.bias_shape), -math.inf)
            bias = bias.to(call.bias_dtype)
        if call.block:
            blocks = (math.ceil(call.q_len / call.block), math.ceil(call.kv_len / call.block))
            layout = self._mask((1, call.heads, *blocks))
            sparse = BlockSparse(layout if call.layout_on_gpu else layout.cpu(), call.block)
        mask = self._mask(call.mask_shape) if call.mask_shape else None
        key, value = key.to(call.key_dtype or key.dtype), value.to(call.value_dtype or value.dtype)
        x = Inputs(query, key, value, mask, bias, sparse, self._seqlens())
        operands = {n: self._operand(n, shape) for n, shape in operand_shapes(call).items()}
        return x.with_optional(x.optional() | operands)

    def _operand(self, name: str, shape: Shape) -> Tensor:
        call, row = self.call, operand(name)
        if name == "picks":
            return self._picks(shape)
        x = row.sample(self.normal(*shape))
        if row.dtype == "own":
            return x.to(getattr(call.gated, f"{name}_dtype"))
        return x.to(torch.promote_types(call.dtype, torch.float32)) if row.dtype == "wide" else x

    def _picks(self, shape: Shape) -> Tensor:
        """With repeats, and padding of both kinds."""
        picks = random_picks(self.call, shape, self.generator, strays=1)
        rows = picks.view(-1, shape[3])
        rows[:, -1] = rows[:, 0]
        rows[0, 0] = 0
        if len(rows) > 1:
            rows[-1] = -1
        return picks.to(self.device)[..., None].expand(shape)

    def probes(self, shape: Shape) -> Tensor:
        """Values whose every column is 1 at a key of its own, as far as the keys reach."""
        batch, heads, length, width = shape
        keys = torch.randperm(batch * length, generator=self.generator, device="cpu")[:width]
        values = torch.zeros(heads, batch * length, width, dtype=self.call.dtype, device="cpu")
        values[:, keys, torch.arange(len(keys), device="cpu")] = 1
        values = values.view(heads, batch, length, width).transpose(0, 1).contiguous()
        return values.to(self.device, self.call.value_dtype or self.call.dtype)

    def _mask(self, shape: Shape) -> Tensor:
        mask = self.normal(*shape) > -0.5
        rows = mask.view(-1, shape[-1])
        rows[0, 0] = True
        if len(rows) > 1 and not (self.call.linear or self.call.gated):
            rows[-1] = False
        return mask

    def _seqlens(self) -> SeqLens | None:
        call, count = self.call, self.call.sequences
        if call.seqlens is None:
            return None
        lengths = -(-call.kv_len // torch.arange(1, count + 1, device=self.device))
        return seqlens_of(call, lengths, lambda pages: torch.arange(pages, device="cpu").flip(0))


def operand_shapes(call: Call) -> dict[str, Shape]:
    """`call.operands`, with a number for each size that is given by its name."""
    sizes = vars(call) | {"sequences": call.sequences or call.batch}
    decay_dim = call.head_dim if Feature.FEATURE_DECAY in call.features else 1
    sizes |= {"value_heads": call.value_heads, "decay_dim": decay_dim, "beta_dim": 1}
    return {
        name: tuple(n if isinstance(n, int) else sizes[n] for n in dims)
        for name, dims in call.operands
    }


def random_picks(call: Call, shape: Shape, generator: torch.Generator, strays: int = 0) -> Tensor:
    """Indices for the operand of this shape, on the CPU. They reach `strays` past either end."""
    end = math.ceil((call.max_k or call.kv_len) / call.pick_block) + strays
    return torch.randint(-strays, end, shape[:4], generator=generator, device="cpu").int()


def seqlens_of(call: Call, lengths: Tensor, shuffle: Callable[[int], Tensor]) -> SeqLens:
    """Packed sequences are of like length, and cached ones of `lengths`. `shuffle` orders pages."""
    count, lengths = call.sequences, lengths.int()

    def offsets(total: int, longest: int) -> Tensor:
        step = min(longest, math.ceil(total / max(count, 1)))
        return (step * torch.arange(count + 1, device=lengths.device)).clamp_max(total).int()

    cu_q = offsets(call.q_len, call.max_q)
    if call.seqlens == "packed":
        longest = call.max_q if call.gated else call.max_k
        cu_k = cu_q if call.square else offsets(call.kv_len, longest)
        return Packed(cu_q, cu_k, call.max_q, call.max_k)
    if call.seqlens == "kv_lengths":
        return KVLengths(lengths, lengths // 3 if call.has_starts else None)
    table = shuffle(count * call.kv_len // call.page_size).view(count, -1).to(lengths)
    return Paged(table, lengths, cu_q, call.max_q) if call.packed_queries else Paged(table, lengths)
