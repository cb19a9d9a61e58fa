"""Capability predicates: pure functions of a `Call` and a `Machine`."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from attn_dispatch.contract.call import Call, Feature, dtype_name
from attn_dispatch.contract.machine import Machine, installed, parse_version


@dataclass(frozen=True)
class Rejection:
    """One reason why a backend cannot serve a call."""

    code: str
    need: str
    got: str
    fix: str | None = None

    def __str__(self) -> str:
        fix = f" (fix: {self.fix})" if self.fix else ""
        return f"{self.code}: needs {self.need}, got {self.got}{fix}"


class Requirement(abc.ABC):
    """Something a backend needs. Its `str` says what, for the support table."""

    @abc.abstractmethod
    def check(self, call: Call, machine: Machine) -> Rejection | None:
        """Return None when it is met."""


@dataclass(frozen=True)
class _Range:
    min: int | None = None
    max: int | None = None
    multiple_of: int = 1

    def _admits(self, value: int) -> bool:
        return (
            (self.min is None or value >= self.min)
            and (self.max is None or value <= self.max)
            and value % self.multiple_of == 0
        )

    def _span(self, unit: str = "") -> str:
        low, high = f"{unit}{self.min}", f"{unit}{self.max}"
        if self.min is None:
            span = "any" if self.max is None else f"at most {high}"
        elif self.max is None:
            span = f"at least {low}"
        else:
            span = low if low == high else f"{low} to {high}"
        return span if self.multiple_of == 1 else f"{span}, a multiple of {self.multiple_of}"


class Sm(_Range, Requirement):
    """An NVIDIA GPU with a compute capability in this range."""

    def check(self, call: Call, machine: Machine) -> Rejection | None:
        if machine.sm is None:
            return Rejection("device", "an NVIDIA GPU", machine.platform)
        return None if self._admits(machine.sm) else Rejection("sm", str(self), f"sm{machine.sm}")

    def __str__(self) -> str:
        return self._span("sm")


@dataclass(frozen=True)
class SeqLen(_Range, Requirement):
    """Lengths in this range: both, or with `of="q"` or `of="kv"` that one alone.

    For packed sequences it is the longest one's length.
    """

    of: str | None = None

    def check(self, call: Call, machine: Machine) -> Rejection | None:
        lengths = (call.max_q, call.max_k) if call.seqlens else (call.q_len, call.kv_len)
        for side, length in zip(("q", "kv"), lengths, strict=True):
            if self.of in (None, side) and not self._admits(length):
                return Rejection("seqlen", str(self), f"{side}_len {length}")
        return None

    def __str__(self) -> str:
        return f"{f'{self.of}_len' if self.of else 'lengths'} {self._span()}"


class HeadDim(_Range, Requirement):
    """Key and value head dims in this range."""

    def check(self, call: Call, machine: Machine) -> Rejection | None:
        for dim in (call.head_dim, call.value_dim):
            if not self._admits(dim):
                return Rejection("head_dim", str(self), str(dim))
        return None

    def __str__(self) -> str:
        return f"head dim {self._span()}"


@dataclass(frozen=True)
class Rule(Requirement):
    """Any other limit. `offence` returns the offending value in words, or nothing."""

    code: str
    need: str
    offence: Callable[[Call, Machine], object]
    fix: str | None = None

    def check(self, call: Call, machine: Machine) -> Rejection | None:
        got = self.offence(call, machine)
        return Rejection(self.code, self.need, str(got), self.fix) if got else None

    def __str__(self) -> str:
        return self.need


class DTypes(Rule):
    """One of these dtypes."""

    def __init__(self, *dtypes: torch.dtype) -> None:
        need = " or ".join(map(dtype_name, dtypes))
        super().__init__("dtype", need, lambda c, _: c.dtype not in dtypes and dtype_name(c.dtype))


class Devices(Rule):
    """One of these kinds of device: "cuda" is NVIDIA's, and AMD's is "rocm"."""

    def __init__(self, *platforms: str) -> None:
        need = " or ".join(platforms)
        super().__init__("device", need, lambda _, m: m.platform not in platforms and m.platform)


class Needs(Rule):
    """The call must have this feature: the backend serves nothing else."""

    def __init__(self, feature: Feature) -> None:
        def offence(call: Call, _: Machine) -> object:
            return feature not in call.features and f"a {call.kind} call"

        super().__init__("feature", f"a {feature} call", offence)


def pip_install(packages: str, upgrade: bool = False) -> str:
    """A command that leaves torch as it is: else pip may replace it, and break what is built on it.

    Triton is never named, since each torch is made for one release of it, and asks for that.
    """
    pin = f"torch=={installed('torch') or torch.__version__}"
    if packages in ("torch", "triton"):
        return f"pip install {pin}"
    return f"pip install {'-U ' * upgrade}{packages} {pin}"


@dataclass(frozen=True)
class Installed(Requirement):
    """A distribution, by its name on PyPI. Its version also keys the stored measurements."""

    distribution: str
    min: str | None = None

    def check(self, call: Call, machine: Machine) -> Rejection | None:
        name = self.distribution
        version = installed(name)
        if version is None:
            return Rejection("unavailable", str(self), "not installed", pip_install(name))
        if self.min and parse_version(version) < parse_version(self.min):
            return Rejection("version", str(self), version, pip_install(name, upgrade=True))
        return None

    def __str__(self) -> str:
        return self.distribution + (f" {self.min} or newer" if self.min else "")


def packages(requires: Sequence[Requirement]) -> dict[str, str | None]:
    """The distributions that are required, each with its installed version."""
    return {n.distribution: installed(n.distribution) for n in requires if isinstance(n, Installed)}


BF16_NEEDS_SM80 = Rule(
    "dtype",
    "sm80 or newer for bfloat16",
    lambda call, machine: (
        call.dtype == torch.bfloat16 and machine.sm and machine.sm < 80 and f"sm{machine.sm}"
    ),
    fix="use float16",
)
