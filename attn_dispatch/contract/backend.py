"""The contract between the dispatcher and a backend."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import Future
from typing import Any, NamedTuple

from torch import Tensor

from attn_dispatch.contract import roofline
from attn_dispatch.contract.call import Call, Feature, Operand, operand
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.parts import kv_heads_of, part_of, regrouped, sparse_part
from attn_dispatch.contract.requirements import Rejection, Requirement
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.linear import LinearState
from attn_dispatch.options.seqlens import SeqLens


class Inputs(NamedTuple):
    """A call's tensors. They may have any strides."""

    query: Tensor  # (batch, heads, q_len, head_dim)
    key: Tensor  # (batch or pages, kv_heads, kv_len or page_size, head_dim)
    value: Tensor  # (batch or pages, value_heads, kv_len or page_size, value_dim)
    mask: Tensor | None = None  # bool, (batch|1, heads|1, q_len|1, kv_len|1)
    bias: Tensor | None = None  # any float dtype, shaped as a mask
    sparse: BlockSparse | None = None
    seqlens: SeqLens | None = None  # contiguous int32 tensors; lengths are (sequences,)
    alibi_slopes: Tensor | None = None  # contiguous float32 or float64, (batch|1, heads)
    sinks: Tensor | None = None  # contiguous float32 or float64, (heads,)
    state: LinearState | None = None
    extras: Mapping[str, Tensor] = {}  # every other row of `OPERANDS`, by its name

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def with_qkv(self, query: Tensor, key: Tensor, value: Tensor) -> "Inputs":
        return Inputs(query, key, value, *self[3:])

    def optional(self) -> dict[str, Tensor]:
        """The operands that are present beside query, key and value, by name."""
        _, _, _, mask, bias, _, _, slopes, sinks, state, extras = self
        found = {}
        for name, x in ("mask", mask), ("bias", bias), ("alibi_slopes", slopes), ("sinks", sinks):
            if x is not None:
                found[name] = x
        if state is not None:
            found["kv"], found["k_sum"] = state
        return {**found, **extras}

    def with_optional(self, tensors: Mapping[str, Tensor]) -> "Inputs":
        """Undo `optional`."""
        rest = dict(tensors)
        masks = rest.pop("mask", None), rest.pop("bias", None)
        per_head = rest.pop("alibi_slopes", None), rest.pop("sinks", None)
        state = LinearState(rest.pop("kv"), rest.pop("k_sum")) if "kv" in rest else None
        return Inputs(*self.qkv, *masks, self.sparse, self.seqlens, *per_head, state, rest)

    def operands(self) -> dict[str, Tensor]:
        return {"query": self.query, "key": self.key, "value": self.value, **self.optional()}

    def map(self, function: Callable[[Operand, Tensor], Tensor]) -> "Inputs":
        """Each operand replaced by `function(its row, it)`."""
        found = {name: function(operand(name), x) for name, x in self.operands().items()}
        qkv = found.pop("query"), found.pop("key"), found.pop("value")
        return self.with_qkv(*qkv).with_optional(found)

    def slice(self, **kept: range) -> "Inputs":
        """The part with these `batch` entries, query `heads`, `q_len` rows and `kv_len` keys."""
        cuts_rows = "q_len" in kept or "kv_len" in kept
        if (self.seqlens and (cuts_rows or "batch" in kept)) or (self.sparse and cuts_rows):
            raise NotImplementedError(f"seqlens or a block layout cannot be cut by {set(kept)}")
        batch = kept.get("batch", range(self.query.shape[0]))
        heads = kept.get("heads", range(self.query.shape[1]))
        group = self.query.shape[1] // max(self.key.shape[1], 1)

        def part(row: Operand, x: Tensor) -> Tensor:
            for dim, name in enumerate(row.order()):
                rows = kept.get({"sequences": "batch", "kv_heads": "heads"}.get(name, name))
                if name == "value_heads" and "heads" in kept:
                    if (each := x.shape[dim] // max(self.key.shape[1], 1)) > 1:  # a gated call
                        rows = range(heads.start * each, heads.stop * each)
                    else:
                        rows, name = heads, "kv_heads"
                if rows is None or (row.broadcasts and x.shape[dim] == 1):
                    continue
                if name == "kv_heads":
                    x = regrouped(part_of(x, dim, kv_heads_of(rows, group)), dim, rows, group)
                else:
                    x = part_of(x, dim, rows)
            return x

        return self.map(part)._replace(
            sparse=self.sparse and sparse_part(self.sparse, batch, heads)
        )


class Outputs(NamedTuple):
    """What a backend computed; or, passed to `backward`, the gradients of those."""

    output: Tensor  # (batch, heads, q_len, value_dim)
    # (batch, heads, q_len), float32 or float64. Needed when the call asks for it, and kept for
    # `backward` either way. A linear backend may put any statistic of that shape here.
    lse: Tensor | None = None
    state: LinearState | Tensor | None = None  # a gated call's is one float32 or float64 tensor
    # Whatever else `backward` would like back. Compiled graphs drop it, unless there is dropout.
    saved: tuple[Tensor | None, ...] = ()


class Gradients(NamedTuple):
    """The gradients of a call's inputs, each shaped as its input."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    state: LinearState | None = None
    extras: Mapping[str, Tensor] = {}

    def by_name(self) -> dict[str, Tensor]:
        """As `Inputs.operands` names them."""
        found = {
            name: x for name, x in zip(self._fields, self, strict=True) if isinstance(x, Tensor)
        }
        return {**found, **(self.state._asdict() if self.state else {}), **self.extras}


Runner = Callable[[Inputs], Outputs]


class Backend(abc.ABC):
    """One way to compute attention. Subclass it, and decorate the class with `register`."""

    name: str
    requires: Sequence[Requirement] = ()
    features: Set[Feature] = frozenset()
    starts_slowly = False  # whether a first call costs a second or more, to compile or import
    plans_per_shape = False  # whether each new exact shape costs tens of milliseconds
    asserts_lengths = False  # whether its kernels check the values of `seqlens` and gates
    sdpa_kernel: str | None = None  # the `SDPBackend` that it runs, or "any" for torch's own choice

    @abc.abstractmethod
    def run(self, call: Call, inputs: Inputs) -> Outputs:
        """Compute the call, differentiably if `Feature.BACKWARD` is listed."""

    def reads_latent(self, call: Call) -> bool:
        """Whether other code runs if the value is `key[..., :value_dim]`. It is checked too."""
        return False

    def further_checks(self, call: Call, machine: Machine) -> Sequence[Call]:
        """Optional. Small calls that reach code which only a large one of this kind would."""
        return ()

    def compile_ahead(self, call: Call, inputs: Inputs) -> Sequence[Future[Any]]:
        """Optional. Start to compile the call's forward kernels, and return what is under way."""
        return ()

    def load(self) -> None:  # noqa: B027
        """Optional. Import the kernel library: `doctor` calls this where it cannot call `run`."""

    def prepare(self, call: Call) -> Runner:
        """Bind `run` to a call. The result is kept, so work done here is done once."""
        return functools.partial(self.run, call)

    def backward(self, call: Call, inputs: Inputs, outputs: Outputs, grads: Outputs) -> Gradients:
        """Optional. Without it, compiled graphs rerun `run` with the same seed."""
        raise NotImplementedError

    def has_backward(self, call: Call) -> bool:
        """Whether `backward` serves this call."""
        return type(self).backward is not Backend.backward

    def estimate(self, call: Call, machine: Machine) -> float:
        """Seconds that the call should take. It decides who is worth measuring."""
        return roofline.seconds(call, machine)

    def rejections(self, call: Call, machine: Machine) -> tuple[Rejection, ...]:
        """Every reason why this backend cannot serve the call."""
        reasons = [found for need in self.requires if (found := need.check(call, machine))]
        reasons += (
            Rejection("feature", f"a call without {feature}", feature.value)
            for feature in sorted(call.features - self.features)
        )
        return tuple(reasons)

    def serves(self, call: Call, machine: Machine) -> bool:
        """Whether `rejections` is empty, found quickly."""
        if not call.features <= self.features:
            return False
        return not any(need.check(call, machine) for need in self.requires)
