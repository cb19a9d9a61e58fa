"""Sends tokens to the same experts in several runs of a model.

A router's near tie falls either way by rounding, and one token at another expert changes a
gradient more than all the rounding does.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor


class Routing:
    """The experts chosen for a batch of `shape`, kept for the tokens `kept` of its last row."""

    def __init__(self, shape: torch.Size, kept: slice) -> None:
        self.shape, self.kept = shape, kept
        self.choices: list[Tensor] = []

    def recording(self) -> AbstractContextManager[object]:
        def note(experts: Tensor) -> Tensor:
            self.choices.append(experts.unflatten(0, self.shape)[-1, self.kept])
            return experts

        return _choosing(note, self.shape.numel())

    def replaying(self) -> AbstractContextManager[object]:
        """For a run of the kept tokens alone."""
        choices = iter(self.choices)
        return _choosing(lambda _: next(choices), len(range(self.shape[1])[self.kept]))


def _choosing(choose: Callable[[Tensor], Tensor], tokens: int) -> AbstractContextManager[object]:
    """transformers' routers call `torch.topk` on scores of (tokens, experts)."""
    original = torch.topk

    def topk(scores: Tensor, *arguments: Any, **keywords: Any) -> Any:
        found = original(scores, *arguments, **keywords)
        if scores.shape[:-1] != (tokens,):
            return found
        experts = choose(found.indices)
        return type(found)((scores.gather(1, experts), experts))

    return mock.patch.object(torch, "topk", topk)
