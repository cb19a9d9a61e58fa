"""`Report`: a program's attention calls, what served them, and what could be faster."""

import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from attn_dispatch.contract.call import Call
from attn_dispatch.contract.locks import ForkSafeLock
from attn_dispatch.contract.roofline import all_pairs
from attn_dispatch.dispatch.buckets import bucket_of, kind_of
from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.reporting.advice import hints, seconds_gained

lock = ForkSafeLock()
REMEMBERED_DECISIONS = 4096


@dataclass
class Row:
    """Calls that one backend served, and that differ at most in sizes within a bucket."""

    first: Decision
    costliest: Call
    spans: list[tuple[int, int]]  # the least and the greatest batch, q_len and kv_len
    count: int = 0

    def widen(self, call: Call, spans: list[tuple[int, int]]) -> None:
        self.costliest = max(self.costliest, call, key=all_pairs)
        pairs = zip(self.spans, spans, strict=True)
        self.spans = [(min(old[0], new[0]), max(old[1], new[1])) for old, new in pairs]

    def __str__(self) -> str:
        spans = (low if low == high else f"{low}..{high}" for low, high in self.spans)
        return self.first.call.text(*spans)

    def to_dict(self) -> dict[str, Any]:
        gained = seconds_gained(self.first)
        return {
            "call": str(self),
            "count": self.count,
            "backend": self.first.chosen,
            "because": self.first.because,
            "seconds_gained": None if gained is None else gained * self.count,
            "hints": hints(self.first),
        }


class Report:
    """Attention calls, summed up. `print` shows it as a table."""

    def __init__(self, decisions: Iterable[Decision] = ()) -> None:
        self._rows: dict[Hashable, Row] = {}
        # A repeated call brings the same object. Holding it keeps its id from being reused.
        self._seen: dict[int, tuple[Decision, Row]] = {}
        for decision in decisions:
            self.append(decision)

    def __bool__(self) -> bool:
        return bool(self._rows)

    def append(self, decision: Decision) -> None:
        with lock.current:
            self._count(decision)

    def add(self, other: Row) -> None:
        """Take in a row of another report."""
        row = self._row_like(other.first)
        row.widen(other.costliest, other.spans)
        row.count += other.count

    def _count(self, decision: Decision) -> Row:
        if id(decision) not in self._seen:
            call, row = decision.call, self._row_like(decision)
            row.widen(call, [(size, size) for size in (call.batch, call.q_len, call.kv_len)])
            if len(self._seen) >= REMEMBERED_DECISIONS:
                self._seen.clear()
            self._seen[id(decision)] = decision, row
        row = self._seen[id(decision)][1]
        row.count += 1
        return row

    def _row_like(self, decision: Decision) -> Row:
        call = decision.call
        key = (call.device, bucket_of(call, kind_of(call)), decision.chosen, decision.because)
        return self._rows.setdefault(key, Row(decision, call, [(sys.maxsize, 0)] * 3))

    def _sorted_rows(self) -> list[Row]:
        with lock.current:
            return sorted(self._rows.values(), key=lambda row: (-row.count, str(row)))

    def to_dict(self) -> dict[str, Any]:
        """The same, ready for `json.dumps`."""
        return {"calls": [row.to_dict() for row in self._sorted_rows()]}

    def save_workloads(self, path: str | PathLike[str]) -> None:
        """Write the calls as a workloads file, for `attn-dispatch tune` and `bench`."""
        from attn_dispatch.reporting.saving import workloads_text  # imports bench

        calls = [(str(row), row.costliest) for row in self._sorted_rows()]
        Path(path).write_text(workloads_text(calls), encoding="utf-8")

    def __str__(self) -> str:
        rows = self.to_dict()["calls"]
        if not rows:
            return "No attention calls reached attn-dispatch."
        table = [("count", "backend", "gain over SDPA", "call")]
        for row in rows:
            gained = row["seconds_gained"]
            gain = "not measured" if gained is None else f"{gained * 1e3:.2f} ms"
            table.append(
                (str(row["count"]), f"{row['backend']} ({row['because']})", gain, row["call"])
            )
            table += (("", "", "", f"- {hint}") for hint in row["hints"])
        first, second, third = (max(len(line[column]) for line in table) for column in range(3))
        return "\n".join(f"{a:>{first}}  {b:{second}}  {c:>{third}}  {d}" for a, b, c, d in table)
