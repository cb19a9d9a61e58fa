"""Small cases of every kind, shared by bench's tests."""

import torch

from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.problem import Problem
from attn_dispatch.bench.workloads import CallSpec

CPU = torch.device("cpu")
SQUARE = [2, 4, 2, 72, 72, 16]
FEW_QUERIES = [3, 4, 2, 3, 72, 16]
KINDS = {
    "plain": {"shape": [2, 4, 4, 9, 72, 16], "dv": 8},
    "causal": {"shape": SQUARE, "causal": True},
    "bottom_right": {"shape": FEW_QUERIES, "causal": True, "align": "bottom_right"},
    "empty_rows": {"shape": [1, 2, 2, 9, 4, 16], "causal": True, "align": "bottom_right"},
    "window": {"shape": SQUARE, "causal": True, "window": [7, 0]},
    "band": {"shape": SQUARE, "window": [5, 9]},
    "softcap": {"shape": SQUARE, "softcap": 2.0},
    "sinks": {"shape": SQUARE, "causal": True, "sinks": True},
    "key_padding": {"shape": SQUARE, "mask": "key_padding"},
    "causal_padded": {"shape": SQUARE, "mask": "causal_padded"},
    "bias": {"shape": SQUARE, "mask": "bias", "causal": True},
    "trainable_bias": {"shape": SQUARE, "mask": "trainable_bias"},
    "docs": {"shape": [1, 4, 2, 72, 72, 16], "causal": True, "docs": 4},
    "blocks": {"shape": SQUARE, "block": 16, "density": 0.3, "causal": True},
    "odd_blocks": {"shape": SQUARE, "block": 12, "density": 0.3, "mask": "key_padding"},
    "bigbird": {"shape": SQUARE, "block": 4, "pattern": "bigbird"},
    "longformer": {"shape": [1, 2, 2, 600, 600, 16], "block": 64, "pattern": "longformer"},
    "linear": {"shape": SQUARE, "linear": True, "dv": 8},
    "paged": {"shape": FEW_QUERIES, "page": 16, "causal": True, "align": "bottom_right"},
    "beams": {"shape": [2, 4, 2, 1, 72, 16], "beams": 3},
}


def spec_of(kind, **keys):
    return CallSpec.model_validate({"dtype": "float32", **KINDS[kind], **keys})


def problem_of(kind, training=False, device=CPU, **keys):
    return Problem(Pattern(spec_of(kind, **keys), device), training and kind != "paged")
