"""`Decision`: what was chosen for a call, and why nothing else was."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from attn_dispatch.contract.call import Call, dtype_name
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.requirements import Rejection

Because = Literal["forced", "rule", "measured", "estimated"]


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
        call = {field.name: _plain(getattr(self.call, field.name)) for field in fields(self.call)}
        return {
            "chosen": self.chosen,
            "because": self.because,
            "note": self.note,
            "eligible": dict(self.eligible),
            "measured": sorted(self.measured),
            "rejected": {
                name: [asdict(reason) for reason in reasons]
                for name, reasons in self.rejected.items()
            },
            "call": call,
            "machine": self.machine.name,
        }

    def __str__(self) -> str:
        note = f"; {self.note}" if self.note else ""
        lines = [f"{self.call} on {self.machine.name}"]
        lines.append(f"chose {self.chosen or 'nothing'} ({self.because}{note})")
        width = max(map(len, [*self.eligible, *self.rejected]))
        for name, seconds in self.eligible.items():
            status = "chosen" if name == self.chosen else "eligible"
            basis = "measured" if name in self.measured else "estimated"
            lines.append(f"  {name:{width}}  {status:8}  {seconds * 1e3:.3f} ms {basis}")
        for name, reasons in self.rejected.items():
            lines.append(f"  {name:{width}}  rejected  {reasons[0]}")
            lines += (f"  {'':{width}}            {reason}" for reason in reasons[1:])
        return "\n".join(lines)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, frozenset):
        return sorted(map(str, value))
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "__dataclass_fields__"):
        return {name: _plain(item) for name, item in vars(value).items()}
    return dtype_name(value)
