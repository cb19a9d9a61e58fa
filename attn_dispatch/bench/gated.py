"""The tensors of a gated linear case, and the attention() call that they make."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.api import attention
from attn_dispatch.bench.problem import Arguments, Entry, Problem, swap_heads
from attn_dispatch.options.linear import Gated

SLOWEST_RATE, FASTEST_RATE = -3, 1  # powers of ten


class GatedProblem(Problem):
    """In memory the length comes before the heads, as a model's projections leave it."""

    def _tensors(self) -> dict[str, Tensor]:
        spec, wide = self.spec, torch.promote_types(self.spec.torch_dtype, torch.float32)
        batch, heads, _, length, _, head_dim = spec.shape

        def tokens(*sizes: int, dtype: torch.dtype | None = None) -> Tensor:
            return self.normal(batch, length, *sizes, dtype=dtype)

        found = {name: tokens(heads, head_dim) for name in ("q", "k")}
        found["v"] = tokens(spec.value_heads, spec.value_dim)
        if spec.decay:
            rates = torch.logspace(SLOWEST_RATE, FASTEST_RATE, spec.value_heads).to(self.device)
            gates = tokens(spec.value_heads, spec.decays_a_head, dtype=wide)
            decay = F.logsigmoid(gates) * rates[:, None]
            found["decay"] = decay if spec.decay == "feature" else decay.squeeze(3)
        if spec.delta:
            found["beta"] = tokens(spec.value_heads, dtype=wide).sigmoid()
        found = {name: swap_heads(tensor) for name, tensor in found.items()}
        if spec.state:
            sizes = (spec.docs or batch, spec.value_heads, head_dim, spec.value_dim)
            found["state"] = self.normal(*sizes, dtype=wide)
        return found

    def arguments_from(self, tensors: dict[str, Tensor]) -> Arguments:
        spec = self.spec
        qkv, options = super().arguments_from(tensors)
        gated = Gated(
            tensors.get("decay"),
            tensors.get("beta"),
            l2norm=spec.delta,
            state=tensors.get("state"),
            return_state=spec.state,
        )
        grouped = {"enable_gqa": True} if spec.value_heads > spec.shape.heads else {}
        return qkv, options | grouped | {"is_causal": True, "linear": gated}

    def dispatched(self, **extra: Any) -> Entry:
        qkv, options = self.arguments
        call = partial(attention, *qkv, **options, **extra)
        return entry_of_pair(call, qkv) if self.spec.state else Entry(call, qkv)


def entry_of_pair(call: Callable[[], Any], inputs: Sequence[Tensor], **fields: Any) -> Entry:
    """For a call that returns the output and the final state."""
    return Entry(lambda: call()[0], tuple(inputs), with_state=call, **fields)
