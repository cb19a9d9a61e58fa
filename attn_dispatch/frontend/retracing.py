"""A trace that is only written out when the function does something new.

The function still runs at each call. But a program follows from its operations, their numbers, and
the dtypes and shapes of their tensors, and looking those up in a tree takes a fraction of the time.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.frontend.tracing import Trace

MOST_OPERATIONS = 4096  # that are remembered
_CONSTANTS = {bool, int, float, str, type(None), torch.dtype, torch.device}


class _Written(NamedTuple):
    text: str
    # Each is a number on the device; or which of the function's tensors, and whether detached.
    operands: dict[str, Tensor | tuple[int, bool]]


@dataclass
class _Operation:
    result: Any = None
    later: dict[Hashable, "_Operation"] = field(default_factory=dict)


class _Tree:
    def __init__(self) -> None:
        self.root, self.size = _Operation(), 0

    def add(self, path: list[tuple[Hashable, Any]]) -> None:
        if self.size > MOST_OPERATIONS:
            self.root, self.size = _Operation(), 0
        operation, self.size = self.root, self.size + len(path)
        for key, result in path:
            operation = operation.later.setdefault(key, _Operation(result))


_tree = _Tree()


def trace_for(
    argument: str, query: Tensor, operands: dict[str, Tensor], earlier: str | None
) -> Trace:
    """A CUDA graph must own its numbers, and torch's tracers must see them made."""
    is_eager = not (
        torch.compiler.is_compiling()
        or type(query) not in torch_private.PLAIN_TENSORS
        or not (query.is_cpu or (query.is_cuda and not torch_private.is_capturing()))
        or torch_private.dispatch_modes()
        or torch_private.transformed()
        or torch_private.jit_tracing()
    )
    return (_Retrace if is_eager else Trace)(argument, query, operands, earlier)


class _Retrace(Trace):
    def __init__(
        self, argument: str, query: Tensor, operands: dict[str, Tensor], earlier: str | None
    ) -> None:
        super().__init__(argument, query, operands, earlier)
        stream = query.is_cuda and torch_private.raw_stream(query.get_device())
        modes = self._with_grad, torch.is_inference_mode_enabled()
        start = (argument, earlier, *operands, self._result, self._device, stream, modes)
        self._given, self._path = set(operands), [(start, None)]
        self._known = _tree.root.later.get(start)
        self._put_off: list[tuple[Any, Sequence[Any], dict[str, Any], Any]] = []
        self._twins: dict[int, Any] = {}  # the trace's own placeholders, for those from the tree
        self._places = {id(x): place for place, x in enumerate(self._arguments, -8)}
        self._tensors: list[Tensor] = []
        self._is_worth_keeping = True

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        self._reads_placeholder, count = False, len(self._tensors)
        key = (function, self._key((*arguments, *keywords.values())), *keywords)
        if not self._reads_placeholder and self._is_worth_keeping:
            del self._tensors[count:]
            return super().__torch_function__(function, types, arguments, keywords)
        if known := self._follow(key):
            result = known.result
            if isinstance(result, Tensor):  # a new one, or a memoised helper would skip its steps
                result = torch.empty(result.shape, dtype=result.dtype, device="meta")
            self._put_off.append((function, arguments, keywords, result))
        else:
            result = self._traced(function, arguments, keywords)
            self._is_worth_keeping &= type(result) in (*_CONSTANTS, torch.Size) or (
                isinstance(result, Tensor) and result.is_meta
            )
        if isinstance(result, Tensor) and result.is_meta:
            self._places.setdefault(id(result), len(self._path))
        self._path.append((key, result))
        return result

    def written(self, result: Any) -> str:
        key = self._key((result,))
        if known := self._follow(key):
            for name, source in known.result.operands.items():
                if isinstance(source, tuple):
                    place, is_detached = source
                    source = self._tensors[place].detach() if is_detached else self._tensors[place]
                self._operands[name] = source
            return str(known.result.text)
        text = super().written(self._twin(result))
        is_at_home = all(x.device == self._device for x in self._tensors)
        is_pointwise = not any("." in step.partition("(")[0] for step in self._steps)
        if self._is_worth_keeping and is_at_home and is_pointwise:
            _tree.add([*self._path, (key, _Written(text, self._sources()))])
        return text

    def _follow(self, key: Hashable) -> _Operation | None:
        """Where the tree ends, the trace catches up."""
        self._is_worth_keeping &= torch.is_grad_enabled() == self._with_grad
        if self._known:
            self._known = self._known.later.get(key) if self._is_worth_keeping else None
            if not self._known:
                with torch.set_grad_enabled(self._with_grad):
                    for function, arguments, keywords, result in self._put_off:
                        self._twins[id(result)] = self._traced(function, arguments, keywords)
        return self._known

    def _traced(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        words = {word: self._twin(x) for word, x in keywords.items()}
        return super().__torch_function__(function, (), self._twin(arguments), words)

    def _twin(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self._twin, x))
        if type(x) is slice:
            return slice(*self._twin((x.start, x.stop, x.step)))
        return self._twins.get(id(x), x) if isinstance(x, Tensor) else x

    def _key(self, values: Sequence[Any]) -> Hashable:
        parts: list[Hashable] = []
        for x in values:
            if type(x) in _CONSTANTS:
                parts.append(repr(x))
            elif type(x) is tuple:
                parts.append(self._key(x))
            elif not isinstance(x, Tensor):
                self._is_worth_keeping = False
            elif id(x) in self._places:
                self._reads_placeholder = True
                parts.append(self._places[id(x)])
            else:
                parts.append(
                    (type(x), self._place_of(x), x.dtype, x.shape, x.device, x.requires_grad)
                )
        return tuple(parts)

    def _place_of(self, x: Tensor) -> int:
        for place, known in enumerate(self._tensors):
            if known is x:
                return place
        self._tensors.append(x)
        return len(self._tensors) - 1

    def _sources(self) -> dict[str, Tensor | tuple[int, bool]]:
        captured = {name: x for x, name in self._captured}
        return {
            name: own
            if (x := captured.get(name.replace(":", ""))) is None
            else (self._place_of(x), own is not x)
            for name, own in self._operands.items()
            if name not in self._given
        }
