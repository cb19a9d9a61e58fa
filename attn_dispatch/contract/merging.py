"""Attention over all the keys, from its outputs and LSEs over disjoint parts of them."""

import math

import torch
from torch import Tensor


class Merged:
    """The online softmax, over parts. It is differentiable, and sums in the dtype of `rows`."""

    def __init__(self, rows: Tensor) -> None:
        """`rows` is shaped as an LSE."""
        self._row_max = torch.full_like(rows, -math.inf)
        self._row_sum = self._output = rows.new_zeros(())

    def add(self, output: Tensor, lse: Tensor) -> None:
        """Where `lse` is `-inf` a part has no say, whatever its output holds."""
        row_max = torch.maximum(self._row_max, lse.detach())
        shift = row_max.masked_fill(row_max == -math.inf, 0)
        alpha, weight = (self._row_max - shift).exp(), (lse - shift).exp()
        output = output.where((lse != -math.inf)[..., None], 0)
        self._output = self._output * alpha[..., None] + output * weight[..., None]
        self._row_max, self._row_sum = row_max, self._row_sum * alpha + weight

    def result(self) -> tuple[Tensor, Tensor]:
        row_sum = self._row_sum.masked_fill(self._row_max == -math.inf, 1)
        return self._output / row_sum[..., None], row_sum.log() + self._row_max
