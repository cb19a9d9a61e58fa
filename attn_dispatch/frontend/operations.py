"""What a trace must know of torch's functions: their names, and the types of their results.

Dynamo calls these functions as they are, and takes what they return as constants.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import program
from attn_dispatch.contract.call import Shape, dtype_name

Read = tuple[str, torch.dtype, Shape]  # a value that a step reads, as its text spells it

CASTS = {
    "float": torch.float32, "double": torch.float64, "half": torch.float16, "bool": torch.bool,
    "bfloat16": torch.bfloat16, "int": torch.int32, "long": torch.int64,
}  # fmt: skip
_BUILT_IN = {"int": torch.int64, "float": torch.float64, "bool": torch.bool}
_OPERATORS = {
    "truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift", "invert": "bitwise_not", "pos": "positive",
}  # fmt: skip
_NAMED_ALIKE = "add sub mul div pow matmul abs neg eq ne lt le gt ge"
_OPERATORS |= {name: name for name in _NAMED_ALIKE.split()}
_ALIASES = {
    "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub", "negative": "neg",
    "absolute": "abs", "clip": "clamp", "greater": "gt", "less": "lt", "greater_equal": "ge",
    "less_equal": "le", "not_equal": "ne", "expit": "sigmoid",
}  # fmt: skip
_KINDS = {
    "fact": "dtype shape ndim device layout requires_grad is_nested is_sparse size dim numel "
    "ndimension is_floating_point is_complex element_size result_type __len__ __hash__",
    "fill": "new_ones new_zeros new_full new_tensor ones_like zeros_like full_like",
    "value": "__bool__ __int__ __float__ __index__ __contains__ __repr__ __format__ __array__ "
    "item tolist numpy is_nonzero equal allclose",
    "refused": "__setitem__ backward requires_grad_",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_HOMES = ("torch", "torch.Tensor", "torch.special", "torch.nn.functional")


@torch_private.constant_to_dynamo
def described(function: Any) -> tuple[str, str, str]:
    """The path of its form that changes nothing in place, its plainest name, and its kind."""
    name = getattr(function, "__name__", "")
    if name == "__get__":  # of an attribute
        name = getattr(function.__self__, "__name__", "")
        return f"torch.Tensor.{name}", name, _KIND_OF.get(name, "refused")
    if name in _KIND_OF:
        return f"torch.Tensor.{name}", name, _KIND_OF[name]
    path = _path_of(function, name)
    if (name := path.rpartition(".")[2]).startswith("__"):
        for prefix, kind in ("", "plain"), ("r", "reflected"), ("i", "in place"):
            if plain := _OPERATORS.get(name.strip("_").removeprefix(prefix)):
                return f"torch.{plain}", plain, kind
        return f"torch.Tensor.{name}", name, "plain"
    kind = "in place" if path.endswith("_") else "plain"
    home, _, name = path.removesuffix("_").rpartition(".")
    if "._" in path or (home.startswith("torch.ops") and "_." in path):
        kind = "refused"
    return f"{home}.{name}", _ALIASES.get(name, name) if home in _HOMES else "", kind


def _path_of(function: Any, name: str) -> str:
    for home, path in (torch, "torch"), (Tensor, "torch.Tensor"):
        if getattr(home, name, None) is function:
            return f"{path}.{name}"
    path = torch.overrides.resolve_name(function) or f"torch.Tensor.{name}"
    return path if path.startswith("torch.") else f"torch.ops.{path}"


def dtype_meant(x: object) -> torch.dtype | None:
    """By an argument of a cast: a dtype, a tensor, `int`, `torch.LongTensor` or that one's name."""
    if isinstance(x, str) and x.endswith("Tensor"):
        x = getattr(torch, x.rpartition(".")[2])
    if x is int or x is float or x is bool:
        return _BUILT_IN[x.__name__]
    dtype = getattr(x, "dtype", x)
    return dtype if isinstance(dtype, torch.dtype) else None


@torch_private.constant_to_dynamo
def word_for(dtype: torch.dtype) -> str:
    return dtype_name(dtype)


@torch_private.constant_to_dynamo
def result_type(call: str, reads: tuple[Read, ...]) -> Any:
    """The dtype and shape of a step's result, or the name of its tuple and a pair for each part."""
    return _result_type(call, reads)


@functools.lru_cache(maxsize=4096)
def _result_type(call: str, reads: tuple[Read, ...]) -> Any:
    step = program.parse_step(f"result: unknown = {call}")
    is_pointwise = "." not in step.operation

    def sample(value: int, name: str, dtype: torch.dtype, shape: Shape) -> Tensor:
        # Beside a 1-D tensor, a 0-D one acts as a number.
        lifted = is_pointwise and not shape and not name.startswith("number")
        return torch.full((), value, dtype=dtype, device="cpu").expand((1,) if lifted else shape)

    # 1 is a safe divisor, and 0 a safe index.
    divides = any(word in step.operation for word in ("div", "mod", "remainder"))
    with torch_private.unobserved(), torch_private.no_autocast():
        pairs = zip(step.reads, reads, strict=True)
        found = step.run({name: sample(int(is_pointwise or divides), *x) for name, x in pairs})
    if isinstance(found, Tensor):
        is_scalar = is_pointwise and not any(shape for *_, shape in reads)
        return found.dtype, () if is_scalar else tuple(found.shape)
    if isinstance(found, (tuple, list)) and found and all(isinstance(x, Tensor) for x in found):
        kind = type(found).__name__ if type(found).__module__ == "torch.return_types" else ""
        return kind, *((x.dtype, tuple(x.shape)) for x in found)
    raise ValueError(f"a mask_mod or score_mod cannot use {step.operation}: it gives no tensor")
