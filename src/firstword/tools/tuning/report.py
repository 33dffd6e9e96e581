"""Before and after, for the terminal, for programs and as a page."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from firstword.records.summary import span_s
from firstword.tools.bench.checks import Check
from firstword.tools.bench.output import page
from firstword.tools.bench.output.tables import Table, number, percent
from firstword.tools.bench.plan import Point
from firstword.tools.bench.results import Results, Run, RunEnd, RunStart
from firstword.tools.tuning.ab_test import Contender
from firstword.tools.tuning.goal import Goal, errors
from firstword.tools.tuning.tuners import TuningVerdict
from firstword.units import format_size


def contenders_of(verdict: TuningVerdict) -> list[Contender]:
    """Those that played every round."""
    rounds = len(verdict.current.rounds)
    return [c for c in (verdict.current, *verdict.changes) if 0 < len(c.rounds) == rounds]


def as_table(title: str, goal: Goal, contenders: Sequence[Contender]) -> Table:
    sides = [figures(goal, contender) for contender in contenders]
    shown = {
        "TTFT p50, ms": ("ttft_p50_ms", number),
        f"{goal.name}, ms": ("ttft_ms", number),
        f"TPOT p{max(goal.percentile, 90):g}, ms": ("tpot_ms", number),
        "On target": ("on_target", percent),
        "Requests": ("requests", str),
        "Errors": ("errors", str),
        "Memory": ("peak_bytes", format_size),
    }
    rows = [[name, *(write(side[key]) for side in sides)] for name, (key, write) in shown.items()]
    return Table(title, ["", *(contender.name for contender in contenders)], rows)


def figures(goal: Goal, contender: Contender) -> dict[str, Any]:
    if not (records := contender.records):
        return {"name": contender.name, "fault": contender.fault}
    return {
        "name": contender.name,
        "ttft_p50_ms": replace(goal, percentile=50).ttft_ms(records),
        "ttft_ms": goal.ttft_ms(records),
        "ttft_ms_by_round": list(map(goal.ttft_ms, contender.by_round)),
        "tpot_ms": goal.tpot_ms(records),
        "on_target": sum(map(goal.target.met_by, records)) / len(records),
        "requests": len(records),
        "errors": errors(records),
        "peak_bytes": contender.peak_bytes,
    }


def as_json(goal: Goal, verdict: TuningVerdict) -> dict[str, Any]:
    return {
        "engine": verdict.engine,
        "summary": verdict.summary,
        "changes": verdict.changes[verdict.winner] if verdict.winner else None,
        "command": verdict.command or None,
        "findings": verdict.findings,
        "current": figures(goal, verdict.current),
        "candidates": [
            figures(goal, each) | {"changes": changes, "gates": list(map(asdict, each.gates))}
            for each, changes in verdict.changes.items()
        ],
    }


def checks_of(verdict: TuningVerdict) -> list[Check]:
    return [
        Check(passed=gate.passed, sentence=f"{candidate.name}, {gate.name}: {gate.evidence}.")
        for candidate in verdict.changes
        for gate in candidate.gates
    ]


def as_html(
    goal: Goal,
    verdicts: Sequence[TuningVerdict],
    compared: Sequence[Contender],
    traffic: str,
    rate: float,
) -> str | None:
    """The load tester's page, if anything ran for real."""
    notes = tuple(f"{v.engine}: " * bool(compared) + line for v in verdicts for line in v.findings)
    start = RunStart(
        number=0,
        endpoint="",
        traffic=traffic,
        load=Point(rate=rate, arrivals="in rounds"),
        target=goal.target,
        notes=notes,
    )
    runs = [_run(start, c) for c in compared or contenders_of(verdicts[0]) if c.rounds]
    checks = [check for verdict in verdicts for check in checks_of(verdict)]
    summaries = [f"{verdict.engine}: " * bool(compared) + verdict.summary for verdict in verdicts]
    return page.as_html(Results(runs), checks, summaries) if runs else None


def _run(start: RunStart, contender: Contender) -> Run:
    duration_s = sum(map(span_s, contender.by_round))
    end = RunEnd(number=0, duration_s=duration_s, lag_p99_ms=0, most_open=0)
    return Run(replace(start, endpoint=contender.name), contender.records, end)
