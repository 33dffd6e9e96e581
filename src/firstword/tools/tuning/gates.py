"""What a candidate must show, in rounds beside the current settings, before it replaces them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from firstword.tools.tuning.goal import Goal, Records, errors
from firstword.units import format_size

LEAST_ROUNDS = 3
LEAST_GAIN = 0.03
_EXACT_UP_TO = 12
_CLEARLY_WORSE = 0.13  # A p-value that three losses in three rounds reach: 1/8.
_FALSE_WINS = 0.04  # The chance that noise alone passes any candidate of an A/B test.


@dataclass(frozen=True, slots=True)
class Gate:
    name: str
    passed: bool
    evidence: str


def traffic_gates(
    goal: Goal, current: Sequence[Records], candidate: Sequence[Records], candidates: int = 1
) -> list[Gate]:
    """Takes each round's records. The p-value needed is divided by `candidates` (Bonferroni)."""
    before, after = ([r for records in side for r in records] for side in (current, candidate))
    failed, failed_before = errors(after), errors(before)
    pace_ms, slowest_ms = goal.tpot_ms(after), goal.slowest_pace_ms(before)
    return [
        Gate(
            "errors",
            failed * len(before) <= failed_before * len(after),
            f"{failed} of {len(after)} failed, against {failed_before} of {len(before)}",
        ),
        Gate(
            "pace", pace_ms <= slowest_ms, f"TPOT {pace_ms:.3g} ms, where {slowest_ms:.3g} may be"
        ),
        _gain_gate(goal, log_ratios(goal, current, candidate), candidates, before, after),
    ]


def is_hopeless(goal: Goal, current: list[Records], candidate: list[Records]) -> bool:
    """Whether to stop a live test early, since real users suffer from a bad candidate."""
    errors, pace, _ = traffic_gates(goal, current, candidate)
    losses = [-ratio for ratio in log_ratios(goal, current, candidate)]
    if len(current) < LEAST_ROUNDS:
        return not errors.passed
    return not (errors.passed and pace.passed) or chance_of_luck(losses) < _CLEARLY_WORSE


def memory_gate(goal: Goal, peak_bytes: int) -> Gate:
    limit = f", where {format_size(goal.memory_bytes)} may be" if goal.memory_bytes else ""
    fits = peak_bytes <= (goal.memory_bytes or math.inf)
    return Gate("memory", fits, f"{format_size(peak_bytes)} of host memory at most{limit}")


def log_ratios(goal: Goal, current: Sequence[Records], candidate: Sequence[Records]) -> list[float]:
    """log(candidate's TTFT / current TTFT) for each round. Below zero, it was quicker."""
    rounds = zip(current, candidate, strict=False)
    return [math.log(goal.ttft_ms(new) / goal.ttft_ms(old)) for old, new in rounds if old and new]


def chance_of_luck(differences: Sequence[float]) -> float:
    """The p-value of a one-sided sign-flip test: P(sum with random signs <= the observed sum).

    It assumes no distribution, so a round with an extreme outlier cannot spoil it.
    """
    count = len(differences)
    if count <= _EXACT_UP_TO:
        signs = np.array(list(itertools.product((1, -1), repeat=count)))
    else:
        signs = np.random.default_rng(0).choice((1, -1), (2**_EXACT_UP_TO, count))
    return float(np.mean(signs @ np.array(differences) <= sum(differences) + 1e-12))


def _gain_gate(
    goal: Goal, ratios: Sequence[float], candidates: int, before: Records, after: Records
) -> Gate:
    """The samples are rounds, since the requests of one round are not independent."""
    if len(ratios) < LEAST_ROUNDS:
        return Gate("gain", False, f"{len(ratios)} rounds are too few to tell it from noise")
    gain, luck = 1 - math.exp(float(np.mean(ratios))), chance_of_luck(ratios)
    before_ms, after_ms = goal.ttft_ms(before), goal.ttft_ms(after)
    if gain > 0 and after_ms >= before_ms:  # Better in most rounds, but not over all requests.
        return Gate(
            "gain", False, f"{goal.name} {after_ms:,.0f} ms in all, against {before_ms:,.0f}"
        )
    return Gate(
        "gain",
        gain >= LEAST_GAIN and luck <= _FALSE_WINS / candidates,
        f"{goal.name} {abs(gain):.0%} {'lower' if gain >= 0 else 'higher'} over {len(ratios)} "
        f"rounds, and lower in {sum(ratio < 0 for ratio in ratios)} of them (p = {luck:.3f}, where "
        f"{_FALSE_WINS / candidates:.3f} and {LEAST_GAIN:.0%} are needed)",
    )
