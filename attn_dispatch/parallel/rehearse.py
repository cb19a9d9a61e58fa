"""`python -m attn_dispatch.parallel.rehearse`: what a ring costs beside one call, on one device."""

import contextlib
import enum
import statistics
import time
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from attn_dispatch.api import attention
from attn_dispatch.contract.call import dtype_name
from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.dispatch.listeners import listening
from attn_dispatch.dispatch.measure import sample, synchronize
from attn_dispatch.errors import ConfigError, NoBackendError
from attn_dispatch.parallel import ring
from attn_dispatch.parallel.lockstep import LocalRing, Watch
from attn_dispatch.parallel.partials import Merged
from attn_dispatch.parallel.peers import Steps, T

MOST_RANKS = 256
WORST_DIFFERENCE = 0.02  # of the norm; bfloat16's rounding stays far below


class Rehearsal:
    """A single call and its ring, on the same random inputs."""

    def __init__(self, tensors: list[Tensor], ranks: int, backward: bool, **options: Any) -> None:
        self._tensors = [x.detach().requires_grad_(backward) for x in tensors]
        self._options, self._device = options, tensors[0].device
        self._ring = LocalRing(tensors[0], tensors[1], tensors[2], ranks, **options)
        self._grad = torch.randn_like(tensors[0]) if backward else None
        self._grads: list[Tensor] = []
        if self._grad is not None:
            self._grads = [self._ring.job.queries.shard(self._grad, 2, r) for r in range(ranks)]

    def single(self) -> list[Tensor]:
        """The output, then any gradients."""
        query, key, value = self._tensors
        output = attention(query, key, value, **self._options)
        grads = () if self._grad is None else torch.autograd.grad(output, self._tensors, self._grad)
        return [output.detach(), *grads]

    def ring(self, watch: Watch = contextlib.nullcontext) -> list[list[Tensor]]:
        """The same for each rank."""
        results = self._ring.forward(watch)
        if self._grad is None:
            return [[output] for output, _ in results]
        merged = [Merged(*own, grad, None) for own, grad in zip(results, self._grads, strict=True)]
        pairs = zip(merged, self._ring.backward(merged, watch), strict=True)
        return [[own.output, *found[:3]] for own, found in pairs]

    def check(self) -> str:
        """Run both once, which also chooses their backends, and compare the results."""
        with listening(list[Decision]()) as whole:
            expected = self.single()
        with listening(list[Decision]()) as pieces:
            found = self.ring()
        worst = 0.0
        for index, reference in enumerate(expected):
            ours = self._ring.job.queries.by_position(torch.cat([x[index] for x in found], 2), 2)
            norms = [x.norm(dtype=torch.float32) for x in (ours.sub_(reference), reference)]
            difference = float(norms[0] / norms[1])
            if not difference < WORST_DIFFERENCE:
                raise RuntimeError(f"the ring differs from the single call by {difference:.2g}")
            worst = max(worst, difference)
        names = ", ".join(sorted({str(decision.chosen) for decision in pieces}))
        return (
            f"the single call runs {whole[0].chosen} and the ring's forward steps {names}; "
            f"their results differ by {worst:.1e} of the norm"
        )

    def timings(self, repeats: int) -> Iterator[str]:
        """The two take turns, so that a card that slows as it warms slows both."""
        steps = (self.single, self.ring)
        samples = [[sample(step, 1, self._device) for step in steps] for _ in range(repeats)]
        single, rings = (statistics.median(column) for column in zip(*samples, strict=True))
        yield f"single call  {single * 1e3:9.1f} ms"
        yield f"all ranks    {rings * 1e3:9.1f} ms, {rings / single:.3f} times the single call"

    def balance(self) -> str:
        seconds = [0.0] * self._ring.job.ranks

        @contextlib.contextmanager
        def watch(rank: int) -> Iterator[None]:
            synchronize(self._device)
            start = time.perf_counter()
            yield
            synchronize(self._device)
            seconds[rank] += time.perf_counter() - start

        self.ring(watch)
        sent = ring.bytes_sent(self._ring.job) / 2**20
        return (
            f"one rank     {min(seconds) * 1e3:9.1f} to {max(seconds) * 1e3:.1f} ms, "
            f"and it sends at most {sent:,.0f} MiB in a forward pass"
        )

    def memory(self) -> int:
        """The peak bytes of the first rank, with its inputs. CUDA only."""
        inputs = [*self._ring.shards[0][:3], *self._grads[:1]]
        others = torch.cuda.memory_allocated() - sum(x.nbytes for x in inputs)
        torch.cuda.reset_peak_memory_stats()
        self.run_one_rank()
        return torch.cuda.max_memory_allocated() - others

    def run_one_rank(self) -> None:
        with torch.no_grad():
            results = _alone(self._ring.rank(0).forward())
            if self._grads:
                _alone(self._ring.rank(0).backward(Merged(*results, self._grads[0], None)))


def _alone(steps: Steps[T]) -> T:
    """Run one rank with no others. It holds what it would, but receives only zeros."""
    while True:
        try:
            transfer = next(steps)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        for message in transfer.receives:
            message.tensor.zero_()


class Precision(enum.StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


Count = Annotated[int, typer.Option(min=1)]


def main(
    length: Annotated[
        int | None, typer.Option(min=1, help="Tokens. Default: 131072, or 2048 with no GPU.")
    ] = None,
    ranks: Annotated[int, typer.Option(min=1, max=MOST_RANKS)] = 8,
    heads: Count = 32,
    kv_heads: Count = 8,
    head_dim: Count = 128,
    dtype: Precision = Precision.bfloat16,
    causal: bool = True,
    window: Annotated[int | None, typer.Option(min=0, help="Keys seen to the left.")] = None,
    backward: Annotated[bool, typer.Option(help="Time the backward pass too.")] = False,
    backend: Annotated[str | None, typer.Option(help="Force this one on both sides.")] = None,
    repeats: Count = 3,
) -> None:
    """Run every rank's steps and merges one after another, and time them against a single call.

    Transfers become copies on the device, so this measures all that a ring costs but its links.
    """
    if heads % kv_heads:
        raise typer.BadParameter(
            f"{kv_heads} does not divide {heads} heads", param_hint="--kv-heads"
        )
    on_gpu = torch.cuda.is_available()
    length = length or (2**17 if on_gpu else 2**11)
    kind = {"dtype": getattr(torch, dtype), "device": "cuda" if on_gpu else "cpu"}
    try:
        tensors = [torch.randn(1, n, length, head_dim, **kind) for n in (heads, kv_heads, kv_heads)]
        rehearsal = Rehearsal(
            tensors, ranks, backward, is_causal=causal, enable_gqa=True, backend=backend,
            window=None if window is None else (window, None),
        )  # fmt: skip
        print(
            f"{length:,} tokens on {ranks} ranks, {heads} heads over {kv_heads} of dim {head_dim}, "
            f"{dtype_name(tensors[0].dtype)}, {'with backward' if backward else 'forward'}, "
            f"on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}"
        )
        print(rehearsal.check())
        print(*rehearsal.timings(repeats), rehearsal.balance(), sep="\n")
        if on_gpu:
            print(f"its memory   {rehearsal.memory() / 2**20:9,.0f} MiB at the peak")
    except (ConfigError, NoBackendError, torch.OutOfMemoryError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    typer.run(main)
