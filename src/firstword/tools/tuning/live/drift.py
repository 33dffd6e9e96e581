"""Whether traffic has changed, by more than chance and by enough to matter."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from firstword.records.record import RequestRecord
from firstword.records.summary import answered
from firstword.tools.tuning.goal import Records

_LEAST_RATIO = 1.5
# Set high, since the test is repeated often and requests are not independent.
_LEAST_STANDARD_ERRORS = 4.5
_LENGTHS: dict[str, Callable[[RequestRecord], float]] = {
    "tokens in a prompt": lambda record: record.tokens.prompt or 0,
    "tokens to read": lambda record: (record.tokens.prompt or 0) - (record.tokens.cached or 0),
    "tokens in a reply": lambda record: record.tokens.output or 0,
}


def changes(before: Records, now: Records) -> Iterator[str]:
    samples = {"ms between requests": [_gaps_ms(side) for side in (before, now)]}
    for name, length in _LENGTHS.items():
        samples[name] = [list(map(length, answered(side))) for side in (before, now)]
    for name, (old, new) in samples.items():
        if min(len(old), len(new)) < 2:
            continue
        old_mean, new_mean = float(np.mean(old)), float(np.mean(new))
        error = math.sqrt(np.var(old) / len(old) + np.var(new) / len(new))
        matters = max(old_mean, new_mean) > _LEAST_RATIO * min(old_mean, new_mean)
        if matters and abs(new_mean - old_mean) > _LEAST_STANDARD_ERRORS * error:
            yield f"{name} went from {old_mean:,.0f} to {new_mean:,.0f}"


def _gaps_ms(records: Records) -> list[float]:
    return [1000 * (b - a) for a, b in pairwise(sorted(record.arrival_s for record in records))]
