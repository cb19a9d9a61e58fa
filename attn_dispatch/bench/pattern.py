"""Which keys each query of a case sees. Dense masks, FlexAttention's mask function, the
reference and the count of live work all come from this one definition."""

from collections.abc import Iterator
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.bench import functions
from attn_dispatch.bench.functions import Rule
from attn_dispatch.bench.picks import Picks
from attn_dispatch.bench.workloads import CallSpec
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.grids import SMALL_GRID, checked_shape

SLICE_ELEMENTS = 2**26
LONGFORMER_REACH = 256  # tokens to either side


class Pattern:
    """The seeded lengths, cut points and layout of a case. They are alike on every machine,
    but for picks, which are too many to draw on the host."""

    def __init__(self, spec: CallSpec, device: torch.device) -> None:
        self.spec = spec
        self.device = device

    @cached_property
    def lengths(self) -> Tensor:
        """Live keys in each batch entry of a padded or paged case."""
        return random_lengths(self.spec.shape.batch, self.spec.shape.kv_len, self.device)

    @cached_property
    def boundaries(self) -> list[int]:
        """Where each packed sequence starts, and where the last one ends."""
        length = self.spec.shape.q_len
        cuts = torch.randperm(length - 1, generator=seeded())[: (self.spec.docs or 1) - 1] + 1
        return [0, *sorted(cuts.tolist()), length]

    @cached_property
    def documents(self) -> Tensor:
        """The sequence that each token belongs to."""
        sizes = torch.tensor(self.boundaries).diff()
        return torch.repeat_interleave(sizes).to(self.device, torch.int32)

    @cached_property
    def picks(self) -> Picks:
        return Picks(self.spec, seeded(self.device), self.device)

    @cached_property
    def mask_mod(self) -> Rule | None:
        spec, length = self.spec, self.spec.shape.q_len
        match spec.mod:
            case "causal" | "forgetting":
                return functions.causal
            case "window":
                return functions.window(spec.reach or 0)
            case "prefix_lm":
                bounds = (length // 8, length // 2 + 1)
                prefix = torch.randint(*bounds, (spec.shape.batch,), generator=seeded())
                return functions.prefix_lm(prefix.to(self.device, torch.int32))
            case "documents":
                return functions.documents(self.documents)
            case "neighbourhood":
                return functions.neighbourhood(length, spec.reach or 0)
            case "block_diffusion":
                return functions.block_diffusion(length, spec.span or 1)
        return None

    @cached_property
    def sparse(self) -> BlockSparse:
        spec, block = self.spec, self.spec.block
        assert block is not None
        length, heads = spec.shape.q_len, spec.shape.heads
        blocks = -(-length // block)
        if spec.pattern == "bigbird":
            return BlockSparse.bigbird(length, block, 1, [0, blocks - 1], 3, heads=heads)
        if spec.pattern == "longformer":
            return BlockSparse.longformer(length, block, -(-LONGFORMER_REACH // block), 1)
        layout = torch.empty(checked_shape((heads, blocks, blocks)), dtype=torch.bool)
        generator = seeded()
        for rows in layout.view(-1, blocks).split(max(SMALL_GRID // blocks, 1)):
            rows.copy_(torch.rand(rows.shape, generator=generator) < (spec.density or 0))
        layout.diagonal(0, 1, 2).fill_(True)
        return BlockSparse(layout, block)

    @cached_property
    def layout(self) -> Tensor:
        """(heads or 1, query blocks, key blocks)."""
        layout = self.sparse.layout
        return layout.reshape(-1, *layout.shape[-2:]).to(self.device, torch.bool)

    @cached_property
    def token_rules(self) -> list[Rule]:
        """Every restriction but a layout or picks. None of them depends on the head."""
        spec, lengths = self.spec, self.lengths
        q_len, kv_len = spec.shape.q_len, spec.shape.kv_len
        right_aligned, paged = spec.align == "bottom_right", bool(spec.page)

        def position(b: Tensor, i: Tensor) -> Tensor:
            return i + ((lengths[b] if paged else kv_len) - q_len) if right_aligned else i

        rules = [self.mask_mod] if self.mask_mod else []
        if spec.causal or spec.linear or spec.mask == "causal_padded":
            rules.append(lambda b, h, i, j: j <= position(b, i))
        if spec.window:
            left, right = spec.window
            rules.append(lambda b, h, i, j: j >= position(b, i) - left)
            if not spec.causal:
                rules.append(lambda b, h, i, j: j <= position(b, i) + right)
        if paged or spec.mask == "key_padding":
            rules.append(lambda b, h, i, j: j < lengths[b])
        if spec.mask == "causal_padded":
            rules.append(lambda b, h, i, j: j >= kv_len - lengths[b])
        if spec.packed:
            doc = self.documents
            rules.append(lambda b, h, i, j: doc[i] == doc[j])
        return rules

    @property
    def rules(self) -> list[Rule]:
        if self.spec.topk:
            return [*self.token_rules, self.picks.rule()]
        if not (block := self.spec.block):
            return self.token_rules
        layout = self.layout
        if len(layout) == 1:
            return [*self.token_rules, lambda b, h, i, j: layout[0 * h, i // block, j // block]]
        return [*self.token_rules, lambda b, h, i, j: layout[h, i // block, j // block]]

    def indices(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def grid(self, batches: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A function's four indices, which broadcast to (batches, heads, rows, keys)."""
        heads, keys = self.indices(self.spec.shape.heads), self.indices(self.spec.shape.kv_len)
        return batches.view(-1, 1, 1, 1), heads.view(1, -1, 1, 1), rows[:, None], keys

    def visible(self, rules: list[Rule], batches: Tensor, rows: Tensor) -> Tensor:
        """(batches, heads, rows, keys), with size 1 on the axes that the rules ignore."""
        seen = torch.ones(1, 1, 1, self.spec.shape.kv_len, dtype=torch.bool, device=self.device)
        for rule in rules:
            seen = seen & rule(*self.grid(batches, rows))
        return seen

    @cached_property
    def dense(self) -> Tensor | None:
        return self.new_dense()

    def new_dense(self) -> Tensor | None:
        """Every restriction as one bool mask."""
        shape, block = self.spec.shape, self.spec.block
        seen = self.visible(self.token_rules, self.indices(shape.batch), self.indices(shape.q_len))
        if self.spec.topk:
            return seen & self.picks.dense()
        if block:
            tokens = self.layout.repeat_interleave(block, -1).repeat_interleave(block, -2)
            return seen & tokens[:, : shape.q_len, : shape.kv_len]
        return seen if self.token_rules else None

    def _row_slices(self, multiple: int) -> Iterator[Tensor]:
        """The token rules' mask, (batch or 1, 1, some rows, keys) at a time."""
        shape = self.spec.shape
        step = multiple * max(1, SLICE_ELEMENTS // (shape.batch * shape.kv_len * multiple))
        for rows in self.indices(self.spec.rows).split(step):
            seen = self.visible(self.token_rules, self.indices(shape.batch), rows)
            yield seen.expand(-1, -1, len(rows), -1)

    def tile_counts(self, rows: int, keys: int) -> Tensor:
        """How many pairs the token rules leave in each tile: (batch or 1, 1, down, across)."""
        return torch.cat([sum_tiles(seen, rows, keys) for seen in self._row_slices(rows)], dim=-2)

    def live_pairs(self) -> int:
        """Query-key pairs that count, over the whole batch and all heads."""
        shape, block = self.spec.shape, self.spec.block
        if self.spec.topk:
            return self.picks.live_pairs()
        if self.spec.mod == "window":  # it may be too long to look at every pair
            width = min((self.spec.reach or 0) + 1, shape.kv_len)
            return shape.batch * shape.heads * (shape.q_len * width - width * (width - 1) // 2)
        if block:
            counts = self.tile_counts(block, block) * self.layout
        elif self.token_rules:
            counts = self.tile_counts(1, shape.kv_len)
        else:
            counts = torch.tensor(self.spec.rows * shape.kv_len).view(1, 1, 1, 1)
        return int(counts.sum((-2, -1)).expand(shape.batch, shape.heads).sum())

    def live_keys(self) -> float:
        """Key positions that some query sees, over the whole batch."""
        shape = self.spec.shape
        if self.spec.topk:
            return self.picks.live_keys()
        if self.spec.linear or self.spec.mod or not self.token_rules:  # each sees itself
            return shape.batch * shape.kv_len
        seen = torch.stack([part.any(-2) for part in self._row_slices(1)]).any(0)
        return int(seen.expand(shape.batch, -1, -1).sum())


def sum_tiles(mask: Tensor, rows: int, keys: int) -> Tensor:
    padded = F.pad(mask, (0, -mask.shape[-1] % keys, 0, -mask.shape[-2] % rows))
    tiles = padded.reshape(*mask.shape[:-2], -1, rows, padded.shape[-1] // keys, keys)
    return tiles.sum((-3, -1), dtype=torch.int32)


def random_lengths(count: int, longest: int, device: torch.device) -> Tensor:
    lengths = torch.randint(max(1, longest // 4), longest + 1, (count,), generator=seeded())
    return lengths.to(device, torch.int32)


def seeded(device: torch.device | None = None) -> torch.Generator:
    return torch.Generator(
        "cpu" if device is None or device.type == "meta" else device
    ).manual_seed(0)
