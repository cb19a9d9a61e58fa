"""Tensors that make a recorded call again. It holds their sizes and strides, and no values."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.api import attention
from attn_dispatch.bench.gated import GatedProblem
from attn_dispatch.bench.pattern import Pattern, random_lengths, seeded
from attn_dispatch.bench.problem import QKV, Arguments, Entry, Problem
from attn_dispatch.bench.workloads import UsageError
from attn_dispatch.contract.call import SCALES, Feature, Shape, operand
from attn_dispatch.dispatch.problem import operand_shapes, random_picks, seqlens_of
from attn_dispatch.options.block_sparse import BlockSparse
from attn_dispatch.options.grids import checked_shape
from attn_dispatch.options.linear import Gated, Linear, LinearState
from attn_dispatch.options.scaled import Scaled
from attn_dispatch.options.seqlens import SeqLens
from attn_dispatch.options.top_k import TopK


def problem_of(pattern: Pattern, training: bool) -> Problem:
    spec = pattern.spec
    kind = Recorded if spec.recorded else GatedProblem if spec.gated else Problem
    return kind(pattern, training)


class Recorded(Problem):
    def __init__(self, pattern: Pattern, training: bool) -> None:
        self.call = call = pattern.spec.call(pattern.device.type)
        super().__init__(pattern, training)
        is_in_place = Feature.IN_PLACE in call.features
        self._first_state = self.tensors["state"].clone() if is_in_place else None
        try:
            with self.modes():
                made = self.explain().call
        except (ValueError, TypeError) as error:
            raise UsageError(f"recorded: {error}") from None
        # An option that this file does not know must not go missing in silence.
        lost = [name for name, value in vars(call).items() if getattr(made, name) != value]
        lost = [name for name in lost if name not in ("features", "transformed")]
        if lost and training == call.training:
            raise UsageError(f"recorded: no call of this shape has this {', '.join(lost)}")

    def _tensors(self) -> dict[str, Tensor]:
        call, wide = self.call, torch.promote_types(self.call.dtype, torch.float32)
        keys = (call.batch, call.kv_heads, call.kv_len)
        if call.page_size:
            keys = (call.sequences * call.kv_len // call.page_size, call.kv_heads, call.page_size)
        queries = (call.batch, call.heads, call.q_len)
        values = (keys[0], call.value_heads, keys[2], call.value_dim)
        shapes = ((*queries, call.head_dim), (*keys, call.head_dim), values)
        found = dict(zip(QKV, map(self._strided, QKV, shapes, call.strides), strict=True))
        if call.bias_shape:
            found["bias"] = self.normal(*call.bias_shape).to(call.bias_dtype)
        for name, shape in operand_shapes(call).items():
            if name != "picks":
                dtype = getattr(call.gated, f"{name}_dtype", wide)
                found[name] = operand(name).sample(self.normal(*shape).to(wide)).to(dtype)
        return found

    def _narrow_dtype(self, name: str) -> torch.dtype | None:
        return {"k": self.call.key_dtype, "v": self.call.value_dtype}.get(name)

    def _learns(self, name: str) -> bool:
        if self._narrow_dtype(name):
            return False
        if name == "k_sum":  # which otherwise does not reach the output
            return bool(self.call.linear and self.call.linear.normalize)
        return name in QKV or operand(name).grad in self.call.features

    def _strided(self, name: str, shape: Shape, strides: Shape) -> Tensor:
        start = int(not self.call.aligned)
        last = start + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        storage = self.normal(last + 1)
        if self.call.linear:  # keeps the denominator away from 0
            storage.abs_().add_(0.1)
        if self.call.gated and name == "k":  # longer keys make the delta rule diverge
            storage.mul_(self.call.head_dim**-0.5)
        storage = storage.to(self._narrow_dtype(name) or storage.dtype)
        return storage.as_strided(shape, strides, start).detach()

    def arguments_from(self, tensors: dict[str, Tensor]) -> Arguments:
        call, linear = self.call, self.call.linear
        masks = (self._layout, self._picks, self._mask, tensors.get("bias"))
        parts = tuple(part for part in masks if part is not None)
        options: dict[str, Any] = {
            "attn_mask": parts[0] if len(parts) == 1 else parts or None,
            "dropout_p": call.dropout_p or None,
            "scale": None if linear or call.scale == call.head_dim**-0.5 else call.scale,
            "seqlens": self._seqlens,
            "return_lse": call.return_lse or None,
        }
        options |= {name: tensors[name] for name, _ in call.operands if not operand(name).argument}
        if linear:
            state = LinearState(tensors["kv"], tensors["k_sum"]) if linear.has_state else None
            options["linear"] = Linear(
                linear.feature_map, linear.normalize, linear.eps, state, linear.return_state
            )
        if gated := call.gated:
            options["enable_gqa"] = gated.group > 1 or None
            options["linear"] = Gated(
                tensors.get("decay"),
                tensors.get("beta"),
                l2norm=gated.l2norm,
                state=tensors.get("state"),
                return_state=gated.return_state,
                in_place=gated.in_place,
            )
        cache: dict[str, Any] = {
            name: Scaled(tensors[name].to(dtype), tensors[scale].float())
            for name, scale in zip(QKV[1:], SCALES, strict=True)
            if (dtype := self._narrow_dtype(name))
        }
        qkv, usual = super().arguments_from(tensors | cache)
        return qkv, usual | {name: value for name, value in options.items() if value is not None}

    def dispatched(self, **extra: Any) -> Entry:
        qkv, options = self.arguments
        if self._first_state is not None:  # the contender before has written over it
            self.tensors["state"].copy_(self._first_state)
        inputs = tuple(x for x in qkv if isinstance(x, Tensor))  # a Scaled has no gradient
        return Entry(partial(output_of, *qkv, **options, **extra), inputs, context=self.modes)

    @contextmanager
    def modes(self) -> Iterator[None]:
        matmul: Any = torch.backends.cuda.matmul
        with ExitStack() as stack:
            if self.call.deterministic and not torch.are_deterministic_algorithms_enabled():
                torch.use_deterministic_algorithms(True)
                stack.callback(torch.use_deterministic_algorithms, False)
            if self.call.allow_tf32:
                stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                matmul.fp32_precision = "tf32"
            yield

    @cached_property
    def _mask(self) -> Tensor | None:
        """Padding, and causal too where it is square."""
        if not (shape := self.call.mask_shape):
            return None
        keys = self.pattern.indices(shape[3])
        seen = keys < random_lengths(shape[0], shape[3], self.device).view(-1, 1, 1, 1)
        seen = seen & (keys <= keys[:, None]) if shape[2] == shape[3] else seen
        return seen.expand(shape).contiguous()

    @cached_property
    def _layout(self) -> BlockSparse | None:
        call = self.call
        if not call.block:
            return None
        grid = (call.heads, -(-call.q_len // call.block), -(-call.kv_len // call.block))
        live = call.density * math.prod(grid)
        shape = checked_shape((1 if math.isclose(live, round(live)) else call.batch, *grid))
        order = torch.randperm(math.prod(shape), generator=seeded(), dtype=torch.int32)
        layout = order.view(shape) < round(live * shape[0])
        return BlockSparse(layout.to(self.device) if call.layout_on_gpu else layout, call.block)

    @cached_property
    def _picks(self) -> TopK | None:
        if (shape := operand_shapes(self.call).get("picks")) is None:
            return None
        if self.call.pick_block < 1:
            raise UsageError("recorded: picks need a pick_block of at least 1")
        return TopK(random_picks(self.call, shape, seeded()).to(self.device), self.call.pick_block)

    @cached_property
    def _seqlens(self) -> SeqLens | None:
        if self.call.seqlens is None:
            return None
        lengths = random_lengths(self.call.sequences, self.call.kv_len, self.device)
        return seqlens_of(self.call, lengths, partial(torch.randperm, generator=seeded()))


def output_of(*tensors: Any, **options: Any) -> Tensor:
    """attention(), less an LSE or a state."""
    found: Any = attention(*tensors, **options)
    output: Tensor = found[0] if isinstance(found, tuple) else found
    return output
