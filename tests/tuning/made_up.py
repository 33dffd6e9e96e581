from firstword.records.record import Latency, Outcome, RequestRecord, TokenCounts
from firstword.records.summary import Target
from firstword.tools.bench.plan import Point, Traffic
from firstword.tools.simulator.clients import TrafficWindow
from firstword.tools.simulator.speed import STEP_SIZES, Speed, Steps
from firstword.tools.tuning.goal import Goal

GOAL = Goal(target=Target())


def speed(noise=0.0, **changes):
    steps = Steps(
        layers_s=tuple(max(0.005, 4e-4 * tokens) for tokens in STEP_SIZES),
        head_s=0.001,
        output_s=1e-4,
        pair_s=2e-7,
        key_s=4e-7,
        noise=noise,
        drift=noise,
    )
    usual = {"title": "a toy", "pages": 4096, "page_tokens": 16, "context_tokens": 8192}
    return Speed(steps=steps, **usual | changes)


def window(preset="voice", rate=2.0, requests=40, **more):
    point = Point(rate=rate, arrivals="poisson", requests=requests, **more)
    return TrafficWindow(Traffic(preset=preset).workload(), point)


def record(ttft_ms=100.0, tpot_ms=20.0, outcome=Outcome.OK, arrival_s=0.0, prompt=100):
    return RequestRecord(
        arrival_s=arrival_s,
        outcome=outcome,
        tokens=TokenCounts(prompt=prompt, cached=0, output=10),
        latency=Latency(ttft_ms=ttft_ms, tpot_ms=tpot_ms),
    )
