"""Which of two runs is faster, by how much, and whether that is more than noise."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from firstword.records.percentiles import Estimate, percentile_difference, quantile, share_is_higher
from firstword.records.record import Outcome, RequestRecord
from firstword.tools.bench.results import Run

NEVER_MS = 1e12  # The time of a request that failed. Finite, so that differences are defined.
RESOLUTION_MS = 1.0  # A smaller difference is within the load tester's own error.


@dataclass(frozen=True, slots=True)
class Verdict:
    """On median TTFT, with a failed request counted as never answered."""

    ahead: str
    behind: str
    load: str
    gain_ms: Estimate | None  # None where either failed most of its requests.
    ratio: float | None
    significant: bool
    sentence: str


def verdicts(runs: Sequence[Run]) -> list[Verdict]:
    """At each load, the endpoint with the lowest median against each of the others."""
    alike: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        if run.records:
            alike.setdefault((run.start.traffic, str(run.start.load)), []).append(run)
    found = []
    for compared in alike.values():
        best, *others = sorted(compared, key=_median_ms) if len(compared) > 1 else compared
        found += [_verdict(best, other) for other in others]
    return found


def times_ms(records: Sequence[RequestRecord], figure: str) -> Iterator[float]:
    """One latency of each request. A failure counts as `NEVER_MS`, so it cannot improve a tail."""
    for record in records:
        value = getattr(record.latency, figure) if record.outcome is Outcome.OK else NEVER_MS
        if value is not None:
            yield value


def difference(first: Run, second: Run, figure: str, share: float) -> Estimate | None:
    """`second` - `first`. Runs that were interleaved are compared request by request."""
    sides = [sorted(run.records, key=lambda record: record.arrival_s) for run in (first, second)]
    if paired := bool(first.start.group) and first.start.group == second.start.group:
        place = {_request(record): index for index, record in enumerate(sides[0])}
        sides[1].sort(key=lambda record: place.get(_request(record), len(place)))
    one, other = (list(times_ms(side, figure)) for side in sides)
    if not (one and other):
        return None
    return percentile_difference(one, other, share, paired=paired and len(one) == len(other))


def fails_more(run: Run, other: Run) -> bool:
    mine, theirs = run.summary, other.summary
    return share_is_higher(mine.errors, mine.requests, theirs.errors, theirs.requests)


def _request(record: RequestRecord) -> tuple[int, int] | None:
    return (record.origin.conversation, record.origin.turn) if record.origin else None


def _median_ms(run: Run) -> float:
    return quantile(times_ms(run.records, "ttft_ms"), 0.5, default=NEVER_MS)


def _bound(time_ms: float) -> str:
    return f"{time_ms:,.1f}" if abs(time_ms) < NEVER_MS / 2 else "-" * (time_ms < 0) + "infinity"


def _verdict(best: Run, other: Run) -> Verdict:
    ahead, behind = best.start.endpoint, other.start.endpoint
    if ahead == behind:
        ahead, behind = (f"{run.start.endpoint} (run {run.start.group})" for run in (best, other))
    load, gain = str(best.start.load), difference(best, other, "ttft_ms", 0.5)
    if gain is None or _median_ms(other) == NEVER_MS:
        failing = [behind] if _median_ms(best) < NEVER_MS else [ahead, behind]
        sentence = f"{' and '.join(failing)} failed most requests, so there is no speed to compare."
        return Verdict(ahead, behind, load, None, None, False, sentence)
    ratio = _median_ms(other) / max(_median_ms(best), 1e-3)
    significant = gain.low is not None and gain.low > 0 and gain.value >= RESOLUTION_MS
    lead = f"{gain.value:,.1f} ms ({ratio:.2f}x) in median TTFT"
    if best.summary.errors or other.summary.errors:
        lead += ", counting failures as never answered"
    if gain.low is None or gain.high is None:
        sentence = f"Too few requests to tell {ahead} from {behind}; it leads by {lead}."
    else:
        low, high = map(_bound, (gain.low, gain.high))
        sentence = (
            f"{ahead} is faster than {behind} by {lead}. That is more than noise"
            if significant
            else f"No clear difference: {ahead} leads {behind} by {lead}, which is within noise"
        ) + f" (95% interval {low} to {high} ms)."
    for run, rival in itertools.permutations((best, other)):
        if fails_more(run, rival):
            share = run.summary.errors / run.summary.requests
            sentence += f" Note that {run.start.endpoint} failed {share:.0%} of its requests."
            significant = significant and run is other
    return Verdict(ahead, behind, load, gain, ratio, significant, sentence)
