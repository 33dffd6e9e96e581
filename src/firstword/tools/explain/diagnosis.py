"""Where the time of a run's typical and slowest requests went."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from firstword.records.percentiles import nearest_rank, quantile
from firstword.records.record import Outcome, RequestRecord
from firstword.records.summary import answered
from firstword.tools.bench.figures import duration
from firstword.tools.bench.results import Run
from firstword.tools.explain.phases import Phase, Split, new_tokens, split
from firstword.tools.explain.remedies import Remedy, remedies

_ENOUGH_FOR_A_TAIL = 20


@dataclass(frozen=True, slots=True)
class Band:
    """Means over the requests in a range of TTFT percentiles, which are steadier than one."""

    requests: int
    ttft_ms: float
    phases_ms: dict[Phase, float]
    new_tokens: float
    cached_tokens: float
    output_tokens: float
    stream_ms: float


@dataclass(frozen=True, slots=True)
class Diagnosis:
    name: str
    requests: int
    on_target: float
    ttft_p50_ms: float | None
    ttft_p95_ms: float | None
    median: Band | None  # From the 45th percentile to the 55th.
    slowest: Band | None  # From the 95th on.
    inferred: bool
    remedies: list[Remedy]
    notes: list[str]


def diagnose(run: Run) -> Diagnosis:
    good = [record for record in answered(run.records) if record.latency.ttft_ms is not None]
    ordered = sorted(split(good), key=lambda each: each.ttft_ms)

    def between(low: float, high: float) -> list[Split]:
        return ordered[nearest_rank(len(ordered), low) : nearest_rank(len(ordered), high) + 1]

    middle = between(0.45, 0.55) if len(good) >= _ENOUGH_FOR_A_TAIL else between(0.5, 0.5)
    return Diagnosis(
        name=run.start.title,
        requests=len(run.records),
        on_target=fmean(map(run.start.target.met_by, run.records)),
        ttft_p50_ms=between(0.5, 1)[0].ttft_ms if good else None,
        ttft_p95_ms=between(0.95, 1)[0].ttft_ms if good else None,
        median=_band(middle) if good else None,
        slowest=_band(between(0.95, 1)) if good else None,
        inferred=any(each.inferred for each in ordered),
        remedies=remedies(ordered) if good else [],
        notes=list(_notes(run, good, ordered)),
    )


def _band(splits: Sequence[Split]) -> Band:
    records = [each.record for each in splits]
    phases_ms = {phase: fmean(each[phase] for each in splits) for phase in Phase}
    return Band(
        requests=len(splits),
        ttft_ms=fmean(each.ttft_ms for each in splits),
        phases_ms={phase: ms for phase, ms in phases_ms.items() if ms > 1e-6},
        new_tokens=fmean(map(new_tokens, records)),
        cached_tokens=fmean(record.tokens.cached or 0 for record in records),
        output_tokens=fmean(record.tokens.output or 0 for record in records),
        stream_ms=fmean(_after_first_ms(r, r.latency.total_ms) for r in records),
    )


def _after_first_ms(record: RequestRecord, moment_ms: float | None) -> float:
    return max(0.0, (moment_ms or 0) - (record.latency.ttft_ms or 0))


def _notes(run: Run, good: Sequence[RequestRecord], splits: Sequence[Split]) -> Iterator[str]:
    failures = Counter(record.outcome for record in run.records if record.outcome is not Outcome.OK)
    if failures:
        kinds = ", ".join(f"{n:,} {kind.replace('_', ' ')}" for kind, n in failures.most_common())
        load = " Rejections mean more load than it can take." * (Outcome.REJECTED in failures)
        yield f"Not answered, and left out of the times: {kinds}.{load}"
    tpot_ms = quantile((r.latency.tpot_ms for r in good if r.latency.tpot_ms), 0.5)
    if tpot_ms > run.start.target.tpot_ms:
        yield (
            f"The stream is slow too: {duration(tpot_ms)} a token, against a target of "
            f"{duration(run.start.target.tpot_ms)}. Fewer streams at once, a smaller model or "
            "speculation would help."
        )
    if delay_ms := quantile((_after_first_ms(r, r.latency.first_answer_ms) for r in good), 0.5):
        yield f"Reasoning holds the answer back for {duration(delay_ms)} after the first token."
    if any(each.inferred for each in splits):
        yield (
            "This server does not account for all its time, so the split is inferred from its "
            "quickest requests. If they waited too, the queue is understated, and if all prompts "
            "are of one length, reading them counts as a delay that every request pays. "
            "`firstword probe` measures the parts one by one."
        )
    if 0 < len(good) < _ENOUGH_FOR_A_TAIL:
        yield f"With only {len(good)} answered, these figures are rough."
