"""Four ways to route a trace over many simulated replicas, at a share of their capacity.

python benchmarks/simulated_routing.py llama-8b-config.json --trace mooncake.jsonl
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from clients import percentile, show

from firstword.records.summary import answered, span_s
from firstword.serving.scheduling.scheduler import Scheduler
from firstword.settings import Settings
from firstword.tools.bench.plan import Point, Traffic
from firstword.tools.explain.hardware import from_catalogue
from firstword.tools.explain.model_files import read_config
from firstword.tools.explain.shape import ModelShape
from firstword.tools.simulator.clients import TrafficWindow, simulate
from firstword.tools.simulator.datasheet import speed_on
from firstword.tools.simulator.fleet import to_earliest
from firstword.tools.tuning.goal import first_tokens_ms

SETTINGS = Settings()
OPEN_FOR_EACH_REPLICA = 24  # Enough to keep one busy, and few enough for its cache.


def round_robin(prompt: Sequence[int], schedulers: Sequence[Scheduler]) -> int:
    return 0


def least_loaded(prompt: Sequence[int], schedulers: Sequence[Scheduler]) -> int:
    return min(range(len(schedulers)), key=lambda index: len(schedulers[index].tasks))


def affinity(prompt: Sequence[int], schedulers: Sequence[Scheduler]) -> int:
    """A conversation stays with its history. What all prompts share is no reason to choose."""
    cached = [each.cache.cached_length(prompt, "") for each in schedulers]
    return cached.index(max(cached)) if max(cached) > 1024 else 0


def main(model: str, trace: Path, hardware: str, replicas: int, share: float) -> None:
    speed = speed_on(from_catalogue(hardware), ModelShape.of(read_config(model)), SETTINGS)
    whole = Traffic(trace=trace).workload()
    # Capacity is what saturated replicas get through. A few stand in for all, on their share.
    few = min(replicas, 8)
    saturated = Point(
        concurrency=few * OPEN_FOR_EACH_REPLICA, requests=whole.requests * few // replicas
    )
    records = simulate(speed, SETTINGS, TrafficWindow(whole, saturated), replicas=few)
    arrivals_s = sorted(record.arrival_s for record in records)[2 * saturated.concurrency :]
    capacity = len(arrivals_s) / (arrivals_s[-1] - arrivals_s[0]) * replicas / few
    workload = Traffic(
        trace=trace, time_scale=whole.requests / whole.span_s / (share * capacity)
    ).workload()
    stretch = TrafficWindow(workload, Point(arrivals="trace", requests=workload.requests))
    for router in (to_earliest, round_robin, least_loaded, affinity):
        records = simulate(speed, SETTINGS, stretch, replicas=replicas, router=router)
        tokens, times_ms = [record.tokens for record in answered(records)], first_tokens_ms(records)
        show(
            router.__name__,
            offered=share * capacity,
            span_s=span_s(records),
            p50_ms=percentile(times_ms, 0.5),
            p95_ms=percentile(times_ms, 0.95),
            cached=sum(each.cached for each in tokens) / sum(each.prompt for each in tokens),
            failed=len(records) - len(tokens),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--trace", type=Path, required=True)
    parser.add_argument("--hardware", default="h100")
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--share", type=float, default=0.7)
    main(**vars(parser.parse_args()))
