"""Reads the structure out of the mask functions that transformers composes.

Only transformers' own building blocks are recognised, by their code objects. Any other function
becomes a `mask_mod` if a kernel could evaluate it, and else a dense mask. Dynamo traces this
module, so it keeps to plain Python.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import assume_constant_result
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attn_dispatch.contract.call import Window
from attn_dispatch.integrations.transformers.calls import documents_for
from attn_dispatch.integrations.transformers.documents import (
    Documents,
    first_seen,
    is_recorded,
    packed,
)
from attn_dispatch.integrations.transformers.frozen import frozen
from attn_dispatch.integrations.transformers.structure import MaskFunction, Overlay, Structure
from attn_dispatch.integrations.transformers.structured_mask import StructuredMask
from attn_dispatch.options.seqlens import KVLengths, Packed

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
    """What a mask function asks for. Each `read` returns the parts that have no option."""

    def __init__(self) -> None:
        self.is_causal = False
        self.window: Window | None = None
        self.sequence_ids: Tensor | None = None

    def read(self, function: MaskFunction) -> list[MaskFunction]:
        if function is masking_utils.causal_mask_function:
            self.is_causal = True
            return []
        if function is masking_utils.bidirectional_mask_function:
            return []
        if torch.compiler.is_dynamo_compiling():  # it cannot look into a closure
            return [function]
        code, is_read = getattr(function, "__code__", False), False
        if code is _ALL_OF:
            # Last first, so that the sequences are known before a pattern that counts by them.
            parts = reversed(_captured(function, "mask_functions"))
            return [rest for part in parts for rest in self.read(part)]
        if code is _BY_POSITION and self.sequence_ids is not None:
            # Within a sequence, a band of positions is a band of indices.
            is_read = not self.read(_captured(function, "mask_function"))
        elif code is _SAME_SEQUENCE and self.sequence_ids is None:
            self.sequence_ids, is_read = _captured(function, "packed_sequence_mask"), True
        elif (code is _LOOKS_BACK or code is _LOOKS_AROUND) and self.window is None:
            is_read = self._read_size(_captured(function, "sliding_window"), code is _LOOKS_BACK)
        return [] if is_read else [function]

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
    rest = pattern.read(mask_function)
    has_no_overlay = allow_is_causal_skip or allow_is_bidirectional_skip
    if rest and has_no_overlay and torch.compiler.is_dynamo_compiling():
        rest = [] if pattern.read_from_config(config, local_size, allow_is_causal_skip) else rest
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    padding = None if padding is None else padding.bool()
    chunk = _chunk_size(config, local_size) if allow_is_causal_skip and rest else None
    documents = documents_for(config, batch_size, q_length, pattern.is_causal)
    restarts = None if documents is None else _restarts(documents, shape, padding, q_offset, device)
    if restarts is not None and chunk is not None:  # `_within` counts chunks from each start
        pattern, rest, mask_function = _Pattern(), [], masking_utils.causal_mask_function
        pattern.is_causal = True

    # A static cache's steps are compiled, so they must all look alike.
    steady = q_length == 1 and pattern.is_causal and not allow_is_causal_skip
    shift = q_offset - kv_offset
    structure = _placed(pattern, shape, shift, steady, device)
    if structure is None:
        structure, rest = Structure(), [mask_function]
    is_dense = q_length == 1  # a single row serves every layer, and every decoding kernel takes it
    if rest:
        function = rest[0] if len(rest) == 1 else masking_utils.and_masks(*rest)
        kept = None if is_dense else frozen(function, device)
        is_dense = kept is None
        function = _offset(function if kept is None else kept, q_offset, kv_offset)
        structure = structure.overlaid(Overlay(function, use_vmap and is_dense))
    real_keys = None if padding is None else padding[:, kv_offset : kv_offset + kv_length]
    if real_keys is not None:
        from_the_start = structure.is_causal and structure.align == "top_left"
        reached = real_keys[:, :q_length] if from_the_start else real_keys
        if steady or is_tracing(real_keys) or not reached.all():
            structure = structure.restricted(real_keys[:, None, None])

    keyless = None
    if real_keys is not None and structure.allowed is not None and _reads_padding(type(config)):
        keyless = _keyless(structure, shape, shift)
    if documents is not None and restarts is not None:
        left_padding = 0 if padding is None else (padding.cumsum(1) == 0).sum(1, keepdim=True)
        first = first_seen(restarts, left_padding - q_offset, chunk)
        given = documents.given(restarts) if chunk is None else None
        structure = _within(
            structure, first, restarts if chunk is None else None, given, shift, kv_length
        )
    if is_dense:
        structure = structure.evaluated(batch_size, q_length, kv_length, device)
    if structure.hides_nothing() and allow_is_bidirectional_skip:
        return None
    return StructuredMask(structure, shape, dtype, device, restarts is not None, keyless)


def _offset(function: MaskFunction, q_offset: Any, kv_offset: int) -> MaskFunction:
    if isinstance(q_offset, Tensor):  # a static cache advances its own count in place
        q_offset = q_offset.clone()
    elif q_offset == 0 and kv_offset == 0:
        return function
    moved: MaskFunction = masking_utils.add_offsets_to_mask_function(function, q_offset, kv_offset)
    return moved


def _chunk_size(config: object, local_size: int | None) -> int | None:
    sizes = [getattr(config, name, None) for name in ("attention_chunk_size", "sliding_window")]
    return local_size if sizes[0] == local_size != sizes[1] else None


def _restarts(
    documents: Documents,
    shape: tuple[int, ...],
    padding: Tensor | None,
    q_offset: Any,
    device: torch.device,
) -> Tensor | None:
    """Where a document begins among the queries. None if it is known that none does."""
    batch, _, q_len, _ = shape
    if documents.offsets is not None:
        if isinstance(q_offset, Tensor):
            torch._assert_async(q_offset == 0, "cu_seq_lens_q cannot continue a static cache")
        elif q_offset > 0:  # `cu_seq_lens_k` says whose the cached keys are
            return None
    if padding is None:
        real = torch.ones(batch, q_len, dtype=torch.bool, device=device)
    else:
        real = padding[:, torch.arange(q_len, device=device) + q_offset].expand(batch, -1)
    restarts = documents.restarts(real)
    is_unread = documents.offsets is not None or is_tracing(restarts)
    return restarts if is_unread or restarts.any() else None


def _within(
    structure: Structure,
    first: Tensor,
    restarts: Tensor | None,
    given: Packed | None,
    shift: Any,
    kv_len: int,
) -> Structure:
    """Hide from each query the keys before the `first` of its document, and those after it."""
    if isinstance(structure.seqlens, Packed):
        return structure
    q_len = first.shape[1]
    if restarts is None:
        restarts = first == torch.arange(q_len, device=first.device)
    if q_len == kv_len and (given is not None or not is_recorded()):
        return structure.but(align="top_left", seqlens=given or packed(restarts))
    keys: Tensor = torch.arange(kv_len, device=first.device) - shift
    first_of_keys = first[:, keys.clamp(0, q_len - 1)]

    def is_within(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (keys[j] >= first[b, i]) & (first_of_keys[b, j] <= first[b, i])

    return structure.overlaid(Overlay(is_within))


@assume_constant_result  # type: ignore[untyped-decorator]
def _reads_padding(config: type) -> bool:
    """A convolution along the sequence may carry what attention gave at padding into real tokens.
    So may MiniMax-M3's indexer in 5.17, where indexers have no mask of their own."""
    settings = getattr(config, "__dataclass_fields__", ())
    if "index_block_size" in settings and not hasattr(masking_utils, "create_compression_mask"):
        return True
    return any("conv" in name for name in settings)


def _keyless(structure: Structure, shape: tuple[int, ...], shift: Any) -> Tensor | None:
    """The queries that see only padding. None if it is known that there are none."""
    allowed, (batch, _, q_len, kv_len) = structure.allowed, shape
    assert allowed is not None
    if q_len == 1 and is_tracing(allowed):  # a generated token sees itself
        return None
    if structure.overlay is not None:
        keyless = ~structure.visible(batch, q_len, kv_len, allowed.device)[:, 0].any(-1)
    else:
        counts = pad(allowed[:, 0, 0].cumsum(1), (1, 0))
        places = torch.arange(q_len, device=allowed.device) + shift
        left, right = structure.window or (None, None)
        right = 0 if structure.is_causal else right
        first = places * 0 if left is None else places - left
        end = places * 0 + kv_len if right is None else places + right + 1
        keyless = counts[:, first.clamp(0, kv_len)] == counts[:, end.clamp(0, kv_len)]
    return keyless if is_tracing(keyless) or keyless.any() else None


def _placed(
    pattern: _Pattern, shape: tuple[int, ...], shift: Any, steady: bool, device: torch.device
) -> Structure | None:
    """The pattern, for queries that start `shift` keys in. None if no options say that."""
    batch, _, q_len, kv_len = shape
    is_causal, window, ids = pattern.is_causal, pattern.window, pattern.sequence_ids
    on_host = not isinstance(shift, Tensor)
    if ids is not None:
        if not (on_host and shift == 0 and q_len == kv_len and ids.shape == (batch, q_len)):
            return None
        # A graph cannot know how many sequences there are.
        if is_tracing(ids):
            return None
        return Structure(is_causal, window, seqlens=packed(pad(ids.diff() != 0, (1, 0))))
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
