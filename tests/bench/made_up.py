"""Runs with chosen times, for testing what is concluded from them."""

import itertools

from firstword.records.record import Latency, Origin, Outcome, RequestRecord, TokenCounts
from firstword.tools.bench.plan import Point
from firstword.tools.bench.results import Run, RunStart


def run_of(endpoint, ttfts_ms, group="", **start):
    """A time of None is a rejected request."""
    records = [
        RequestRecord(
            arrival_s=index,
            outcome=Outcome.REJECTED if ttft_ms is None else Outcome.OK,
            tokens=TokenCounts(prompt=1000, cached=400, output=50),
            latency=Latency(ttft_ms=ttft_ms, tpot_ms=10, total_ms=(ttft_ms or 0) + 490),
            origin=Origin(run=0, conversation=index),
        )
        for index, ttft_ms in enumerate(ttfts_ms)
    ]
    start = {"load": Point(concurrency=1)} | start
    return Run(RunStart(number=0, endpoint=endpoint, group=group, **start), records)


def common_start(one, other):
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return one[: sum(1 for _ in pairs)]
