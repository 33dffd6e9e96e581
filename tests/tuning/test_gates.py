import math
import random
from dataclasses import replace

import pytest

from firstword.records.record import Outcome
from firstword.tools.tuning.agreement import Answer, tokens_gate
from firstword.tools.tuning.gates import chance_of_luck, memory_gate, traffic_gates
from tests.tuning.made_up import GOAL, record


def rounds(*ttfts_ms, **more):
    return [[record(ttft_ms, **more)] * 10 for ttft_ms in ttfts_ms]


def failed(current, candidate, candidates=1):
    return [g.name for g in traffic_gates(GOAL, current, candidate, candidates) if not g.passed]


CURRENT = rounds(*[100] * 8)


def test_a_steady_gain_passes_even_if_the_current_settings_once_collapse():
    assert failed(CURRENT, rounds(*[80] * 8)) == []
    assert failed(rounds(*[100] * 7, 9000), rounds(*[80] * 8)) == []


@pytest.mark.parametrize(
    "ttfts_ms", [[98] * 8, [50, 150] * 4, [10] * 4, [100] * 8, [1, *[101] * 7]], ids=str
)
def test_a_small_fickle_or_unproven_gain_fails(ttfts_ms):
    assert failed(CURRENT, rounds(*ttfts_ms)) == ["gain"]


def test_a_gain_in_most_rounds_fails_if_the_whole_is_no_better():
    assert failed(rounds(*[100] * 7, 1000), rounds(*[50] * 7, 1010)) == ["gain"]


def test_more_candidates_need_more_proof():
    assert failed(CURRENT, rounds(*[80] * 5), candidates=1) == []
    assert failed(CURRENT, rounds(*[80] * 5), candidates=2) == ["gain"]


def test_a_gain_cannot_be_bought_with_pace_or_errors():
    assert failed(CURRENT, rounds(*[50] * 8, tpot_ms=120)) == ["pace"]
    assert failed(rounds(*[100] * 8, tpot_ms=130), rounds(*[50] * 8, tpot_ms=120)) == []
    refusing = [[*each, record(None, None, Outcome.REJECTED)] for each in rounds(*[50] * 8)]
    assert failed(CURRENT, refusing) == ["errors", "gain"]


def test_noise_alone_wins_under_one_time_in_twenty():
    draw = random.Random(0)

    def side():
        return rounds(*(100 * draw.lognormvariate(0, 0.4) for _ in range(8)))

    assert 0 < sum(not failed(side(), side()) for _ in range(600)) < 30


def test_luck_is_counted_exactly_or_else_sampled():
    assert chance_of_luck([-1, -2, -3]) == 1 / 8
    assert chance_of_luck([-1, 1] * 20) == pytest.approx(0.56, abs=0.03)


def test_memory_is_held_to_its_limit():
    goal = replace(GOAL, memory_bytes=1000)
    assert [memory_gate(goal, size).passed for size in (1000, 1001)] == [True, False]


def answer(chance_of_a):
    top = {"a": math.log(chance_of_a), "b": math.log(1 - chance_of_a)}
    return [Answer(token := max(top, key=top.get), [(token, top)])]


def test_tokens_must_be_the_same_unless_a_bound_allows_more():
    assert tokens_gate(answer(0.51), answer(0.9), None).passed
    assert not tokens_gate(answer(0.51), answer(0.49), None).passed
    assert tokens_gate(answer(0.51), answer(0.49), 0.01).passed
    assert "KL 0.37" in (gate := tokens_gate(answer(0.9), answer(0.5), 0.01)).evidence
    assert not gate.passed
    assert not tokens_gate([Answer("a")], [Answer("b")], 100).passed
    assert not tokens_gate([Answer("")], [Answer("")], None).passed
