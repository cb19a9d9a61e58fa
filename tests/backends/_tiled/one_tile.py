"""A kernel that only calls a generated function, on 16 queries and 16 keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Variant(NamedTuple):
    mask_mod: Any = None
    score_mod: Any = None
    score_gradient: Any = None
    tile_bounds: Any = None
    run_bounds: Any = None
    warps: int = 8
    stages: int = 1


@triton.jit
def evaluate(scores, given, found, captured, C: tl.constexpr):
    """Bounds are for the queries from `given` on, and 16 tiles of keys. They fill four rows."""
    h, lanes = tl.program_id(0), tl.arange(0, 16)
    places = lanes[:, None] * 16 + lanes[None, :]
    score, at = tl.load(scores + places), (h + 1, h, lanes[:, None], lanes[None, :])
    if C.mask_mod is not None:
        tl.store(found + places, C.mask_mod(at, captured).to(tl.float32))
    elif C.score_mod is not None:
        tl.store(found + places, C.score_mod(score, at, captured))
    elif C.score_gradient is not None:
        gradient = tl.load(given + places)
        tl.store(found + places, C.score_gradient(gradient, places >= 0, score, at, captured))
    else:
        p = given + lanes[None, :]
        by_tile = C.tile_bounds((h + 1, h, p, places), captured)
        by_run = C.run_bounds((h + 1, h, p, (lanes * 16, lanes * 16 + 15)), captured)
        for row in tl.static_range(2):
            tl.store(found + 16 * row + lanes, by_tile[row].to(tl.float32))
            tl.store(found + 16 * (row + 2) + lanes, by_run[row].to(tl.float32))
