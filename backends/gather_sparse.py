"""Block-sparse attention in plain PyTorch: gather the live blocks of a few rows at a time."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch.contract import geometry, roofline
from attn_dispatch.contract.backend import Gradients, Inputs, Outputs
from attn_dispatch.contract.call import SOFTMAX_FEATURES, Call, Feature
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import Needs
from attn_dispatch.options.grids import Grid, is_readable

from ._shared.repairs import without_garbage
from ._shared.torch_kernel import BUILT_MASK_LIMIT, mask_elements

# Elements of scores, keys and values in one piece: a CPU wants them in its cache, and an
# accelerator wants few launches.
PIECE_ELEMENTS_CPU = 2**20
PIECE_ELEMENTS = 2**26
CPU_SLOWDOWN = 3  # measured: its small products and copies beside the fused kernel's roofline


@register
class GatherSparse(KernelBackend):
    """Plain PyTorch that gathers only the live blocks, for any device."""

    name = "gather_sparse"
    requires = (Needs(Feature.BLOCK_SPARSE),)
    features = SOFTMAX_FEATURES - {Feature.PAGED}

    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        blocks = _Blocks(call, inputs)
        output = blocks.query.new_zeros(*blocks.query.shape[:2], call.value_dim, dtype=call.dtype)
        lse = torch.full_like(blocks.query[..., :1], -math.inf, dtype=blocks.wide)
        if inputs.sinks is not None:
            lse.view(call.batch, call.heads, -1).copy_(inputs.sinks[:, None])
        kept = []
        for rows in blocks.pieces():
            piece = _Piece(blocks, rows)
            weights, total, lse[rows.queries] = piece.softmax(piece.scores()[0])
            if call.dropout_p:
                keep = torch.empty_like(weights, dtype=torch.bool).bernoulli_(1 - call.dropout_p)
                weights *= keep
                kept.append(keep.flatten())
            sums = piece.mix(weights, piece.value)
            output[rows.queries] = sums.mul_(_boost(call) / total).to(call.dtype)
        saved = (torch.cat(kept),) if kept and call.training else ()
        lse = blocks.joined(lse, inputs.query)[..., 0]
        return Outputs(blocks.joined(output, inputs.query), lse, saved=saved)

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        sums = _GradientSums(_Blocks(call, inputs), grads)
        used = 0
        for rows in sums.blocks.pieces():
            piece, keep = _Piece(sums.blocks, rows), None
            if outputs.saved and (kept := outputs.saved[0]) is not None:
                count = piece.query.shape[:2].numel() * piece.key.shape[1]
                keep, used = kept[used : used + count], used + count
            sums.add(piece, keep)
        return sums.result()

    def estimate(self, call: Call, machine: Machine) -> float:
        assert call.block
        pairs = roofline.all_pairs(call) * call.density  # causality skips no live block
        width = call.head_dim + call.value_dim
        gathered = pairs * width / min(call.block, call.q_len)
        extras = {Feature.CAUSAL, Feature.WINDOW, Feature.MASK, Feature.BIAS, Feature.SOFTCAP,
                  Feature.ALIBI, Feature.DROPOUT} & call.features  # fmt: skip
        passes = (3 if call.device == "cpu" else 10) + 3 * len(extras)  # a CPU's stay in cache
        memory = (4 * passes * pairs + 8 * gathered) / machine.bandwidth
        peak = machine.half_flops if _uses_tensor_cores(call) else machine.float_flops
        pieces = 4 + (pairs + gathered) / _piece_elements(call)
        forward = 2 * pairs * width / (0.7 * peak) + memory + 25 * pieces * machine.launch
        if call.device == "cpu" and mask_elements(call, False) <= BUILT_MASK_LIMIT:
            forward *= CPU_SLOWDOWN  # past that size its rivals are as plain as it is
        return roofline.TRAINING_COST * forward if call.training else forward


class _Rows(NamedTuple):
    """Rows of blocks, each with the same number of columns."""

    batch: Tensor
    head: Tensor
    row: Tensor
    queries: Tensor  # which block of the query tensor each is
    columns: Tensor  # (rows, width). A short row repeats its last column
    keys: Tensor  # which blocks of the key tensor those are
    is_repeat: Tensor | None


def _rows_by_width(grid: Grid, call: Call, device: torch.device) -> list[_Rows]:
    """Group the rows by their live blocks, so that a global row pads no other."""
    cells, (*leading, across) = grid.cells(), grid.sizes
    counts = (cells // across).bincount(minlength=math.prod(leading))
    starts = counts.cumsum(0) - counts
    live_columns = cells % across
    source = torch.arange(len(counts), device=cells.device).view(leading)
    source = source.expand(call.batch, call.heads, -1).flatten()
    counts, starts = counts[source], starts[source]
    # Rows whose counts lie within a fifth of each other share a width.
    classes = (counts.float().log2() * 4).floor()
    groups = []
    for label in classes[counts > 0].unique():
        queries = (classes == label).nonzero()[:, 0]
        batch, head, row = torch.unravel_index(queries, (call.batch, call.heads, leading[2]))
        last = counts[queries, None] - 1
        place = torch.arange(int(last.max()) + 1, device=cells.device)
        columns = live_columns[starts[queries, None] + place.minimum(last)]
        keys = (batch * call.kv_heads + head // call.group)[:, None] * across + columns
        is_repeat = (place > last).to(device) if last.min() < last.max() else None
        indices = (x.to(device) for x in (batch, head, row, queries, columns, keys))
        groups.append(_Rows._make((*indices, is_repeat)))
    return groups


class _Blocks:
    """A call's tensors as lists of blocks, shaped (batch * heads * blocks, block, dim)."""

    def __init__(self, call: Call, inputs: Inputs) -> None:
        assert call.block
        self.call, self.inputs = call, inputs
        self.height, self.width = min(call.block, call.q_len), min(call.block, call.kv_len)
        self.wide = torch.promote_types(call.dtype, torch.float32)
        self.operand = call.dtype if _uses_tensor_cores(call) else self.wide
        clean = without_garbage(call, inputs)
        self.query = self.cut(clean.query, self.height)
        self.key, self.value = self.cut(clean.key, self.width), self.cut(clean.value, self.width)
        restricted = call.seqlens is not None or call.band != (None, None)
        self.bounds = geometry.rows_of(call, inputs) if restricted or call.has_alibi else None

    def cut(self, x: Tensor, block: int, dtype: torch.dtype | None = None) -> Tensor:
        if short := -x.shape[2] % block:
            x = pad(x, (0, 0, 0, short))
        return x.to(dtype or self.operand).reshape(-1, block, x.shape[3])

    def joined(self, blocks: Tensor, like: Tensor) -> Tensor:
        """Undo `cut`."""
        whole = blocks.reshape(*like.shape[:2], -1, blocks.shape[2])
        return whole[:, :, : like.shape[2]].contiguous()

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right` in the wide dtype. Autocast leaves calls with `out` alone."""
        out = left.new_empty(*left.shape[:2], right.shape[2], dtype=self.wide)
        if self.operand == self.wide:
            return torch.bmm(left, right, out=out)
        return torch.bmm(left.to(self.operand), right, out_dtype=self.wide, out=out)

    def pieces(self) -> Iterator[_Rows]:
        call, sparse, device = self.call, self.inputs.sparse, self.query.device
        assert sparse is not None
        groups = sparse.derived(
            (GatherSparse.name, device, call.batch, call.heads, call.kv_heads),
            lambda: _rows_by_width(sparse.blocks.to("cpu"), call, device),
        )
        for group in groups:
            keys = group.columns.shape[1] * self.width
            each = keys * (self.height + call.head_dim + call.value_dim)
            step = max(_piece_elements(call) // each, 1)
            for start in range(0, len(group.row), step):
                yield _Rows._make(x if x is None else x[start : start + step] for x in group)


class _Piece:
    """Some rows of blocks with all their keys. Scores are (rows, block, keys)."""

    def __init__(self, blocks: _Blocks, rows: _Rows) -> None:
        self.blocks, self.rows = blocks, rows
        self.query = blocks.query.index_select(0, rows.queries)
        self.key, self.value = (
            x.index_select(0, rows.keys.flatten()).view(len(rows.row), -1, x.shape[2])
            for x in (blocks.key, blocks.value)
        )
        self.query_index = _tokens(rows.row[:, None], blocks.height)[:, :, None]
        self.key_index = _tokens(rows.columns, blocks.width)[:, None, :]
        self.strangers: Tensor | None = None  # the hidden pairs, where sequences share blocks

    def cells(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """This piece's index into a 4-D tensor that broadcasts to the whole call's scores."""
        batch, head = self.rows.batch[:, None, None], self.rows.head[:, None, None]
        indices = zip((batch, head, self.query_index, self.key_index), tensor.shape, strict=True)
        return tuple(
            index.clamp_max(size - 1) if size > 1 else index.new_zeros(1, 1, 1)
            for index, size in indices
        )

    def take(self, tensor: Tensor) -> Tensor:
        return tensor[self.cells(tensor)]

    def distances(self) -> Tensor:
        assert self.blocks.bounds is not None
        return (self.take(self.blocks.bounds.position) - self.key_index).abs_()

    def scores(self) -> tuple[Tensor, Tensor | None]:
        """The scores, -inf where hidden; and the soft cap's tanh, if there is one."""
        call, x = self.blocks.call, self.blocks.inputs
        scores, tanh = self.blocks.product(self.query, self.key.mT), None
        if call.softcap:
            tanh = scores.mul_(call.scale / call.softcap).tanh_()
            scores = tanh * call.softcap
        else:
            scores *= call.scale
        if x.alibi_slopes is not None:
            scores -= self.take(x.alibi_slopes[..., None, None]).to(scores.dtype) * self.distances()
        hidden = self._hidden()
        if x.bias is not None:
            bias = self.take(x.bias)
            scores += bias
            hidden.append(bias == -math.inf)
        if call.seqlens == "packed":
            self.strangers = functools.reduce(torch.logical_or, hidden).expand_as(scores)
            hidden = [self.strangers]
        for part in hidden:
            scores.masked_fill_(part, -math.inf)
        return scores, tanh

    def apart(self, pairs: Tensor) -> Tensor:
        """Zero, in place, what a NaN may have left between strangers."""
        return pairs if self.strangers is None else pairs.masked_fill_(self.strangers, 0)

    def mix(self, pairs: Tensor, vectors: Tensor, by_key: bool = False) -> Tensor:
        """`pairs @ vectors`, or `pairs.mT @ vectors`. A stranger's NaN or Inf adds nothing."""
        product, pairs = self.blocks.product, pairs.mT if by_key else pairs
        if self.strangers is None:
            return product(pairs, vectors)
        if is_readable(pairs) and pairs.is_cpu:  # looking costs no sync
            sums = product(pairs, vectors)
            if sums.sum().isfinite():
                return sums
        # A weight of 0 does not stop a NaN, so take them out, and put them back where they belong.
        broken, seen = ~vectors.isfinite(), ~(self.strangers.mT if by_key else self.strangers)
        reached = product(seen.to(vectors.dtype), broken.to(vectors.dtype)) > 0
        return product(pairs, vectors.masked_fill(broken, 0)).masked_fill_(reached, math.nan)

    def softmax(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Unnormalised weights (in place of the scores), each row's total, and its LSE."""
        peak, sinks = scores.amax(-1, keepdim=True), self.blocks.inputs.sinks
        if sinks is not None:
            sinks = sinks[self.rows.head, None, None].to(scores.dtype)
            peak = peak.maximum(sinks)
        empty = peak == -math.inf
        origin = peak.masked_fill(empty, 0)
        weights = scores.sub_(origin).exp_()
        total = weights.sum(-1, keepdim=True).masked_fill_(empty, 1)
        if sinks is not None:
            total += (sinks - origin).exp()
        return weights, total, peak + total.log()

    def _hidden(self) -> list[Tensor]:
        blocks, hidden = self.blocks, []
        if self.rows.is_repeat is not None:
            hidden.append(self.rows.is_repeat.repeat_interleave(blocks.width, 1)[:, None])
        if blocks.bounds is not None:
            hidden.append(~geometry.Rows(*map(self.take, blocks.bounds)).sees(self.key_index))
        if blocks.call.kv_len % blocks.width:
            hidden.append(self.key_index >= blocks.call.kv_len)
        if blocks.inputs.mask is not None:
            hidden.append(~self.take(blocks.inputs.mask))
        return hidden


class _GradientSums:
    """The backward pass. Each piece holds whole rows, so it recomputes their softmax outright."""

    def __init__(self, blocks: _Blocks, grads: Outputs) -> None:
        call, x = blocks.call, blocks.inputs
        self.blocks = blocks
        self.d_output = blocks.cut(grads.output, blocks.height)
        self.d_lse = None
        if grads.lse is not None:
            self.d_lse = blocks.cut(grads.lse[..., None], blocks.height, blocks.wide)
        self.query, self.key, self.value = map(
            self._zeros, (blocks.query, blocks.key, blocks.value)
        )
        self.bias = self._zeros(x.bias) if call.bias_grad else None
        self.slopes = self._zeros(x.alibi_slopes) if Feature.ALIBI_GRAD in call.features else None
        # Of each row's sink. A row that no piece visits has the sink's logit as its LSE.
        self.sinks = self._zeros(blocks.query[..., :1])
        if self.d_lse is not None:
            self.sinks += self.d_lse

    def add(self, piece: _Piece, keep: Tensor | None) -> None:
        blocks, call, rows = self.blocks, self.blocks.call, piece.rows
        scores, tanh = piece.scores()
        weights, total, lse = piece.softmax(scores)
        piece.apart(weights.div_(total))
        d_output = self.d_output[rows.queries]
        dropped = weights if keep is None else weights * keep.view_as(weights) * _boost(call)
        self._scatter(self.value, rows, piece.mix(dropped, d_output, by_key=True))

        d_scores = piece.apart(blocks.product(d_output, piece.value.mT).mul_(dropped))
        d_lse = -d_scores.sum(-1, keepdim=True)
        if self.d_lse is not None:
            d_lse += self.d_lse[rows.queries]
        piece.apart(d_scores.addcmul_(weights, d_lse))
        if (sinks := blocks.inputs.sinks) is not None and call.sinks_grad:
            share = (sinks[rows.head, None, None].to(lse.dtype) - lse).exp()
            self.sinks[rows.queries] = share.masked_fill_(lse == -math.inf, 0) * d_lse
        if self.bias is not None:
            _accumulate(self.bias, piece, d_scores)
        if self.slopes is not None:
            _accumulate(self.slopes[..., None, None], piece, -d_scores * piece.distances())

        d_scores *= call.scale if tanh is None else piece.apart(1 - tanh.square_()) * call.scale
        self.query[rows.queries] = piece.mix(d_scores, piece.key)
        self._scatter(self.key, rows, piece.mix(d_scores, piece.query, by_key=True))

    def result(self) -> Gradients:
        blocks, x = self.blocks, self.blocks.inputs
        query, key, value = (
            blocks.joined(sums, like).to(like.dtype)
            for sums, like in zip((self.query, self.key, self.value), x.qkv, strict=True)
        )
        if (exists := geometry.existing_keys(blocks.call, x)) is not None:
            key, value = key.where(exists, 0), value.where(exists, 0)
        sinks = (
            blocks.joined(self.sinks, x.query).sum((0, 2, 3)) if blocks.call.sinks_grad else None
        )
        others = ((self.bias, x.bias), (sinks, x.sinks), (self.slopes, x.alibi_slopes))
        bias, sinks, slopes = (None if sums is None else sums.to(like) for sums, like in others)
        return Gradients(query, key, value, bias, sinks, slopes)

    def _zeros(self, like: Tensor | None) -> Tensor:
        assert like is not None
        return like.new_zeros(like.shape, dtype=self.blocks.wide)

    @staticmethod
    def _scatter(sums: Tensor, rows: _Rows, parts: Tensor) -> None:
        sums.index_add_(0, rows.keys.flatten(), parts.view(-1, *sums.shape[1:]))


def _accumulate(sums: Tensor, piece: _Piece, parts: Tensor) -> None:
    cells = piece.cells(sums)
    shape = torch.broadcast_shapes(*(index.shape for index in cells))
    sums.index_put_(cells, parts.sum_to_size(shape), accumulate=True)


def _tokens(blocks: Tensor, size: int) -> Tensor:
    """From (rows, n) block numbers to their (rows, n * size) token numbers."""
    return (blocks[..., None] * size + torch.arange(size, device=blocks.device)).flatten(1)


def _boost(call: Call) -> float:
    """What makes up for dropout."""
    return 1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0.0


def _uses_tensor_cores(call: Call) -> bool:
    # Only CUDA multiplies 16-bit operands into float32. Cards without Triton lack bfloat16.
    return call.dtype == torch.float16 and call.device == "cuda" and not torch.version.hip


def _piece_elements(call: Call) -> int:
    return PIECE_ELEMENTS_CPU if call.device == "cpu" else PIECE_ELEMENTS
