"""Who takes part: attention(), each backend through it, and the peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller

import torch
from torch.nn.attention import SDPBackend

from attn_dispatch.bench.peers import flash, flex, gated, linear, picked, sdpa
from attn_dispatch.bench.problem import Entry, Problem, UnsupportedError
from attn_dispatch.bench.results import ATTENTION, SDPA, Kind, Status
from attn_dispatch.bench.twins import TWINS, twin
from attn_dispatch.bench.workloads import UsageError, matching
from attn_dispatch.contract import registry
from attn_dispatch.contract.machine import installed
from attn_dispatch.contract.requirements import packages
from attn_dispatch.dispatch.decision import Decision

SDPA_NO_CUDNN, EAGER = "sdpa_no_cudnn", "eager"
FLEX, FLEX_BLOCK, FLEX_FLASH = "flex", "flex_block", "flex_flash"
NSA, GATHER = "fla_nsa", "gather"
OPTIONAL_PACKAGES = ("flash-attn", "flash-attn-4", "xformers", "fla-core")
HOPELESS_SECONDS, HOPELESS_RATIO = 0.02, 20
ALWAYS_HOPELESS = 5.0  # seconds, for any backend but the likeliest

Build = Callable[[Problem], Entry]


@dataclass(frozen=True)
class Contender:
    name: str
    build: Build
    kind: Kind = "peer"
    package: str | None = None  # one of OPTIONAL_PACKAGES
    needs_cuda: bool = True
    compiles: bool = True  # whether its first call is worth making ahead, in parallel
    on_request: bool = False  # it takes part only when named in full
    slow_on_cpu: bool = False  # there, likewise
    build_gated: Build | None = None  # a peer without it sits out the gated cases

    def enter(self, problem: Problem) -> Entry:
        if self.needs_cuda and problem.device.type != "cuda":
            raise UnsupportedError("runs on CUDA only")
        if self.package and not installed(self.package):
            raise UnsupportedError(f"{self.package} is not installed")
        if self.kind != "peer" or not problem.spec.gated:
            return self.build(problem)
        if self.build_gated is None:
            raise UnsupportedError("has no gates")
        return self.build_gated(problem)


def _sdpa_kernel(name: str, backend: SDPBackend) -> Contender:
    plans = backend == SDPBackend.CUDNN_ATTENTION
    return Contender(name, partial(sdpa.kernel, backend=backend), compiles=plans)


def _fla(name: str, build_gated: Build, function: str | None = None) -> Contender:
    build = partial(linear.fla, function=function) if function else _gated_only
    return Contender(f"fla_{name}", build, package="fla-core", build_gated=build_gated)


def _gated_only(problem: Problem) -> Entry:
    raise UnsupportedError("takes part in gated cases only")


def _models_only(problem: Problem) -> Entry:
    raise UnsupportedError("takes part in model cases only")


PEERS = (
    Contender(SDPA, sdpa.default, needs_cuda=False, compiles=False),
    _sdpa_kernel("sdpa_cudnn", SDPBackend.CUDNN_ATTENTION),
    _sdpa_kernel("sdpa_flash", SDPBackend.FLASH_ATTENTION),
    _sdpa_kernel("sdpa_efficient", SDPBackend.EFFICIENT_ATTENTION),
    Contender(SDPA_NO_CUDNN, _models_only, compiles=False),
    Contender(EAGER, _models_only, needs_cuda=False, compiles=False),
    Contender("aten_flash", flash.torch_operator, compiles=False),
    Contender("matmuls", sdpa.matmuls, needs_cuda=False, compiles=False),
    Contender(FLEX, flex.default, needs_cuda=False, slow_on_cpu=True),
    Contender(FLEX_FLASH, flex.flash, package="flash-attn-4"),
    Contender(FLEX_BLOCK, flex.at_layout_block),
    Contender("flex_block_w1", partial(flex.at_layout_block, warps=1)),
    Contender("flex_block_w2", partial(flex.at_layout_block, warps=2)),
    Contender(
        "flex_autotuned", partial(flex.default, mode="max-autotune-no-cudagraphs"), on_request=True
    ),
    *(Contender(f"chunks_{n}", partial(linear.compiled_chunks, chunk=n)) for n in (64, 128, 256)),
    Contender("fa4", flash.flash_attn4, package="flash-attn-4"),
    Contender("xformers_mea", flash.xformers, package="xformers"),
    _fla("chunk", gated.chunks, "chunk_linear_attn"),
    _fla("fused_chunk", partial(gated.chunks, fused=True), "fused_chunk_linear_attn"),
    _fla("chunk_saving", partial(gated.chunks, saving=True)),
    _fla("recurrent", gated.recurrent),
    _fla("recurrent_v_first", partial(gated.recurrent, value_first=True)),
    Contender(NSA, picked.nsa, package="fla-core"),
    Contender(GATHER, picked.gather, needs_cuda=False, compiles=False),
)


def _backend(name: str) -> Contender:
    build = methodcaller("dispatched", backend=name)
    needs = packages(registry.backends()[name].requires)
    package = next((need for need in needs if need in OPTIONAL_PACKAGES), None)
    compiles = name != registry.REFERENCE
    return Contender(name, build, "backend", package, needs_cuda=False, compiles=compiles)


def everyone() -> dict[str, Contender]:
    # attention() measures at its first call, which must not happen beside other processes.
    build = methodcaller("dispatched")
    first = Contender(ATTENTION, build, "attention", needs_cuda=False, compiles=False)
    twins = (replace(first, name=n, build=partial(twin, name=n), kind="twin") for n in TWINS)
    ours = map(_backend, registry.backends())
    return {contender.name: contender for contender in (first, *twins, *ours, *PEERS)}


@dataclass(frozen=True)
class Lineup:
    """The contenders of a run. Those `named` in full are timed however slow they look."""

    names: tuple[str, ...]
    named: frozenset[str] = frozenset()

    def contenders(self) -> list[Contender]:
        return [contender for name, contender in everyone().items() if name in self.names]

    def backend_excuses(self, decision: Decision) -> dict[str, tuple[Status, str]]:
        """The status and the reason of each backend that sits this call out."""
        excuses: dict[str, tuple[Status, str]] = {
            name: ("unsupported", "; ".join(map(str, reasons)))
            for name, reasons in decision.rejected.items()
        }
        fastest = min(decision.eligible.values(), default=torch.inf)
        limit = min(max(HOPELESS_SECONDS, HOPELESS_RATIO * fastest), ALWAYS_HOPELESS)
        for name, seconds in decision.eligible.items():
            if name not in self.named and name != decision.chosen and seconds > limit:
                excuses[name] = ("skipped", f"expected to take {seconds * 1e3:.0f} ms")
        return excuses


def choose_lineup(only: Sequence[str], without: Sequence[str]) -> Lineup:
    """Each word is a name, a shell-style pattern, `twins`, `backends` or `peers`."""
    known = everyone()
    kinds = ("twin", "backend", "peer")
    sets = {f"{kind}s": [name for name in known if known[name].kind == kind] for kind in kinds}

    def expand(words: Sequence[str]) -> list[str]:
        found = matching("contender", words, [*known, *sets])
        return [name for match in found for name in sets.get(match, [match])]

    only, without = ([registry.normalise(word) for word in words] for words in (only, without))
    named = frozenset(only)
    wanted = set(expand(only or ["*"])) - set(expand(without))
    names = tuple(n for n in known if n in wanted and (n in named or not known[n].on_request))
    if not names:
        raise UsageError("no contender is left to time")
    return Lineup(names, named)
