"""A beam search's step, with its beams as query rows: unlike folding them into heads, a view."""

from torch import Tensor

from attn_dispatch.contract.backend import Inputs
from attn_dispatch.frontend.arguments import Options

_AT_THE_END = (True, "bottom_right")


def as_rows(x: Inputs, options: Options) -> tuple[Inputs, Options] | None:
    """For (batch, beams, heads, 1, dim) against keys of one beam, where position has no say."""
    query, key, value = x[:3]
    if not (query.ndim == key.ndim == value.ndim == 5 and options.layout == "bhsd"):
        return None
    batch, beams, _, q_len, _ = query.shape
    if not (q_len == 1 < beams and key.shape[:2] == value.shape[:2] == (batch, 1)):
        return None
    sees_all = options.is_causal is False or (options.is_causal, options.align) == _AT_THE_END
    extras = (options.window, options.linear, x.bias, x.sparse, x.seqlens, x.alibi_slopes)
    if not sees_all or options.return_lse or any(extra is not None for extra in extras):
        return None
    mask = x.mask
    if mask is not None and (mask.ndim != 5 or mask.shape[1:4] != (1, 1, 1)):
        return None
    rows = Inputs(
        query.squeeze(3).transpose(1, 2),
        key.squeeze(1),
        value.squeeze(1),
        None if mask is None else mask.squeeze(1),
        sinks=x.sinks,
    )
    return rows, options._replace(is_causal=False)


def from_rows(output: Tensor) -> Tensor:
    return output.transpose(1, 2).unsqueeze(3)
