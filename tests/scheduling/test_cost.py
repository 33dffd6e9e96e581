import random

import pytest

from firstword.serving.scheduling.cost import StepShape
from firstword.serving.scheduling.draft_budget import DraftBudget
from tests.scheduling.world import cost_model


def test_real_steps_correct_a_wrong_calibration():
    truth, model, draw = cost_model(), cost_model(), random.Random(0)
    model.weights_s *= 2
    model.token_s /= 3
    model.pair_s *= 3
    loads = [
        StepShape().plus(draw.randrange(4000), draw.choice([1, 1, 8, 60]), 1) for _ in range(1500)
    ]
    for shape in loads:
        model.observe(shape, truth.seconds(shape) * draw.uniform(0.9, 1.1))
    for shape in loads[:50]:
        assert model.seconds(shape) == pytest.approx(truth.seconds(shape), rel=0.15)


def test_one_stalled_step_barely_moves_the_model():
    model, shape = cost_model(), StepShape().plus(0, 50)
    before_s = model.seconds(shape)
    model.observe(shape, 30.0)
    assert before_s < model.seconds(shape) < 1.1 * before_s


def test_a_budget_is_filled_to_the_token():
    model = cost_model()
    count = model.tokens_within(0.05, StepShape(), 1000, 512)
    assert (
        model.seconds(StepShape().plus(1000, count))
        <= 0.05
        < model.seconds(StepShape().plus(1000, count + 1))
    )


def draft_length(decoding, hit_rate, drafting_s=0.0):
    shape, length = StepShape(), 0
    for _ in range(decoding):
        shape = shape.plus(100, 1, 1)
    budget = DraftBudget(cost_model(), shape, most_tokens=512)
    while budget.allows(101, hit_rate ** (length + 1), drafting_s):
        length += 1
        budget.spend(101, hit_rate**length, drafting_s)
    return length


def test_drafts_are_longer_the_more_often_they_hit():
    assert draft_length(1, 0.02) == 0 < draft_length(1, 0.5) < draft_length(1, 0.95)


def test_drafts_stop_when_the_machine_is_busy_or_drafting_is_dear():
    assert (
        draft_length(40, 0.7) == draft_length(1, 0.7, drafting_s=0.004) == 0 < draft_length(1, 0.7)
    )
