"""Runs `transformers serve` with our attention, as `python -m` of this module.

It takes that command's arguments. The command itself accepts only a fixed list of attentions.
"""

import sys
from typing import Any

from transformers.cli.serving import model_manager
from transformers.cli.transformers import app

from attn_dispatch.integrations.transformers import register
from attn_dispatch.integrations.transformers.calls import NAME

Loader: Any = getattr(model_manager, "ModelLoader", model_manager.ModelManager)  # as in 5.17
_validate = Loader._validate_args


def _validate_with_ours(self: Any) -> None:
    chosen = self.attn_implementation
    self.attn_implementation = None if chosen == NAME else chosen
    _validate(self)
    self.attn_implementation = chosen


# On import, because the process that the server spawns for a model imports this module again.
register()
Loader._validate_args = _validate_with_ours

if __name__ == "__main__":
    app(["serve", "--attn-implementation", NAME, *sys.argv[1:]])  # a later option overrides ours
