"""Turns a function into a program, by calling it on placeholders and noting what it does to them.

It is called anew for each call of `attention()`, so nothing that it captures can be stale. The
placeholders are meta tensors, so one that slips past the trace cannot pass for a captured tensor.
Dynamo traces this module, so it keeps to plain Python.
"""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attn_dispatch import torch_private
from attn_dispatch.contract.program import INDICES, POINTWISE, SEPARATOR, SMALL_NUMBER
from attn_dispatch.frontend import operations

_NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat, numbers.Real)
_WHOLE = (int, torch.SymInt, numbers.Integral)


class Trace(TorchFunctionMode):
    """The steps of one function, after those of `earlier`. What they read joins `operands`."""

    def __init__(
        self, argument: str, query: Tensor, operands: dict[str, Tensor], earlier: str | None = None
    ) -> None:
        super().__init__()
        self._argument, self._device, self._operands = argument, query.device, operands
        self._steps = [] if earlier is None else earlier.split(SEPARATOR)
        self._symbols: list[tuple[Tensor, str]] = []  # placeholders and their names, newest last
        self._captured: list[tuple[Tensor, str]] = []
        self._rows: list[tuple[Tensor, tuple[Any, ...]]] = []  # a tensor and its indices so far
        self._with_grad = torch.is_grad_enabled()
        self._earlier = earlier and self._symbol(f"v{len(self._steps) - 1}", torch.bool)
        self._result = torch.bool
        self._arguments = [self._symbol(name, torch.int64) for name in INDICES]
        if argument == "score_mod":
            self._result = torch.float64 if query.dtype == torch.float64 else torch.float32
            self._arguments.insert(0, self._symbol("score", self._result))

    def program_of(self, function: Any) -> str:
        """A mask is joined to the earlier one."""
        try:
            result = torch_private.despite_side_effects(
                _called_under, self, function, self._arguments
            )
        except TypeError as error:
            if "positional argument" in str(error):
                given = ("score, " if self._argument == "score_mod" else "") + ", ".join(INDICES)
                raise TypeError(f"{self._argument} is called with ({given}): {error}") from error
            raise
        return self.written(result)

    def written(self, result: Any) -> str:
        if not isinstance(result, (Tensor, *_NUMBERS)):
            raise TypeError(f"{self._argument} must return a scalar, got {type(result).__name__}")
        dtype, rank = _dtype_of(result), result.ndim if isinstance(result, Tensor) else 0
        if rank or (dtype == torch.bool) != (self._result == torch.bool):
            wanted = "bool" if self._result == torch.bool else "score"
            raise TypeError(
                f"{self._argument} must return a scalar {wanted}, got a {rank}-D tensor of {dtype}"
            )
        if isinstance(self._earlier, Tensor):
            self._emit("bitwise_and", (self._earlier, result))
        else:
            self._emit("to", (result, self._result))
        return SEPARATOR.join(self._steps)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        arguments = [self._at_home(x) for x in arguments]
        keywords = {word: self._at_home(x) for word, x in (keywords or {}).items()}
        if not self._is_symbolic([*arguments, *keywords.values()]):
            return function(*arguments, **keywords)
        path, name, kind = operations.described(function)
        if kind == "fact":
            return function(*arguments, **keywords)
        if kind == "fill" and not self._is_symbolic([*arguments[1:], *keywords.values()]):
            like = torch.empty(arguments[0].shape, dtype=arguments[0].dtype, device=self._device)
            return function(like, *arguments[1:], **keywords)
        self._check(path, kind, keywords)
        if kind == "reflected":
            arguments = [arguments[1], arguments[0]]
        if path == "torch.Tensor.where" and len(arguments) == 3:
            path, arguments = "torch.where", [arguments[1], arguments[0], arguments[2]]
        found = self._rewritten(name, arguments, keywords)
        if found is None:
            found = self._emit(path, self._promoted(arguments), keywords)
        if kind != "in place":
            return found
        self._rows = [entry for entry in self._rows if entry[0] is not arguments[0]]
        self._symbols.append((arguments[0], self._name_of(self._cast(found, arguments[0].dtype))))
        return arguments[0]

    def _check(self, path: str, kind: str, keywords: dict[str, Any]) -> None:
        if kind == "value":
            raise TypeError(
                f"{self._argument} needs a tensor's value in Python, as `if`, `and`, `or`, `min`, "
                "`math.exp` and a list's index do, but it runs for all queries and keys at once. "
                "Write torch.where(p >= j, score, 0.0) for `score if p >= j else 0.0`, use & | ~ "
                "and torch's functions, and index tensors"
            )
        if kind == "refused" or keywords.get("out") is not None or keywords.get("inplace"):
            raise ValueError(f"{self._argument} cannot use {path}, nor out= or inplace=")
        if self._with_grad and not torch.is_grad_enabled() and self._argument == "score_mod":
            raise ValueError(
                "score_mod cannot use torch.no_grad() or an autograd.Function: use detach()"
            )

    def _promoted(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Steps run without autocast, which would let a product's operands differ in dtype."""
        if self._device.type == "meta" or not torch.is_autocast_enabled(self._device.type):
            return arguments
        dtypes = [x.dtype if isinstance(x, Tensor) else None for x in arguments]
        if torch.float32 not in dtypes:
            return arguments
        return [
            self._cast(x, torch.float32) if dtype in (torch.float16, torch.bfloat16) else x
            for x, dtype in zip(arguments, dtypes, strict=True)
        ]

    def _at_home(self, x: Any) -> Any:
        """`p.device` means the query's."""
        return self._device if isinstance(x, torch.device) and x.type == "meta" else x

    def _rewritten(self, name: str, given: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """The same in the pointwise set, or None."""
        words = {word: x for word, x in keywords.items() if x is not None and word != "inplace"}
        if not given:
            return None
        first, rest = given[0], list(given[1:])
        if name == "__getitem__":
            return self._indexed(first, rest[0])
        if name in operations.CASTS:
            return self._cast(first, operations.CASTS[name])
        if name in ("to", "type", "type_as", "as_tensor", "clone", "contiguous", "positive"):
            meant = [operations.dtype_meant(x) for x in (*rest, *words.values())]
            dtypes = [x for x in meant if x is not None]
            return self._cast(first, dtypes[0] if dtypes else first.dtype)
        if name == "clamp":
            low, high = (*rest, None, None)[:2]
            low, high = words.get("min", low), words.get("max", high)
            first = first if low is None else self._emit("clamp_min", (first, low))
            return first if high is None else self._emit("clamp_max", (first, high))
        if name == "div" and words.get("rounding_mode") == "floor":
            name, words = "floor_divide", {}
        elif name in ("min", "max") and len(rest) == 1 and isinstance(rest[0], Tensor):
            name = f"{name}imum"
        elif name == "pow" and len(rest) == 1 and type(rest[0]) is int and rest[0] == 2:
            name, given = "square", [first]
        elif name == "masked_fill" and len(rest) == 2:
            return self._cast(self._emit("where", (rest[0], rest[1], first)), first.dtype)
        return None if words or POINTWISE.get(name) != len(given) else self._emit(name, given)

    def _cast(self, x: Tensor, dtype: torch.dtype) -> Any:
        return self._emit("to", (x, dtype))

    def _indexed(self, table: Tensor, key: Any) -> Any:
        """`table[h][p]` becomes `table[h, p]`."""
        indices = key if isinstance(key, tuple) else (key,)
        for row, earlier in self._rows:
            if row is table:
                table, indices = earlier[0], (*earlier[1:], *indices)
        scalars = [x for x in indices if isinstance(x, _WHOLE) or getattr(x, "ndim", 1) == 0]
        if self._name_of(table) or len(scalars) < len(indices) or not indices:
            return None
        if len(indices) > table.ndim:
            raise IndexError(
                f"{self._argument} gives {len(indices)} indices to a {table.ndim}-D tensor"
            )
        for x in indices:
            if _dtype_of(x) not in (torch.int32, torch.int64):
                raise IndexError(f"{self._argument} indexes with {_dtype_of(x)}: use .long()")
        # Not through `_emit`, which would compile the table's sizes in.
        call = ", ".join(
            [self._capture(table), *[self._spelled(x, [], torch.float32) for x in indices]]
        )
        found = self._step(f"index({call})", (table.dtype, table.shape[len(indices) :]))
        self._rows.append((found, (table, *indices)))
        return found

    def _emit(
        self, operation: str, arguments: Sequence[Any], keywords: dict[str, Any] | None = None
    ) -> Any:
        floats = None  # outside the pointwise set a number may be a dimension, and stays as it is
        if "." not in operation:
            wide = [x for x in arguments if isinstance(x, Tensor) and x.dtype == torch.float64]
            floats = torch.float64 if wide else torch.float32
        reads: list[operations.Read] = []
        parts = [self._spelled(x, reads, floats) for x in arguments]
        parts += [f"{word}={self._spelled(x, reads, None)}" for word, x in (keywords or {}).items()]
        call = f"{operation}({', '.join(parts)})"
        return self._step(call, operations.result_type(call, tuple(reads)))

    def _step(self, call: str, result: Any) -> Any:
        name = f"v{len(self._steps)}"
        if isinstance(result[0], torch.dtype):
            self._steps.append(f"{name}: {operations.word_for(result[0])} = {call}")
            return self._symbol(name, *result)
        self._steps.append(f"{name}: several = {call}")
        kind, parts = result[0], enumerate(result[1:])
        found = [self._step(f"torch.Tensor.__getitem__({name}, {n})", x) for n, x in parts]
        return getattr(torch.return_types, kind)(found) if kind else tuple(found)

    def _symbol(self, name: str, dtype: torch.dtype, shape: Sequence[int] = ()) -> Tensor:
        placeholder = torch.empty(shape, dtype=dtype, device="meta")
        self._symbols.append((placeholder, name))
        return placeholder

    def _name_of(self, x: Tensor) -> str:
        """Empty for a tensor that depends on none of the function's arguments."""
        for known, name in reversed(self._symbols):
            if known is x:
                return name
        if x.is_meta and torch.compiler.is_dynamo_compiling():
            place: int = torch_private.source_of_abs(x, [known for known, _ in self._symbols])
            if place >= 0:
                self._symbols.append(
                    (x, self._name_of(self._emit("abs", self._symbols[place][:1])))
                )
                return self._symbols[-1][1]
        return ""

    def _is_symbolic(self, x: Any) -> bool:
        if isinstance(x, (tuple, list)):
            return True in [self._is_symbolic(part) for part in x]
        if isinstance(x, slice):
            return self._is_symbolic([x.start, x.stop, x.step])
        return isinstance(x, Tensor) and self._name_of(x) != ""

    def _spelled(self, x: Any, reads: list[operations.Read], floats: torch.dtype | None) -> str:
        """With `floats`, a number becomes an operand."""
        if isinstance(x, Tensor):
            name = self._name_of(x) or self._capture(x)
            reads.append((name, x.dtype, tuple([operator.index(n) for n in x.shape])))
            return name
        if isinstance(x, _NUMBERS):
            dtype = _dtype_of(x)
            if floats is None:
                exact: Any = x
                if dtype == torch.float32:
                    return f"float('{float(exact)}')"
                return f"{exact}" if dtype == torch.bool else f"{operator.index(exact)}"
            dtype = floats if dtype == torch.float32 else dtype
            row = "number_small" if _is_small(x) else "number"
            reads.append((self._operand(row, self._on_device(x, dtype)), dtype, ()))
            return reads[-1][0]
        if isinstance(x, (tuple, list)):
            inside = "".join([f"{self._spelled(part, reads, None)}, " for part in x])
            return f"[{inside}]" if isinstance(x, list) else f"({inside})"
        if isinstance(x, slice):
            if self._is_symbolic(x):
                self._check("", "value", {})
            return f"slice{self._spelled((x.start, x.stop, x.step), reads, None)}"
        if isinstance(x, torch.dtype):
            return f"torch.{operations.word_for(x)}"
        if x is None or x is ... or isinstance(x, str):
            return "..." if x is ... else repr(x)
        raise ValueError(f"{self._argument} passes a {type(x).__name__} where torch needs a value")

    def _capture(self, x: Tensor) -> str:
        for known, name in self._captured:
            if known is x:
                return name
        learns = self._argument == "score_mod" and x.is_floating_point()
        own = x.detach() if x.requires_grad and not learns else x
        if self._device.type == "meta":
            own = own.to(self._device)
        elif x.device.type == "meta":
            raise ValueError(
                f"{self._argument} uses a meta tensor, or a value that came from another call or "
                "through a transform such as torch.vmap"
            )
        elif x.device != self._device:
            if x.ndim or x.device.type != "cpu":
                raise ValueError(
                    f"{self._argument} reads a tensor of shape {tuple(x.shape)} on {x.device}, "
                    f"but query is on {self._device}"
                )
            own = self._on_device(own, x.dtype)
        self._captured.append((x, self._operand("captured" if learns else "fixed", own)))
        return self._captured[-1][1]

    def _operand(self, row: str, x: Tensor) -> str:
        place = len([name for name in self._operands if name.startswith(f"{row}:")])
        self._operands[f"{row}:{place}"] = x
        return f"{row}{place}"

    def _on_device(self, value: Any, dtype: torch.dtype) -> Any:
        """With no copy from the host, which would wait. `full` would compile a float in."""
        if isinstance(value, Tensor) or (dtype.is_floating_point and torch.compiler.is_compiling()):
            return torch.ones((), dtype=dtype, device=self._device) * value
        return torch.full((), value, dtype=dtype, device=self._device)


def _called_under(trace: Trace, function: Any, arguments: list[Tensor]) -> Any:
    with trace:
        return function(*arguments)


def _is_small(x: Any) -> bool:
    return _dtype_of(x) == torch.int64 and bool(x <= SMALL_NUMBER) and bool(x >= -SMALL_NUMBER)


def _dtype_of(x: Any) -> torch.dtype:
    if isinstance(x, Tensor):
        return x.dtype
    if isinstance(x, bool):
        return torch.bool
    return torch.int64 if isinstance(x, _WHOLE) else torch.float32
