"""Notices drift, asks for a candidate, tries it in slices of time, and keeps it or rolls back."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

from firstword.config_file import differences, in_words
from firstword.records.record import Outcome, RequestRecord
from firstword.settings import Settings
from firstword.tools.tuning.gates import (
    LEAST_ROUNDS,
    Gate,
    chance_of_luck,
    log_ratios,
    traffic_gates,
)
from firstword.tools.tuning.goal import Goal, Records
from firstword.tools.tuning.live import drift

WINDOW_REQUESTS = 300
LEAST_REQUESTS = 100
ROUNDS = 8
_SETTLING_SHARE = 0.1  # Of a slice: who arrives then meets the queue that the other side left.
_LEAST_SLICE_REQUESTS = 5
_CLEARLY_WORSE = 0.13  # Three rounds lost of three are enough.


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    TYPE: ClassVar[str] = "decision"

    time_s: float
    action: str  # "kept", "rolled back" or "left alone"
    reason: str  # Why it looked.
    summary: str
    changes: dict[str, Any] = field(default_factory=dict)
    findings: tuple[str, ...] = ()
    gates: tuple[Gate, ...] = ()


@dataclass(frozen=True, slots=True)
class Proposal:
    settings: Settings | None
    findings: tuple[str, ...] = ()
    fault: str = ""


class Cockpit(Protocol):
    """A server, as a pilot sees it."""

    def now_s(self) -> float: ...

    def wait(self, seconds: float) -> None: ...

    def records(self) -> Records:
        """The latest to end."""

    def follow(self, settings: Settings) -> None: ...

    def propose(self, current: Settings, window: Records) -> Proposal: ...


@dataclass
class Controller:
    cockpit: Cockpit
    settings: Settings
    goal: Goal
    slice_s: float
    on_decision: Callable[[Decision], None]
    state: str = "Watching the traffic."
    _known: Records = ()  # The traffic that the last decision was about.
    _since_s: float = 0.0
    _chance: random.Random = field(default_factory=random.Random)

    def look(self) -> None:
        """Steady traffic is searched once: each further trial is a chance for noise to win."""
        window = self._arrived(self._since_s, self.cockpit.now_s())[-WINDOW_REQUESTS:]
        if len(window) < LEAST_REQUESTS:
            return
        if not self._known:
            self._tune(window, "This traffic has not been searched yet.")
        elif changes := list(drift.changes(self._known, latest := window[-LEAST_REQUESTS:])):
            self._tune(latest, f"The traffic has drifted: {'; '.join(changes)}.")

    def _tune(self, window: Records, reason: str) -> None:
        self.state = "Searching, in time that the server does not need."
        proposal = self.cockpit.propose(self.settings, window)
        decision = Decision(
            time_s=0,
            action="left alone",
            reason=reason,
            summary=proposal.fault or "The search found no better settings.",
            findings=proposal.findings,
        )
        if candidate := proposal.settings:
            changes = differences(candidate, self.settings)
            try:
                gates = self._try(candidate, in_words(changes))
                if wins := all(gate.passed for gate in gates):
                    self.settings = candidate
            finally:
                self.cockpit.follow(self.settings)
            action = "kept" if wins else "rolled back"
            summary = f"Tried {in_words(changes)}, and {'kept it' if wins else action}."
            decision = replace(
                decision, action=action, summary=summary, changes=changes, gates=gates
            )
        self._known = () if proposal.fault else window  # After a fault, new traffic tries again.
        self._since_s = self.cockpit.now_s()
        self.state = "Watching the traffic."
        self.on_decision(replace(decision, time_s=self._since_s))

    def _try(self, candidate: Settings, name: str) -> tuple[Gate, ...]:
        spans: list[dict[bool, tuple[float, float]]] = []
        rounds: list[dict[bool, Records]] = []
        for number in range(ROUNDS):
            self.state = f"Trying {name}: round {number + 1} of {ROUNDS}."
            order = self._chance.sample([False, True], 2)
            spans.append(
                {tried: self._fly(candidate if tried else self.settings) for tried in order}
            )
            self.cockpit.follow(self.settings)
            self.cockpit.wait(_SETTLING_SHARE * self.slice_s)
            rounds = self._gather(spans, rounds)
            if _is_hopeless(self.goal, *_sides(rounds)):
                break
        else:
            self.cockpit.wait(self.slice_s)  # The slowest requests end last, and matter most.
        return tuple(traffic_gates(self.goal, *_sides(self._gather(spans, rounds))))

    def _fly(self, settings: Settings) -> tuple[float, float]:
        self.cockpit.follow(settings)
        began_s = self.cockpit.now_s()
        self.cockpit.wait(self.slice_s)
        return began_s + _SETTLING_SHARE * self.slice_s, self.cockpit.now_s()

    def _gather(
        self, spans: list[dict[bool, tuple[float, float]]], known: list[dict[bool, Records]]
    ) -> list[dict[bool, Records]]:
        """A busy server may have forgotten the early rounds by now."""
        found = [{side: self._arrived(*span) for side, span in each.items()} for each in spans]
        for old, new in zip(known, found, strict=False):
            new |= {side: records for side, records in old.items() if len(records) > len(new[side])}
        return found

    def _arrived(self, from_s: float, to_s: float) -> Records:
        records = (r for r in self.cockpit.records() if from_s <= r.arrival_s < to_s)
        return sorted(filter(self._tells_of_settings, records), key=lambda record: record.arrival_s)

    def _tells_of_settings(self, record: RequestRecord) -> bool:
        """A user who hangs up after waiting past the target counts as a failure."""
        if record.outcome is Outcome.CANCELLED:
            waited_ms = record.latency.ttft_ms or record.latency.total_ms or 0
            return waited_ms > self.goal.target.ttft_ms
        return record.outcome is not Outcome.INVALID


def _sides(rounds: list[dict[bool, Records]]) -> tuple[list[Records], list[Records]]:
    full = [each for each in rounds if min(map(len, each.values())) >= _LEAST_SLICE_REQUESTS]
    return [each[False] for each in full], [each[True] for each in full]


def _is_hopeless(goal: Goal, current: list[Records], candidate: list[Records]) -> bool:
    """Real users pay for a trial, so a bad one ends early."""
    errors, pace, _ = traffic_gates(goal, current, candidate)
    losses = [-ratio for ratio in log_ratios(goal, current, candidate)]
    if len(current) < LEAST_ROUNDS:
        return not errors.passed
    return not (errors.passed and pace.passed) or chance_of_luck(losses) < _CLEARLY_WORSE
