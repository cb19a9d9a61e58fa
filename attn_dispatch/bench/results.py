"""What a run records, and its file: one JSON object a line. Times are seconds."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, computed_field

from attn_dispatch.bench.workloads import Case, UsageError, parse, select_cases

ATTENTION = "attention"
SDPA = "sdpa"
Kind = Literal["attention", "twin", "backend", "peer"]
Status = Literal["ok", "wrong", "failed", "skipped", "unsupported"]
Clock = Literal["wall", "kernel"]
CLOCKS: tuple[Clock, ...] = ("wall", "kernel")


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
    optional: bool = False  # it needs one of the optional packages
    status: Status = "ok"
    note: str | None = None
    wall: float | None = None
    spread: float | None = None  # the wall samples' interquartile range, over their median
    kernel: float | None = None
    peak_bytes: int | None = None
    error: float | None = None  # of the tensor that came nearest to its limit
    errors: dict[str, float] = {}  # of each tensor that was checked
    estimate: float | None = None  # what a backend expected its wall time to be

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
    operations: float | None = None  # of the live work
    memory_bound: bool = False  # whether bytes set the floor, not operations
    held_bytes: int | None = None  # of query, key and value, or of a model's weights
    ranking: list[str] = []  # the backends, as attention() ranked them
    timings: list[Timing] = []

    @classmethod
    def of(cls, case: Case, mode: str, **fields: Any) -> "Result":
        spec = case.spec.model_dump(mode="json", exclude_defaults=True)
        fields |= {"case": case.name, "group": case.group, "in_suite": case.in_suite}
        return cls(spec=spec, mode=mode, **fields)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def chosen(self) -> str | None:
        """The backend that attention() ran."""
        return next(iter(self.ranking), None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def chosen_untuned(self) -> str | None:
        """The backend that estimates alone would choose."""
        estimates = {t.contender: t.estimate for t in self.timings if t.estimate}
        return min(sorted(estimates), key=estimates.__getitem__, default=None)

    def timing(self, contender: str | None) -> Timing | None:
        return next((timing for timing in self.timings if timing.contender == contender), None)

    def seconds(self, contender: str | None, clock: Clock) -> float | None:
        timing = self.timing(contender)
        return timing.on(clock) if timing else None

    def without_optional(self) -> "Result":
        """As if the optional packages were absent. Where attention() ran one of them, the
        figures of its next choice stand in for its own."""
        dropped = {timing.contender for timing in self.timings if timing.optional}
        ranking = [name for name in self.ranking if name not in dropped]
        timings = [timing for timing in self.timings if not timing.optional]
        if self.chosen in dropped:
            timings = [timing for timing in timings if timing.contender != ATTENTION]
            if ranking and (stand_in := self.timing(ranking[0])):
                role = {"contender": ATTENTION, "kind": "attention", "estimate": None}
                timings.insert(0, stand_in.model_copy(update=role))
        return self.model_copy(update={"ranking": ranking, "timings": timings})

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
