"""`Decision`: what was chosen for a call, and why nothing else was."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from attn_dispatch.contract.call import Call, dtype_name
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.program import parse
from attn_dispatch.contract.requirements import Rejection

Because = Literal["forced", "rule", "measured", "estimated", "ready"]


@dataclass(frozen=True)
class Decision:
    """The outcome of choosing a backend. `print` shows it as a table."""

    chosen: str | None  # None when nothing allowed is eligible
    because: Because
    eligible: Mapping[str, float]  # seconds, fastest first
    rejected: Mapping[str, tuple[Rejection, ...]]
    measured: frozenset[str]  # whose seconds were measured; the rest are estimates
    call: Call
    machine: Machine
    note: str | None = None  # what forced the choice, or which rule matched

    def to_dict(self) -> dict[str, Any]:
        """The same, ready for `json.dumps`."""
        fields = asdict(self) | {"machine": self.machine.name}
        return dict(json.loads(json.dumps(fields, default=_plain)))

    def passed_over(self) -> dict[str, list[str]]:
        """The other backends, grouped by the first reason against each."""
        groups: dict[str, list[str]] = {}
        ranked = "ranked lower" if self.because in ("measured", "estimated") else "overridden"
        for name in self.eligible:
            if name != self.chosen:
                groups.setdefault(ranked, []).append(name)
        for name, (reason, *_) in self.rejected.items():
            why = reason.got if reason.code in ("disabled", "failed") else f"needs {reason.need}"
            groups.setdefault(why, []).append(name)
        return groups

    def beyond_pointwise(self) -> dict[str, tuple[str, ...]]:
        """The operations of `mask_mod` and of `score_mod` that are outside the pointwise set."""
        texts = {"mask_mod": self.call.mask_mod, "score_mod": self.call.score_mod}
        return {name: x for name, text in texts.items() if text and (x := parse(text).beyond)}

    def summary(self) -> str:
        """All in one line."""
        others = (f"{', '.join(names)}: {why}" for why, names in self.passed_over().items())
        return f"{self._verdict()} for {self.call} on {self.machine.name}. {'; '.join(others)}"

    def _verdict(self) -> str:
        note = f"; {self.note}" if self.note else ""
        return f"chose {self.chosen or 'nothing'} ({self.because}{note})"

    def __str__(self) -> str:
        lines = [f"{self.call} on {self.machine.name}", self._verdict()]
        for name, operations in self.beyond_pointwise().items():
            lines.append(f"{name} runs in plain PyTorch, since it uses {', '.join(operations)}")
        width = max(map(len, [*self.eligible, *self.rejected]))
        for name, seconds in self.eligible.items():
            status = "chosen" if name == self.chosen else "eligible"
            basis = "measured" if name in self.measured else "estimated"
            lines.append(f"  {name:{width}}  {status:8}  {seconds * 1e3:.3f} ms {basis}")
        for name, reasons in self.rejected.items():
            lines.append(f"  {name:{width}}  rejected  {reasons[0]}")
            lines += (f"  {'':{width}}            {reason}" for reason in reasons[1:])
        return "\n".join(lines)


def _plain(value: Any) -> object:
    return sorted(value) if isinstance(value, frozenset) else dtype_name(value)
