"""The functions that a first-use check runs in place of the caller's.

Those may index tensors whose values only fit the caller's sizes. A backend evaluates every program
alike, so one check serves them all.
"""

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.program import SEPARATOR, is_operand

# (abs(p - j) < number) & (by_key[j] < exp(by_head[b, h]))
MASK_MOD = SEPARATOR.join(
    (
        "v0: int64 = sub(p, j)",
        "v1: int64 = abs(v0)",
        "v2: bool = lt(v1, number0)",
        "v3: float32 = index(fixed0, j)",
        "v4: float32 = index(fixed1, b, h)",
        "v5: float32 = exp(v4)",
        "v6: bool = lt(v3, v5)",
        "v7: bool = bitwise_and(v2, v6)",
    )
)
# score * by_key[h, j] + by_pair[min(abs(p - j), j)]. With an entry for each key, some gradients are
# sure to be large: a single sum may cancel, and leave only its rounding error to compare.
SCORE_MOD = SEPARATOR.join(
    (
        "v0: int64 = sub(p, j)",
        "v1: int64 = abs(v0)",
        "v2: int64 = minimum(v1, j)",
        "v3: float32 = index(captured0, h, j)",
        "v4: float32 = index(captured1, v2)",
        "v5: float32 = mul(score, v3)",
        "v6: float32 = add(v5, v4)",
    )
)
_OF_MASK = (("number:0", ()), ("fixed:0", ("kv_len",)), ("fixed:1", ("sequences", "heads")))
_OF_SCORE = (("captured:0", ("heads", "kv_len")), ("captured:1", ("kv_len",)))


def with_stand_ins(call: Call) -> Call:
    if not (call.mask_mod or call.score_mod):
        return call
    operands = tuple(entry for entry in call.operands if not is_operand(entry[0]))
    score = SCORE_MOD.replace("float32", "float64") if call.dtype.itemsize == 8 else SCORE_MOD
    return call.but(
        mask_mod=call.mask_mod and MASK_MOD,
        score_mod=call.score_mod and score,
        frozen=(),
        operands=operands + _OF_MASK * bool(call.mask_mod) + _OF_SCORE * bool(call.score_mod),
    )
