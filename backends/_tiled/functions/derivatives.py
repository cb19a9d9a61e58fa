"""The derivative of each pointwise operation. Where it has none, the choice is autograd's."""

import math
from collections.abc import Callable
from typing import Any

from .code import Value


def _of_extreme(g: Value, first_wins: Value, tie: Value) -> tuple[Value, Value]:
    share = (g * 0.5).where(tie, g)
    return share.where(first_wins | tie, 0), share.where(~first_wins, 0)


def _of_power(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    is_flat = (a == 0) & (b >= 0)
    return (g * b * a.pow(b - 1)).where(b != 0, 0), (g * y * a.log()).where(~is_flat, 0)


# From the result's gradient g, the result y and the operands, to each operand's gradient.
# An operation that is not here has a gradient of zero.
DERIVATIVES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "to": lambda g, y, a: (g,),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (y / b)),
    "remainder": lambda g, y, a, b: (g, -g * (a // b)),
    "fmod": lambda g, y, a, b: (g, -g * (a / b).trunc()),
    "pow": _of_power,
    "atan2": lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "minimum": lambda g, y, a, b: _of_extreme(g, a < b, a == b),
    "maximum": lambda g, y, a, b: _of_extreme(g, a > b, a == b),
    "clamp_min": lambda g, y, a, b: (g.where(a >= b, 0), g.where(a < b, 0)),
    "clamp_max": lambda g, y, a, b: (g.where(a <= b, 0), g.where(a > b, 0)),
    "where": lambda g, y, condition, a, b: (None, g.where(condition, 0), g.where(~condition, 0)),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * a.sign(),),
    "relu": lambda g, y, a: (g.where(a > 0, 0),),
    "reciprocal": lambda g, y, a: (-g * y * y,),
    "square": lambda g, y, a: (2 * g * a,),
    "sqrt": lambda g, y, a: (g / (2 * y),),
    "rsqrt": lambda g, y, a: (-0.5 * g * y * y * y,),
    "exp": lambda g, y, a: (g * y,),
    "exp2": lambda g, y, a: (g * y * math.log(2),),
    "expm1": lambda g, y, a: (g * (y + 1),),
    "log": lambda g, y, a: (g / a,),
    "log2": lambda g, y, a: (g / (a * math.log(2)),),
    "log10": lambda g, y, a: (g / (a * math.log(10)),),
    "log1p": lambda g, y, a: (g / (a + 1),),
    "sin": lambda g, y, a: (g * a.cos(),),
    "cos": lambda g, y, a: (-g * a.sin(),),
    "tan": lambda g, y, a: (g * (1 + y * y),),
    "asin": lambda g, y, a: (g * (1 - a * a).rsqrt(),),
    "acos": lambda g, y, a: (-g * (1 - a * a).rsqrt(),),
    "atan": lambda g, y, a: (g / (1 + a * a),),
    "sinh": lambda g, y, a: (g * a.cosh(),),
    "cosh": lambda g, y, a: (g * a.sinh(),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "erf": lambda g, y, a: (g * (-a * a).exp() * (2 / math.sqrt(math.pi)),),
    "sigmoid": lambda g, y, a: (g * y * (1 - y),),
}
