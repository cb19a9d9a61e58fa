"""A repair that writes ALiBi as a `score_mod`, whose captured tensors take gradients."""

import re

from attn_dispatch.contract.backend import Inputs, Outputs, Runner
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.program import SEPARATOR

from .repairs import Inner


def slopes_as_function(call: Call, inner: Inner) -> Runner:
    if Feature.ALIBI_GRAD not in call.features:
        return inner(call)
    shapes = dict(call.operands)
    by_entry = shapes.pop("alibi_slopes")[0] != 1
    captured = tuple(name for name in shapes if name.startswith("captured"))
    place = len(captured)
    steps = [
        f"slope: float32 = index(captured{place}, {'b, h' if by_entry else 'h'})",
        "ahead: int64 = sub(p, j)",
        "distance: int64 = abs(ahead)",
        "penalty: float32 = mul(slope, distance)",
        "sloped: float32 = sub(score, penalty)",
    ]
    if call.score_mod:
        steps.append(re.sub(r"\bscore\b", "sloped", call.score_mod))
    name = f"captured:{place}"
    run = inner(
        call.but(
            score_mod=SEPARATOR.join(steps),
            operands=(*shapes.items(), (name, ("batch", "heads") if by_entry else ("heads",))),
            gradients=call.gradients - {Feature.ALIBI_GRAD} | {Feature.CAPTURED_GRAD},
            frozen=call.frozen if Feature.CAPTURED_GRAD in call.features else captured,
        )
    )

    def with_function(x: Inputs) -> Outputs:
        assert x.alibi_slopes is not None
        slopes = x.alibi_slopes if by_entry else x.alibi_slopes[0]
        return run(x._replace(alibi_slopes=None, extras={**x.extras, name: slopes}))

    return with_function
