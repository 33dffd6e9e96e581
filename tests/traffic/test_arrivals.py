import itertools

import numpy as np
import pytest

from firstword.tools.traffic.arrivals import arrival_times_s, fill_slots
from firstword.tools.traffic.presets import preset


@pytest.mark.parametrize(("law", "variation"), [("constant", 0), ("poisson", 1), ("bursty", 2)])
def test_each_law_offers_the_rate_with_its_own_unevenness(law, variation):
    gaps_s = np.diff(list(arrival_times_s(law, rate=50, count=10_000, seed=1)))
    assert gaps_s.mean() == pytest.approx(1 / 50, rel=0.002)
    assert gaps_s.std() / gaps_s.mean() == pytest.approx(variation, abs=0.1)


def test_conversations_fill_the_slots_and_keep_their_pauses():
    times_s = list(arrival_times_s("poisson", rate=5, count=500, seed=1))
    slots = list(fill_slots(times_s, preset("voice", seed=0).conversations()))
    assert [slot.due_s for slot in slots] == times_s
    for number in range(20):
        own = [slot for slot in slots if slot.number == number]
        assert len(own) == 5
        for (a, b), turn in zip(
            itertools.pairwise(own), own[0].conversation.turns[1:], strict=True
        ):
            assert b.due_s - a.due_s >= turn.pause_s
