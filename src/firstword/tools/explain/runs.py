"""The requests of a server's log or of a load test, grouped by endpoint and level of load."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from firstword.errors import FirstwordError
from firstword.records.record import RequestRecord, read_entries
from firstword.records.summary import Target


@dataclass(frozen=True, slots=True)
class _Load:
    rate: float | None = None
    concurrency: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class _Start:
    """As much as is needed here of the line with which a load test opens a run."""

    TYPE: ClassVar[str] = "run"

    number: int
    endpoint: str
    load: _Load = _Load()
    target: Target = field(default_factory=Target)

    @property
    def name(self) -> str:
        if self.load.rate:
            return f"{self.endpoint}, {round(self.load.rate, 3):g} requests/s"
        at_once = self.load.concurrency
        return f"{self.endpoint}, {at_once} at a time" if at_once else self.endpoint


@dataclass(frozen=True, slots=True)
class LoggedRun:
    name: str
    target: Target = field(default_factory=Target)
    records: list[RequestRecord] = field(default_factory=list)


def read_runs(path: Path) -> list[LoggedRun]:
    runs: list[LoggedRun] = []
    by_number: dict[int | None, LoggedRun] = {}
    kinds: list[type[_Start | RequestRecord]] = [RequestRecord, _Start]
    for entry in read_entries(path, kinds):
        if isinstance(entry, _Start):
            runs.append(LoggedRun(entry.name, entry.target))
            by_number[entry.number] = runs[-1]
            continue
        if (number := entry.origin.run if entry.origin else None) not in by_number:
            runs.append(LoggedRun(path.name))
            by_number[number] = runs[-1]
        by_number[number].records.append(entry)
    if not any(run.records for run in runs):
        raise FirstwordError(f"{path} holds no requests.")
    return [run for run in runs if run.records]
