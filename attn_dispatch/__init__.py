"""One attention call that is right on any machine and runs the fastest eligible kernel."""

from pathlib import Path as _Path

from attn_dispatch import parallel
from attn_dispatch.api import attention, explain
from attn_dispatch.contract.backend import Backend, Gradients, Inputs, Outputs
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Gpu, Machine
from attn_dispatch.contract.registry import register
from attn_dispatch.contract.requirements import (
    Devices,
    DTypes,
    HeadDim,
    Installed,
    Rejection,
    Requirement,
    SeqLen,
    Sm,
)
from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.errors import ConfigError, NoBackendError
from attn_dispatch.integrations.sdpa import patch_sdpa
from attn_dispatch.merge import merge
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.favor import Favor
from attn_dispatch.options.linear import Gated, Linear, LinearState
from attn_dispatch.options.mask_mods import and_masks, or_masks
from attn_dispatch.options.scaled import Scaled
from attn_dispatch.options.seqlens import KVLengths, Packed, Paged
from attn_dispatch.options.top_k import TopK
from attn_dispatch.reporting.recording import record
from attn_dispatch.settings.config import configure
from attn_dispatch.settings.forcing import use_backend

__all__ = [
    "Backend",
    "BlockSparse",
    "Call",
    "ConfigError",
    "DTypes",
    "Decision",
    "Devices",
    "Favor",
    "Feature",
    "Gated",
    "Gpu",
    "Gradients",
    "HeadDim",
    "Inputs",
    "Installed",
    "KVLengths",
    "Linear",
    "LinearState",
    "Machine",
    "NoBackendError",
    "Outputs",
    "Packed",
    "Paged",
    "Rejection",
    "Requirement",
    "Scaled",
    "SeqLen",
    "Sm",
    "TopK",
    "and_masks",
    "attention",
    "configure",
    "explain",
    "merge",
    "or_masks",
    "parallel",
    "patch_sdpa",
    "record",
    "register",
    "use_backend",
]

# In a clone, backends/ and configs/ lie beside this package; an install puts them inside it.
_clone = _Path(__file__).parent.parent
if (_clone / "backends" / "naive.py").is_file():
    __path__.append(str(_clone))
