"""Which calls the latent kernel takes. Importing this imports no Triton."""

import torch

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.machine import Machine

from ..arguments import GROUP_ROWS
from ..host.tiles import width_of

STEP = 64  # keys
TAIL = 64  # the most columns that a key may have past its value's tile


def serves(call: Call, machine: Machine, rows: int) -> bool:
    """If its value is latent. `rows` are the queries that can share a tile of keys."""
    width = width_of(call.value_dim)
    has_options = call.mask_shape or call.bias_shape or call.mask_mod or call.score_mod
    return (
        machine.sm == 90
        and call.dtype in (torch.float16, torch.bfloat16)
        and rows > GROUP_ROWS // 2
        and width in (256, 512)
        and call.head_dim <= width + TAIL
        and not (has_options or call.key_dtype)
    )
