"""Keeps code that reshapes a call from mishandling a feature that it has not heard of."""

from attn_dispatch.contract.call import FUNCTION_FEATURES, SOFTMAX_FEATURES, Call, Feature, operand

_LISTED = SOFTMAX_FEATURES | {Feature.EMPTY, Feature.TRANSFORM}


def unlisted(call: Call, *reshaped: str) -> list[Feature]:
    """The newer features, but for those of operands that lack the dimensions `reshaped`."""
    rows = [operand(name) for name, shape in call.operands if set(reshaped).isdisjoint(shape)]
    unharmed = {feature for row in rows if row.dims for feature in (row.feature, row.grad)}
    if reshaped and set(reshaped) <= {"head_dim", "value_dim"}:  # which no function sees
        unharmed |= FUNCTION_FEATURES
    return sorted(feature for feature in call.features - _LISTED if feature not in unharmed)


def refuse_unlisted(call: Call, repair: str, *reshaped: str) -> None:
    if features := unlisted(call, *reshaped):
        raise NotImplementedError(f"{repair} cannot take {', '.join(features)}")
