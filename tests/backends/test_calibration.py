"""Calibration on made-up backends, whose clock is a cost model."""

from dataclasses import asdict

import pytest

from firstword.serving.backends import timing
from firstword.serving.engine import calibration
from firstword.serving.scheduling.cost import CostModel, StepShape

MACHINES = {
    "cpu": CostModel(weights_s=6e-3, token_s=1e-3, pair_s=3e-7, key_s=6e-7, output_s=2e-4),
    "gpu": CostModel(weights_s=6e-3, token_s=2.5e-5, pair_s=1.5e-9, key_s=4.5e-8, output_s=3e-5),
}


class Clockwork:
    pages, page_tokens = 1000, 16

    def __init__(self, cost):
        self.cost, self.now_s = cost, 0.0

    def run(self, step):
        assert all(segment.pages[segment.start // 16] == 0 for segment in step.segments)
        self.now_s += self.cost.seconds(StepShape.of(step.segments))


@pytest.mark.parametrize("machine", MACHINES)
def test_calibration_finds_each_cost(machine, monkeypatch):
    backend = Clockwork(MACHINES[machine])
    monkeypatch.setattr(timing, "perf_counter", lambda: backend.now_s)
    assert asdict(calibration.calibrate(backend)) == pytest.approx(asdict(backend.cost), rel=0.25)
