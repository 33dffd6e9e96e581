"""Notices drift, asks for a candidate, A/B tests it in time slices, and keeps it or rolls back."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, ClassVar, Protocol

from firstword.config_file import differences, in_words
from firstword.records.record import Outcome, RequestRecord
from firstword.settings import Settings
from firstword.tools.tuning.gates import Gate, is_hopeless, traffic_gates
from firstword.tools.tuning.goal import Goal, Records
from firstword.tools.tuning.live import drift

WINDOW_REQUESTS = 300
LEAST_REQUESTS = 100
ROUNDS = 8
_SETTLING_SHARE = 0.1  # Skipped at a slice's start, where the other side's queue still lingers.
_LEAST_SLICE_REQUESTS = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    TYPE: ClassVar[str] = "decision"

    time_s: float
    action: str  # "kept", "rolled back" or "left alone"
    reason: str  # Why it searched.
    summary: str
    changes: dict[str, Any] = field(default_factory=dict)
    findings: tuple[str, ...] = ()
    gates: tuple[Gate, ...] = ()


@dataclass(frozen=True, slots=True)
class Proposal:
    settings: Settings | None
    findings: tuple[str, ...] = ()
    fault: str = ""


class TunedServer(Protocol):
    """What the controller needs of a running server."""

    def now_s(self) -> float: ...

    def wait(self, seconds: float) -> None: ...

    def records(self) -> Records:
        """Those of the most recently finished requests."""

    def configure(self, settings: Settings) -> None: ...

    def propose(self, current: Settings, window: Records) -> Proposal: ...


@dataclass(slots=True)
class _Slice:
    """A time in which the server ran one side's settings, and the requests that arrived in it."""

    from_s: float
    to_s: float
    records: Records = ()


@dataclass
class Controller:
    server: TunedServer
    settings: Settings
    goal: Goal
    slice_s: float
    on_decision: Callable[[Decision], None]
    state: str = "Watching the traffic."
    _known: Records = ()  # The traffic that the last decision was about.
    _since_s: float = 0.0
    _random: random.Random = field(default_factory=random.Random)

    def poll(self) -> None:
        """Steady traffic is searched once: each further test is a chance for noise to win."""
        window = self._arrived(self._since_s, self.server.now_s())[-WINDOW_REQUESTS:]
        if len(window) < LEAST_REQUESTS:
            return
        if not self._known:
            self._tune(window, "This traffic has not been searched yet.")
        elif changes := list(drift.changes(self._known, latest := window[-LEAST_REQUESTS:])):
            self._tune(latest, f"The traffic has drifted: {'; '.join(changes)}.")

    def _tune(self, window: Records, reason: str) -> None:
        self.state = "Searching, in time that the server does not need."
        proposal = self.server.propose(self.settings, window)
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
                gates = self._ab_test(candidate, in_words(changes))
                if wins := all(gate.passed for gate in gates):
                    self.settings = candidate
            finally:
                self.server.configure(self.settings)
            action = "kept" if wins else "rolled back"
            summary = f"Tried {in_words(changes)}, and {'kept it' if wins else action}."
            decision = replace(
                decision, action=action, summary=summary, changes=changes, gates=gates
            )
        self._known = () if proposal.fault else window  # After a fault, new traffic tries again.
        self._since_s = self.server.now_s()
        self.state = "Watching the traffic."
        self.on_decision(replace(decision, time_s=self._since_s))

    def _ab_test(self, candidate: Settings, name: str) -> tuple[Gate, ...]:
        rounds: list[tuple[_Slice, _Slice]] = []  # The current settings', then the candidate's.
        for number in range(ROUNDS):
            self.state = f"Trying {name}: round {number + 1} of {ROUNDS}."
            sides = self.settings, candidate
            slices = {side: self._run_slice(sides[side]) for side in self._random.sample([0, 1], 2)}
            rounds.append((slices[0], slices[1]))
            self.server.configure(self.settings)
            self.server.wait(_SETTLING_SHARE * self.slice_s)
            if is_hopeless(self.goal, *self._records_by_side(rounds)):
                break
        else:
            self.server.wait(self.slice_s)  # The slowest requests end last, and matter most.
        return tuple(traffic_gates(self.goal, *self._records_by_side(rounds)))

    def _run_slice(self, settings: Settings) -> _Slice:
        self.server.configure(settings)
        began_s = self.server.now_s()
        self.server.wait(self.slice_s)
        return _Slice(began_s + _SETTLING_SHARE * self.slice_s, self.server.now_s())

    def _records_by_side(
        self, rounds: list[tuple[_Slice, _Slice]]
    ) -> tuple[list[Records], list[Records]]:
        """For each round in which both sides had enough requests."""
        for each in chain(*rounds):  # A busy server drops old records, so keep the fuller list.
            each.records = max(self._arrived(each.from_s, each.to_s), each.records, key=len)
        full = [r for r in rounds if all(len(s.records) >= _LEAST_SLICE_REQUESTS for s in r)]
        return [current.records for current, _ in full], [tried.records for _, tried in full]

    def _arrived(self, from_s: float, to_s: float) -> Records:
        records = (r for r in self.server.records() if from_s <= r.arrival_s < to_s)
        return sorted(filter(self._counts, records), key=lambda record: record.arrival_s)

    def _counts(self, record: RequestRecord) -> bool:
        """A cancelled request counts, as a failure, only if it had waited past the target."""
        if record.outcome is Outcome.CANCELLED:
            waited_ms = record.latency.ttft_ms or record.latency.total_ms or 0
            return waited_ms > self.goal.target.ttft_ms
        return record.outcome is not Outcome.INVALID
