"""torch.compile as the peers get it: specialised to each case, and never falling back to eager."""

from collections.abc import Callable
from typing import Any

import torch


def compiled(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    # One process meets every case, and each case compiles the same few functions anew.
    torch._dynamo.config.recompile_limit = 10_000
    torch._dynamo.config.accumulated_recompile_limit = 10_000
    return torch.compile(function, fullgraph=True, dynamic=False, mode=mode)
