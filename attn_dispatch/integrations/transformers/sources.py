"""Teaches our name to the model code that acts on the name of its attention.

transformers' interface does not reach these places, so a model's source file is adapted when the
first model is made from it. With any other attention the adapted code does what it did.

Dynamo traces the functions that models then call, so those keep to plain Python.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, vision_utils
from transformers.utils.generic import get_max_seqlen, is_flash_attention_requested
from transformers.utils.import_utils import is_tracing

from attn_dispatch import torch_private
from attn_dispatch.api import attention
from attn_dispatch.integrations.transformers import latent, picks
from attn_dispatch.integrations.transformers.calls import NAME, collects_weights

_ASKS_FOR_FLASH = is_flash_attention_requested.__name__
_ASKS_FOR_PACKING = "attn_dispatch_takes_packed"
_MASKS_PICKS = "build_attention_mask_from_topk"
_SELECTS = "build_selection_mask"
_SELECTS_NOTHING = "attn_dispatch_keep_picks"

_adapting = threading.Lock()
_check_name = PreTrainedModel.get_correct_attn_implementation
_unpickle: Callable[..., None] = PreTrainedModel.__setstate__


def watch_sources() -> None:
    """A model checks the name before it makes its layers, and whenever the name is changed."""
    PreTrainedModel.get_correct_attn_implementation = _adapt_and_check  # type: ignore[assignment]
    PreTrainedModel.__setstate__ = _adapt_and_unpickle  # type: ignore[assignment]
    vars(vision_utils)[get_max_seqlen.__name__] = _longest
    kinds: list[type] = [PreTrainedModel]
    for kind in kinds:  # a model may have been unpickled already
        kinds += kind.__subclasses__()
        _adapt_class(kind)


def _adapt_and_check(self: PreTrainedModel, /, *arguments: Any, **keywords: Any) -> str:
    # Whatever the name is: a sub-config may have ours, with no model of its own to check it.
    _adapt_class(type(self))
    return _check_name(self, *arguments, **keywords)


def _adapt_and_unpickle(self: PreTrainedModel, state: dict[str, Any]) -> None:
    _adapt_class(type(self))
    _unpickle(self, state)


def _adapt_class(kind: type) -> None:
    with _adapting:
        for base in kind.__mro__:
            if issubclass(base, PreTrainedModel) and base.__module__ in sys.modules:
                _adapt(sys.modules[base.__module__])


@functools.cache
def _adapt(source: ModuleType) -> None:
    """Code from the Hub may mean something else by the same words, so it only gets eager layers."""
    names, is_known = vars(source), source.__name__.startswith("transformers.models.")
    for table in [x for x in names.values() if _is_table_of_layers(x)]:
        eager, sdpa = table["eager"], table.get("sdpa")
        has_sdpa = is_known and sdpa not in (None, eager)
        table.setdefault(NAME, _rerouted(sdpa, eager) if has_sdpa else eager)
    if not is_known:
        return
    if names.get(get_max_seqlen.__name__) is get_max_seqlen:
        names[get_max_seqlen.__name__] = _longest
    if _MASKS_PICKS in names:
        names[_MASKS_PICKS] = picks.keeping_picks(names[_MASKS_PICKS])
    for kind, forward in _forwards(source):
        _adapt_layer(kind, forward)
        code = forward.__code__
        if _ASKS_FOR_FLASH in code.co_names and _has_keyword(forward, "cu_seq_lens_q"):
            # Only here does the question mean "can it take packed sequences?". Elsewhere in the
            # file it means "does it lack masks, or float32?", so the global has to stay.
            names[_ASKS_FOR_PACKING] = _takes_packed
            forward.__code__ = _renamed(code, _ASKS_FOR_FLASH, _ASKS_FOR_PACKING)


def _adapt_layer(kind: Any, forward: FunctionType) -> None:
    """Wrap the methods that would expand latents, or turn picks into a mask."""
    code, names = forward.__code__, forward.__globals__
    if "expand_kv" in vars(kind):
        kind.expand_kv = latent.deferring(kind.expand_kv)
    if _MASKS_PICKS in vars(kind):  # as GLM-5-Next has it in 5.17
        setattr(kind, _MASKS_PICKS, picks.keeping_picks(vars(kind)[_MASKS_PICKS]))
    if kind.__name__ == "MiniMaxM3VLAttention":
        kind.forward = picks.with_padding(kind.forward)
    elif kind.__name__ == "DeepseekV4Attention":
        kind.forward = picks.with_window_aside(kind.forward)
    elif kind.__name__ == "DeepseekV4Compressor" and _SELECTS in code.co_names:
        names[_SELECTS_NOTHING] = lambda indices, _: indices
        code = _renamed(code, _SELECTS, _SELECTS_NOTHING)
        unmasked = FunctionType(code, names, None, forward.__defaults__, forward.__closure__)
        kind.forward = picks.with_picks_aside(kind.forward, unmasked)


def _renamed(code: CodeType, old: str, new: str) -> CodeType:
    return code.replace(co_names=tuple(new if x == old else x for x in code.co_names))


def _is_table_of_layers(x: object) -> bool:
    layer = x.get("eager") if type(x) is dict else None
    return isinstance(layer, type) and issubclass(layer, torch.nn.Module)


def _forwards(source: ModuleType) -> Iterator[tuple[type, FunctionType]]:
    for kind in list(vars(source).values()):
        if isinstance(kind, type) and kind.__module__ == source.__name__:
            forward = inspect.unwrap(vars(kind).get("forward"))  # type: ignore[arg-type]
            if isinstance(forward, FunctionType) and forward.__globals__ is vars(source):
                yield kind, forward


def _has_keyword(function: FunctionType, name: str) -> bool:
    return any(name in (x if type(x) is tuple else (x,)) for x in function.__code__.co_consts)


def _takes_packed(config: Any) -> bool:
    """Weights keep the form that eager attention gives them, which is one tensor for each image."""
    if config._attn_implementation == NAME:
        return not collects_weights()
    return is_flash_attention_requested(config)


def _longest(cu_seqlens: Tensor, config: Any, *arguments: Any, **keywords: Any) -> int | None:
    """A tower asks once for all its layers. Without it, kernels would allow for one long image."""
    longest = get_max_seqlen(cu_seqlens, config, *arguments, **keywords)
    if longest is None and config._attn_implementation == NAME and not is_tracing(cu_seqlens):
        return int(cu_seqlens.diff().max())
    return longest


class _SdpaIsOurs(TorchFunctionMode):
    """Unlike `patch_sdpa()`, this holds for one thread."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        function = attention if function is torch_private.sdpa else function
        return function(*arguments, **(keywords or {}))


def _rerouted(sdpa: Any, eager: Any) -> Callable[..., torch.nn.Module]:
    """Makes layers of a class that calls SDPA itself. Those of a new subclass would not pickle."""
    own = sdpa.forward
    parameters = tuple(inspect.signature(own).parameters)[1:]

    @functools.wraps(own)
    def forward(self: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        if not getattr(self, "uses_attn_dispatch", False):
            return own(self, *arguments, **keywords)
        named = {**dict(zip(parameters, arguments, strict=False)), **keywords}
        if (named.get("output_attentions") or collects_weights()) and isinstance(self, eager):
            return eager.forward(self, *arguments, **keywords)
        with _SdpaIsOurs():
            return own(self, *arguments, **keywords)

    def make(*arguments: Any, **keywords: Any) -> torch.nn.Module:
        layer = sdpa(*arguments, **keywords)
        layer.uses_attn_dispatch = True
        return layer  # type: ignore[no-any-return]

    sdpa.forward = forward
    return make
