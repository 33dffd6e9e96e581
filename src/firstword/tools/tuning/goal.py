"""The objective of tuning, and how a run's records are scored against it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from firstword.records.record import Outcome, RequestRecord
from firstword.records.summary import Target, answered

Records = Sequence[RequestRecord]

_FAILURE_MS = 60_000.0  # A failed request counts as at least this TTFT, so failing never pays.
_MEAN_WEIGHT = 0.2  # Or a search could lower the percentile by delaying all other requests.
_PACE_PENALTY, _ERROR_PENALTY = 4.0, 20.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Goal:
    target: Target
    percentile: float = 95.0
    memory_bytes: int | None = None
    most_kl: float | None = None  # How far a candidate may change replies. None for not at all.

    @property
    def name(self) -> str:
        return f"TTFT p{self.percentile:g}"

    def ttft_ms(self, records: Records) -> float:
        return float(np.percentile(first_tokens_ms(records), self.percentile))

    def tpot_ms(self, records: Records) -> float:
        """At p90 or higher, even where TTFT is tuned for the median."""
        paces_ms = [r.latency.tpot_ms for r in answered(records) if r.latency.tpot_ms]
        return float(np.percentile(paces_ms or [0], max(self.percentile, 90)))

    def slowest_pace_ms(self, current: Records) -> float:
        """Where the current settings miss the pace target, a candidate need only be no worse."""
        return max(self.target.tpot_ms, self.tpot_ms(current))

    def score(self, records: Records, slowest_pace_ms: float) -> float:
        """Lower is better, and a difference of 0.01 is about 1% of TTFT."""
        mean_ms = float(np.mean(first_tokens_ms(records)))
        return (
            (1 - _MEAN_WEIGHT) * math.log(self.ttft_ms(records))
            + _MEAN_WEIGHT * math.log(mean_ms)
            + _PACE_PENALTY * math.log(max(1.0, self.tpot_ms(records) / slowest_pace_ms))
            + _ERROR_PENALTY * errors(records) / len(records)
        )


def errors(records: Records) -> int:
    return len(records) - len(answered(records))


def first_tokens_ms(records: Records) -> list[float]:
    times_ms = [max(record.latency.ttft_ms or 0, 1e-3) for record in records]
    failure_ms = max(_FAILURE_MS, *times_ms)
    return [
        time_ms if record.outcome is Outcome.OK else failure_ms
        for record, time_ms in zip(records, times_ms, strict=True)
    ]
