"""Calibration on made-up backends, whose clock is a cost model."""

from dataclasses import asdict, replace

import pytest

from firstword.serving.backends import timing
from firstword.serving.engine import calibration
from firstword.serving.scheduling.cost import CostModel, Sparsity, StepShape

MACHINES = {
    "cpu": CostModel(weights_s=6e-3, token_s=1e-3, pair_s=3e-7, key_s=6e-7, output_s=2e-4),
    "gpu": CostModel(weights_s=6e-3, token_s=2.5e-5, pair_s=1.5e-9, key_s=4.5e-8, output_s=3e-5),
}
MACHINES["experts"] = replace(MACHINES["cpu"], sparsity=Sparsity(idle=9, active_share=1 / 16))


class Clockwork:
    pages, page_tokens, window, vocabulary_size = 1000, 16, None, 1000

    def __init__(self, cost):
        self.cost, self.sparsity, self.now_s = cost, cost.sparsity, 0.0

    def run(self, step):
        assert all(segment.pages[segment.start // 16] == 0 for segment in step.segments)
        self.now_s += self.cost.seconds(StepShape.of(step.segments))


@pytest.mark.parametrize("machine", MACHINES)
def test_calibration_finds_each_cost(machine, monkeypatch):
    backend = Clockwork(MACHINES[machine])
    monkeypatch.setattr(timing, "perf_counter", lambda: backend.now_s)
    found, true = asdict(calibration.calibrate(backend)), asdict(backend.cost)
    assert found.pop("sparsity") == true.pop("sparsity")
    assert found == pytest.approx(true, rel=0.25)


def test_a_step_reads_more_experts_as_it_grows_until_it_reads_them_all():
    cost = replace(MACHINES["experts"], token_s=0)
    one, two, many = (cost.seconds(StepShape(tokens)) / cost.weights_s for tokens in (1, 2, 999))
    assert (one, two, many) == pytest.approx((1, 1 + 9 / 16, 10))
