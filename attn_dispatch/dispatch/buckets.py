"""Coarser views of a `Call`: its kind, which is checked once, and its bucket, timed once."""

import math
import zlib

from torch.nn.attention import current_flash_attention_impl

from attn_dispatch.contract.call import DECODE_QUERIES, Call, Shape, dtype_name


def _rounded(size: int | None) -> int | None:
    """The next power of two."""
    return size and 1 << (size - 1).bit_length()


def _sizes(first: int, second: int, third: int) -> str:
    return f"{_rounded(first)}x{_rounded(second)}x{_rounded(third)}"


def _pattern(shape: Shape | None) -> str:
    return "".join(["1" if size == 1 else "n" for size in shape or ()])


def kind_of(call: Call) -> str:
    """Calls of one kind take the same path through a backend, whatever their sizes."""
    words = [dtype_name(call.dtype), f"d{call.head_dim}/{call.value_dim}", *sorted(call.features)]
    if (call.max_q or call.q_len) <= DECODE_QUERIES:
        words.append("decode")
    if call.mask_shape:
        words.append(f"mask={_pattern(call.mask_shape)}")
    if call.bias_dtype:
        words.append(f"bias={_pattern(call.bias_shape)},{dtype_name(call.bias_dtype)}")
    if call.block:
        words.append(f"block={call.block}{',on_gpu' * call.layout_on_gpu}")
    if call.pick_block:
        words.append(f"pick_block={call.pick_block}")
    if call.key_dtype or call.value_dtype:
        cache = (call.key_dtype or call.dtype, call.value_dtype or call.dtype)
        words.append(f"cache={','.join(map(dtype_name, cache))}")
    if call.seqlens:
        words.append(f"seqlens={call.packed_queries:d}{call.has_starts:d}{call.square:d}")
    if call.linear:
        words.append(f"linear={call.linear.feature_map},{call.linear.normalize:d}")
    if gated := call.gated:
        dtypes = (gated.decay_dtype, gated.beta_dtype, gated.state_dtype)
        words.append(f"gated={','.join(dtype_name(x) if x else '' for x in dtypes)}")
        words.append(f"returns={gated.return_state:d}")
    if call.allow_tf32:
        words.append("tf32")
    if flash := current_flash_attention_impl():  # other kernels stand behind torch's operators
        words.append(f"flash={flash}")
    return " ".join(words)


def bucket_of(call: Call, kind: str) -> str:
    """Calls in one bucket rank the backends alike."""
    words = [kind, f"h{call.heads}/{call.value_heads}", _sizes(call.batch, call.q_len, call.kv_len)]
    if call.window:
        words.append(f"window={_rounded(call.window[0])},{_rounded(call.window[1])}")
    if call.seqlens:
        words.append(_sizes(call.sequences, call.max_q, call.page_size))
    if call.block:
        words.append(f"density=2^{round(math.log2(max(call.density, 1e-6)))}")
    if call.pick_block:
        is_shared = dict(call.operands)["picks"][1] == 1
        words.append(f"picks={_rounded(call.picks)}{',shared' * is_shared}")
    if call.mask_mod or call.score_mod:
        words.append(f"functions={zlib.crc32(f'{call.mask_mod} {call.score_mod}'.encode()):x}")
    if not call.aligned:
        words.append("unaligned")
    return " ".join(words)
