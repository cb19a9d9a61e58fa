"""Reads the structure out of the mask functions that transformers composes.

Only transformers' own building blocks are recognised, by their code objects. Any other function
is evaluated into a dense mask. Dynamo traces this module, so it keeps to plain Python.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attn_dispatch.call import Window
from attn_dispatch.integrations.structured_mask import Structure, StructuredMask
from attn_dispatch.options import KVLengths, Packed

MaskFunction = Callable[..., Any]

_blocks: Any = masking_utils
_ALL_OF = _blocks.and_masks().__code__
_LOOKS_BACK = _blocks.sliding_window_overlay(1).__code__
_LOOKS_AROUND = _blocks.sliding_window_bidirectional_overlay(1).__code__
_SAME_SEQUENCE = _blocks.packed_sequence_mask_function(None).__code__
# Newer releases wrap a packed batch's pattern in this, to count from each sequence's start.
_remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)
_BY_POSITION = _remap and _remap(None, None).__code__


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


class _Pattern:
    """What a mask function asks for. Each `read` says whether that is all it asks for."""

    def __init__(self) -> None:
        self.is_causal = False
        self.window: Window | None = None
        self.sequence_ids: Tensor | None = None

    def read(self, function: MaskFunction) -> bool:
        if function is masking_utils.causal_mask_function:
            self.is_causal = True
            return True
        if function is masking_utils.bidirectional_mask_function:
            return True
        if torch.compiler.is_dynamo_compiling():  # it cannot look into a closure
            return False
        code = getattr(function, "__code__", False)
        if code is _ALL_OF:
            # Last first, so that the sequences are known before a pattern that counts by them.
            return all(map(self.read, reversed(_captured(function, "mask_functions"))))
        if code is _BY_POSITION:  # within a sequence, a band of positions is a band of indices
            return self.sequence_ids is not None and self.read(_captured(function, "mask_function"))
        if code is _SAME_SEQUENCE and self.sequence_ids is None:
            self.sequence_ids = _captured(function, "packed_sequence_mask")
            return True
        if (code is _LOOKS_BACK or code is _LOOKS_AROUND) and self.window is None:
            return self._read_size(_captured(function, "sliding_window"), code is _LOOKS_BACK)
        return False

    def read_from_config(self, config: object, local_size: int | None, is_causal: bool) -> bool:
        """For a mask that transformers says has no overlay: it is then a window or chunks."""
        sizes = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
        self.is_causal = is_causal
        return sizes[0] == local_size != sizes[1] and self._read_size(local_size, is_causal)

    def _read_size(self, size: object, looks_back: bool) -> bool:
        if not isinstance(size, int) or size < 1:
            return False
        self.window = (size - 1, None) if looks_back else (size, size)
        return True


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    *,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    local_size: int | None = None,
    config: object = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> StructuredMask | None:
    """transformers' mask interface. It runs once a forward pass, for each type of layer."""
    if isinstance(attention_mask, StructuredMask):  # `generate` has built it ahead of the model
        return attention_mask
    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)
    pattern = _Pattern()
    is_known = pattern.read(mask_function)
    has_no_overlay = allow_is_causal_skip or allow_is_bidirectional_skip
    if not is_known and has_no_overlay and torch.compiler.is_dynamo_compiling():
        is_known = pattern.read_from_config(config, local_size, allow_is_causal_skip)
    # A static cache's steps are compiled, so they must all look alike.
    steady = q_length == 1 and pattern.is_causal and not allow_is_causal_skip
    structure = _placed(pattern, shape, q_offset - kv_offset, steady, device) if is_known else None
    if structure is None:
        allowed = masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
            allow_is_causal_skip=False, use_vmap=use_vmap, device=device,
        )  # fmt: skip
        return StructuredMask(Structure(allowed=allowed), shape, dtype, device)

    is_causal, window, align, seqlens, allowed = structure
    if attention_mask is not None:
        padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        assert padding is not None
        padding = padding[:, kv_offset : kv_offset + kv_length]
        reached = padding[:, :q_length] if is_causal and align == "top_left" else padding
        if steady or is_tracing(padding) or not reached.all():
            padding = padding[:, None, None].bool()
            allowed = padding if allowed is None else allowed & padding
    hides_nothing = not is_causal and window is None and seqlens is None and allowed is None
    if hides_nothing and allow_is_bidirectional_skip:
        return None
    return StructuredMask(
        Structure(is_causal, window, align, seqlens, allowed), shape, dtype, device
    )


def _placed(
    pattern: _Pattern, shape: tuple[int, ...], shift: Any, steady: bool, device: torch.device
) -> Structure | None:
    """The pattern, for queries that start `shift` keys in. None if it has to be dense."""
    batch, _, q_len, kv_len = shape
    is_causal, window, ids = pattern.is_causal, pattern.window, pattern.sequence_ids
    on_host = not isinstance(shift, Tensor)
    if ids is not None:
        if not (on_host and shift == 0 and q_len == kv_len and ids.shape == (batch, q_len)):
            return None
        # A graph cannot know how many sequences there are.
        return None if is_tracing(ids) else Structure(is_causal, window, seqlens=_packed(ids))
    if not is_causal and window is None:
        return Structure()
    if on_host and not steady:
        if shift == 0:
            return Structure(is_causal, window)
        if shift == kv_len - q_len:
            return Structure(is_causal, window, "bottom_right")
    if not is_causal or (on_host and not 0 <= shift <= kv_len - q_len):
        return None
    # A new tensor, since a static cache advances its own count in place.
    lengths = torch.full((batch,), q_len, dtype=torch.int32, device=device) + shift
    return Structure(is_causal, window, "bottom_right", KVLengths(lengths))


def _packed(ids: Tensor) -> Packed:
    starts = torch.nn.functional.pad(ids.diff() != 0, (1, 0), value=True).flatten()
    offsets = torch.nn.functional.pad(starts.nonzero()[:, 0], (0, 1), value=len(starts)).int()
    longest = int(offsets.diff().max())
    return Packed(offsets, offsets, longest, longest)
