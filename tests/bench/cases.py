"""Small cases of every kind, shared by bench's tests."""

import torch

from attn_dispatch.bench.pattern import Pattern
from attn_dispatch.bench.problem import Problem
from attn_dispatch.bench.workloads import CallSpec

CPU = torch.device("cpu")
SQUARE = [2, 4, 2, 72, 72, 16]
FEW_QUERIES = [3, 4, 2, 3, 72, 16]
LATENT = {"latent": True, "dv": 16}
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
    "fresh_blocks": {"shape": SQUARE, "block": 16, "density": 0.3, "causal": True, "fresh": True},
    "picked_blocks": {"shape": SQUARE, "topk": 3, "block": 16, "causal": True},
    "shared_picks": {"shape": SQUARE, "topk": 9, "shared": True, "causal": True},
    "picked_latent": {"shape": [2, 4, 1, 1, 70, 24], "topk": 2, "block": 8, **LATENT},
    "latent": {"shape": [2, 4, 2, 2, 72, 24], **LATENT},
    "paged_latent": {"shape": [2, 4, 1, 1, 72, 24], "page": 16, **LATENT},
    "fp8": {"shape": FEW_QUERIES, "cache": "float8_e4m3fn"},
    "paged_fp8_latent": {
        "shape": [2, 4, 1, 1, 72, 24],
        "page": 8,
        "cache": "float8_e5m2",
        **LATENT,
    },
    "causal_mod": {"shape": SQUARE, "mod": "causal"},
    "window_mod": {"shape": SQUARE, "mod": "window", "reach": 7},
    "prefix_lm": {"shape": SQUARE, "mod": "prefix_lm"},
    "documents": {"shape": [1, 4, 2, 72, 72, 16], "mod": "documents", "docs": 4, "fresh": True},
    "neighbourhood": {"shape": [2, 2, 2, 81, 81, 16], "mod": "neighbourhood", "reach": 2},
    "block_diffusion": {"shape": SQUARE, "mod": "block_diffusion", "span": 8},
    "relative_bias": {"shape": SQUARE, "mod": "relative_bias"},
    "forgetting": {"shape": SQUARE, "mod": "forgetting"},
}


def spec_of(kind, **keys):
    return CallSpec.model_validate({"dtype": "float32", **KINDS[kind], **keys})


def problem_of(kind, training=False, device=CPU, **keys):
    spec = spec_of(kind, **keys)
    return Problem(Pattern(spec, device), training and not spec.uses("page", "cache"))
