"""Runs `transformers serve` with our attention, as `python -m` of this module.

It takes that command's arguments. The command itself accepts only a fixed list of attentions.
"""

import sys
from collections.abc import Sequence
from typing import Any

from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.transformers import app

from attn_dispatch.integrations.transformers import register
from attn_dispatch.integrations.transformers_calls import NAME

_validate = ModelManager._validate_args


def _validate_with_ours(self: Any) -> None:
    chosen = self.attn_implementation
    self.attn_implementation = None if chosen == NAME else chosen
    _validate(self)
    self.attn_implementation = chosen


def main(arguments: Sequence[str]) -> None:
    register()
    ModelManager._validate_args = _validate_with_ours  # type: ignore[method-assign]
    app(["serve", "--attn-implementation", NAME, *arguments])  # a later option overrides ours


if __name__ == "__main__":
    main(sys.argv[1:])
