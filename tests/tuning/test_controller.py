import random
from dataclasses import replace

import pytest

from firstword.records.record import Outcome
from firstword.settings import Settings
from firstword.tools.tuning.live.controller import Controller, Proposal
from tests.tuning.made_up import GOAL, record

CANDIDATE = Settings(step_s=0.08)


class FakeServer:
    """A server in virtual time, whose first tokens depend on its settings."""

    def __init__(self, ratio, outcome=Outcome.OK):
        self.ratio, self.outcome, self.prompt, self.proposal = ratio, outcome, 100, CANDIDATE
        self.settings, self.time_s, self.tried_s = Settings(), 0.0, 0.0
        self._records, self._draw = [], random.Random(0)

    def now_s(self):
        return self.time_s

    def wait(self, seconds):
        end_s, tried = self.time_s + seconds, self.settings == CANDIDATE
        self.tried_s += tried * seconds
        while (arrival_s := self.time_s + self._draw.expovariate(2)) < end_s:
            ttft_ms = (self.ratio if tried else 1) * 100 * self._draw.lognormvariate(0, 0.2)
            outcome = self.outcome if tried else Outcome.OK
            self._records.append(record(ttft_ms, 20, outcome, arrival_s, self.prompt))
            self.time_s = arrival_s
        self.time_s = end_s

    def records(self):
        return self._records[-400:]

    def configure(self, settings):
        self.settings = settings

    def propose(self, current, window):
        return Proposal(self.proposal, ("A finding.",))


def controlled(server):
    decisions = []
    controller = Controller(
        server, Settings(), GOAL, 20, decisions.append, _random=random.Random(0)
    )

    def watch(minutes):
        for _ in range(4 * minutes):
            server.wait(15)
            controller.poll()
        return decisions

    return watch


def test_a_winner_is_kept_with_its_evidence():
    [decision] = controlled(server := FakeServer(0.6))(2)
    assert (decision.action, decision.changes) == ("kept", {"step": "80ms"})
    assert [gate.name for gate in decision.gates if gate.passed] == ["errors", "pace", "gain"]
    assert server.settings == CANDIDATE


@pytest.mark.parametrize(
    ("server", "most_s"),
    [
        (FakeServer(1.1), 160),
        (FakeServer(2.0), 60),
        (FakeServer(0.5, Outcome.REJECTED), 20),
        (FakeServer(50, Outcome.CANCELLED), 20),
    ],
)
def test_any_other_is_rolled_back_and_a_bad_one_early(server, most_s):
    [decision] = controlled(server)(2)
    assert (decision.action, server.settings) == ("rolled back", Settings())
    assert 0 < server.tried_s <= most_s


def test_steady_traffic_is_searched_once_and_drift_again():
    server = FakeServer(1.0)
    server.proposal, watch = None, controlled(server)
    assert [decision.action for decision in watch(120)] == ["left alone"]
    server.prompt = 900
    assert "tokens in a prompt went from 100 to" in watch(2)[1].reason


def test_a_trial_that_is_cut_short_leaves_the_old_settings():
    class Closing(FakeServer):
        def wait(self, seconds):
            if self.settings == CANDIDATE:
                raise KeyboardInterrupt
            super().wait(seconds)

    with pytest.raises(KeyboardInterrupt):
        controlled(server := Closing(0.5))(2)
    assert server.settings == replace(CANDIDATE, step_s=None)
