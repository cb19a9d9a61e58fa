"""What a run records, and its file: one JSON object a line. Times are seconds."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from attn_dispatch.bench.workloads import Case, UsageError, parse, select_cases

ATTENTION = "attention"
SDPA = "sdpa"
Kind = Literal["attention", "backend", "peer"]
Status = Literal["ok", "wrong", "failed", "skipped", "unsupported"]
Clock = Literal["wall", "kernel"]


class Ceilings(BaseModel):
    copy_bandwidth: float  # bytes read plus bytes written, a second
    matmul: dict[str, float]  # operations a second, by dtype


class Setup(BaseModel):
    """The machine that the results after it come from."""

    record: Literal["setup"] = "setup"
    started: str
    device: str
    versions: dict[str, str]
    ceilings: Ceilings


class Timing(BaseModel):
    contender: str
    kind: Kind
    status: Status = "ok"
    note: str | None = None
    wall: float | None = None
    spread: float | None = None  # the wall samples' interquartile range, over their median
    kernel: float | None = None
    peak_bytes: int | None = None
    error: float | None = None

    def on(self, clock: Clock) -> float | None:
        """Its time, if it may be ranked."""
        return getattr(self, clock) if self.status == "ok" else None


class Result(BaseModel):
    """One case in one mode."""

    record: Literal["result"] = "result"
    case: str
    group: str
    in_suite: bool
    spec: dict[str, Any]
    mode: str
    note: str | None = None  # why nothing was timed
    failed: bool = False
    floor: float | None = None
    chosen: str | None = None  # the backend that attention() ran
    chosen_untuned: str | None = None  # the one that estimates alone would choose
    timings: list[Timing] = []

    @classmethod
    def of(cls, case: Case, mode: str, **fields: Any) -> "Result":
        spec = case.spec.model_dump(mode="json", exclude_defaults=True)
        fields |= {"case": case.name, "group": case.group, "in_suite": case.in_suite}
        return cls(spec=spec, mode=mode, **fields)

    def seconds(self, contender: str | None, clock: Clock) -> float | None:
        return next((t.on(clock) for t in self.timings if t.contender == contender), None)

    def best(self, kind: Kind, clock: Clock) -> Timing | None:
        ranked = [t for t in self.timings if t.kind == kind and t.on(clock)]
        return min(ranked, key=lambda timing: timing.on(clock) or 0, default=None)

    @property
    def at_fault(self) -> bool:
        """Whether the case, or a contender of ours, failed or gave a wrong result."""
        ours = (timing for timing in self.timings if timing.kind != "peer")
        return self.failed or any(timing.status in ("wrong", "failed") for timing in ours)


Record = Setup | Result
_RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="record")])


def read(paths: Iterable[Path]) -> list[Record]:
    """The records of earlier runs. A later result replaces an earlier one of its case and mode."""
    records: dict[object, Record] = {}
    for path in paths:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                record = _RECORD.validate_json(line)
            except ValidationError as error:
                cause = error.errors()[0]["msg"]
                raise UsageError(f"{path}:{number}: not a line of `bench --out`: {cause}") from None
            key = (record.case, record.mode) if isinstance(record, Result) else (path, number)
            records.pop(key, None)
            records[key] = record
    return list(records.values())


def select(
    records: Sequence[Record],
    names: Sequence[str],
    groups: Sequence[str],
    modes: Sequence[str],
    contenders: Sequence[str] | None,
) -> list[Record]:
    """Narrow saved records down as the same options would have narrowed the run."""
    timed = [record for record in records if isinstance(record, Result)]
    cases = {r.case: Case(r.case, r.group, parse(r.spec, r.case), r.in_suite) for r in timed}
    chosen = {case.name for case in select_cases(list(cases.values()), names, groups)}
    kept: list[Record] = [record for record in records if isinstance(record, Setup)]
    for result in timed:
        if result.case in chosen and result.mode in modes:
            timings = [t for t in result.timings if contenders is None or t.contender in contenders]
            kept.append(result.model_copy(update={"timings": timings}))
    return kept
