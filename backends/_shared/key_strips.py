"""Short causal calls on a CPU, a strip of keys at a time.

PyTorch's kernel takes 512 keys at once, hidden or not. The queries from a strip's first key on are
a causal call of their own, so strips need no mask, and their LSEs join them.
"""

import torch

from attn_dispatch.contract.backend import Inputs, Outputs, Runner
from attn_dispatch.contract.call import Call, Feature

STRIP = 256
LENGTHS = range(448, 1025)  # outside these, and with wider heads, joining costs what it saves
WIDEST = 64
_PLAIN = {Feature.CAUSAL, Feature.GQA, Feature.LSE, Feature.DETERMINISTIC}


def pays(call: Call) -> bool:
    if not (call.is_causal and call.q_len == call.kv_len and call.q_len in LENGTHS):
        return False
    # In 16 bits each join would round the output again.
    is_plain = call.features <= _PLAIN and call.dtype == torch.float32 and not call.transformed
    fills = call.batch * call.heads >= torch.get_num_threads()
    return is_plain and fills and call.head_dim <= WIDEST


def in_strips(whole: Runner) -> Runner:
    """`whole` is the kernel, for any lengths."""

    def run(x: Inputs) -> Outputs:
        def strip(start: int) -> Outputs:
            keys = slice(start, start + STRIP)
            return whole(Inputs(x.query[:, :, start:], x.key[:, :, keys], x.value[:, :, keys]))

        parts = [strip(start) for start in range(0, x.key.shape[2], STRIP)]
        # The kernel gives an LSE of 0 to a row whose scores are all -inf.
        if not all(part.lse is not None and part.lse.all() for part in parts):
            return whole(x)
        output, lse = parts[0][:2]
        for later, later_lse, _, _ in parts[1:]:
            assert lse is not None and later_lse is not None
            rows = slice(-later.shape[2], None)
            output[:, :, rows].lerp_(later, (later_lse - lse[:, :, rows]).sigmoid_()[..., None])
            lse[:, :, rows] = lse[:, :, rows].logaddexp(later_lse)
        return parts[0]

    return run
