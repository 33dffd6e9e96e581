"""Splits each request's wait for its first token into parts that add up to it."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from firstword.records.record import RequestRecord

_BANDS = 8
_LEAST_SPREAD = 2  # Between the longest prompt and the shortest, for a slope to mean anything.


class Phase(StrEnum):
    LAG = "lag"  # The load tester's own.
    CONNECTION = "connection"
    NETWORK = "network"
    FIXED = "fixed"  # What even the quickest request paid, if a server reports no timings.
    TOKENIZE = "tokenize"
    QUEUE = "queue"
    PREFILL = "prefill"
    UNKNOWN = "unknown"  # No timings, and too few requests to infer them.


@dataclass(frozen=True, slots=True)
class Split:
    record: RequestRecord
    ms: dict[Phase, float]
    inferred: bool = False

    @property
    def ttft_ms(self) -> float:
        return self.record.latency.ttft_ms or 0.0

    def __getitem__(self, phase: Phase) -> float:
        return self.ms.get(phase, 0.0)


def new_tokens(record: RequestRecord) -> int:
    tokens = record.tokens
    return max(0, (tokens.prompt or tokens.asked_prompt or 0) - (tokens.cached or 0))


def split(records: Sequence[RequestRecord]) -> list[Split]:
    """By the server's own timings, or else from the requests that evidently did not wait.

    For those, TTFT = fixed_ms + token_ms * new_tokens. Time above that line counts as queueing.
    """
    known = [_timed_phases(record) for record in records]
    rests = [
        (0 if Phase.PREFILL in ms else new_tokens(record), rest_ms)
        for record, (ms, rest_ms) in zip(records, known, strict=True)
        if Phase.QUEUE not in ms
    ]
    token_ms = _lowest_slope(rests)
    fixed_ms = max(0.0, min((rest - token_ms * tokens for tokens, rest in rests), default=0.0))
    splits = []
    for record, (ms, rest_ms) in zip(records, known, strict=True):
        if Phase.QUEUE in ms:
            splits.append(Split(record, ms | {Phase.NETWORK: rest_ms}))
            continue
        if len(rests) < _BANDS:
            splits.append(Split(record, ms | {Phase.UNKNOWN: rest_ms}))
            continue
        prefill_ms = 0 if Phase.PREFILL in ms else token_ms * new_tokens(record)
        prefill_ms = min(prefill_ms, rest_ms - fixed_ms)
        guessed = {Phase.FIXED: fixed_ms, Phase.QUEUE: rest_ms - fixed_ms - prefill_ms}
        splits.append(Split(record, {Phase.PREFILL: prefill_ms} | ms | guessed, inferred=True))
    return splits


def _timed_phases(record: RequestRecord) -> tuple[dict[Phase, float], float]:
    """The phases that the client or the server timed, and what is left over."""
    latency, timings = record.latency, record.timings
    claims = {
        Phase.PREFILL: timings and timings.prefill_ms,
        Phase.QUEUE: timings and timings.queue_ms,
        Phase.TOKENIZE: timings and timings.tokenize_ms,
        Phase.LAG: latency.lag_ms,
        Phase.CONNECTION: (latency.connect_ms or 0) + (latency.tls_ms or 0),
    }
    ms, rest_ms = {}, max(0.0, latency.ttft_ms or 0.0)
    for phase, claim in claims.items():
        if isinstance(claim, int | float):
            ms[phase] = min(max(0.0, claim), rest_ms)
            rest_ms -= ms[phase]
    return ms, rest_ms


def _lowest_slope(points: Sequence[tuple[int, float]]) -> float:
    """The median slope between the quickest requests of each band of lengths."""
    ordered = sorted(points)
    if len(ordered) < _BANDS or ordered[-1][0] <= _LEAST_SPREAD * ordered[0][0]:
        return 0.0
    borders = [len(ordered) * band // _BANDS for band in range(_BANDS + 1)]
    bands = (ordered[start:end] for start, end in itertools.pairwise(borders))
    quickest = [min(band, key=lambda point: point[1]) for band in bands]
    slopes = [
        (long_ms - short_ms) / (long - short)
        for (short, short_ms), (long, long_ms) in itertools.combinations(quickest, 2)
        if long > 1.25 * short
    ]
    return max(0.0, statistics.median(slopes)) if slopes else 0.0
