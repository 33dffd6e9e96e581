"""What some traffic is like, and what holds its first tokens back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from firstword.records.record import Outcome
from firstword.records.summary import answered
from firstword.settings import Settings
from firstword.tools.simulator.clients import TrafficWindow, simulate
from firstword.tools.simulator.speed import Speed, Steps
from firstword.tools.tuning.goal import Goal, Records

_BURST_REQUESTS = 10
_LOST_TO_EVICTION = 0.2  # Past this share of prefilled tokens, the cache is the bottleneck.
_BOUNDLESS = Speed(
    title="an instant machine that forgets nothing",
    steps=Steps(layers_s=(1e-9, 1e-9), head_s=0, output_s=0, pair_s=0, key_s=0),
    pages=10**6,
    page_tokens=256,
    context_tokens=10**7,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    rate: float
    peak_rate: float  # Over the `_BURST_REQUESTS` arrivals that are closest together.
    prompt_tokens: tuple[float, ...]  # The median, and the 95th percentile.
    output_tokens: tuple[float, ...]
    shared: float  # The share of prompt tokens that repeat an earlier prefix.

    def __str__(self) -> str:
        prompts, outputs = (
            f"{median:,.0f} tokens (p95 {long:,.0f})"
            for median, long in (self.prompt_tokens, self.output_tokens)
        )
        return (
            f"{self.rate:.3g} requests a second, and {self.peak_rate:.3g} in bursts. Prompts of "
            f"{prompts}, {self.shared:.0%} of them seen before. Replies of {outputs}."
        )


def profile_of(windows: Sequence[TrafficWindow]) -> Profile:
    """Simulated on an instant machine, so that it describes the traffic and not a server."""
    settings = Settings(policy="fcfs", max_num_batched_tokens=65536)
    runs = [simulate(_BOUNDLESS, settings, window) for window in windows]
    good = answered(record for records in runs for record in records)
    arrivals_s = [np.sort([record.arrival_s for record in records]) for records in runs]
    rate = sum(len(each) - 1 for each in arrivals_s) / max(sum(map(np.ptp, arrivals_s)), 1e-3)
    spans_s = np.concatenate([a[_BURST_REQUESTS:] - a[:-_BURST_REQUESTS] for a in arrivals_s])
    prompts = [record.tokens.prompt or 0 for record in good] or [0]
    outputs = [record.tokens.output or 0 for record in good] or [0]
    return Profile(
        rate=float(rate),
        peak_rate=float(max(rate, _BURST_REQUESTS / max(spans_s.min(initial=math.inf), 1e-3))),
        prompt_tokens=tuple(np.percentile(prompts, [50, 95]).tolist()),
        output_tokens=tuple(np.percentile(outputs, [50, 95]).tolist()),
        shared=_cached_share(good),
    )


def bottleneck(goal: Goal, records: Records, profile: Profile, speed: Speed) -> str:
    good = answered(records)
    if refused := sum(record.outcome is Outcome.REJECTED for record in records):
        return f"overload: {refused / len(records):.0%} of the requests are refused."
    cached = _cached_share(good)
    if profile.shared - cached > _LOST_TO_EVICTION * (1 - cached):
        return (
            f"the cache, which finds {cached:.0%} of the prompts' tokens where "
            f"{profile.shared:.0%} were seen before. More --cache-memory would help."
        )
    slowest_ms = goal.ttft_ms(good)
    slow = [r.timings for r in good if r.timings and (r.latency.ttft_ms or 0) >= slowest_ms]
    queue_ms = fmean(each.queue_ms or 0 for each in slow)
    prefill_ms = fmean(each.prefill_ms or 0 for each in slow)
    split = f"The slower requests wait {queue_ms:,.0f} ms, and read for {prefill_ms:,.0f} ms."
    if prefill_ms >= queue_ms:
        return f"reading prompts, which scheduling changes little. {split}"
    cost, tokens = speed.steps.estimate(), [record.tokens for record in good]
    prefill_s = sum(cost.prefill_s(each.cached or 0, each.prompt or 0) for each in tokens)
    decode_s = sum((each.output or 0) * cost.decode_s(each.prompt or 0) for each in tokens)
    return f"waiting for others' {'prompts' if prefill_s > decode_s else 'replies'}. {split}"


def unqueued_ms(goal: Goal, records: Records) -> float:
    """The goal's percentile of TTFT minus time in the queue."""
    alone = [
        replace(r, latency=replace(r.latency, ttft_ms=r.latency.ttft_ms - r.timings.queue_ms))
        for r in answered(records)
        if r.latency.ttft_ms is not None and r.timings and r.timings.queue_ms is not None
    ]
    return goal.ttft_ms(alone)


def _cached_share(records: Records) -> float:
    cached = sum(record.tokens.cached or 0 for record in records)
    return cached / max(1, sum(record.tokens.prompt or 0 for record in records))
