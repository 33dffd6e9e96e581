"""Servers take turns on traffic that no search has seen, and the gates judge them."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from firstword.errors import FirstwordError
from firstword.records.record import RequestRecord
from firstword.tools.launching import Command, ServerFailed
from firstword.tools.tuning.agreement import tokens_gate
from firstword.tools.tuning.gates import Gate, log_ratios, memory_gate, traffic_gates
from firstword.tools.tuning.goal import Goal, Records
from firstword.tools.tuning.rounds import Round, Tester
from firstword.tools.tuning.windows import Source

ROUNDS = 8
LEAST_ROUND_REQUESTS = 5
OVERHEAD_S = 6.0  # To start a server, fill its cache and let it drain, until that has been timed.
_NOTICEABLE_S = 90.0
_OPEN_ROUNDS = 2  # After these, only the best candidate goes on.


@dataclass(eq=False)
class Contender:
    name: str
    command: Command
    rounds: list[Round] = field(default_factory=list)
    fault: str = ""
    gates: list[Gate] = field(default_factory=list)

    @property
    def by_round(self) -> list[Records]:
        return [each.records for each in self.rounds]

    @property
    def records(self) -> list[RequestRecord]:
        return [record for each in self.rounds for record in each.records]

    @property
    def peak_bytes(self) -> int:
        return max(each.peak_bytes for each in self.rounds)

    @property
    def wins(self) -> bool:
        return bool(self.gates) and all(gate.passed for gate in self.gates)


@dataclass(frozen=True)
class ABTest:
    goal: Goal
    source: Source
    tester: Tester
    say: Callable[[str], None]

    def challenge(
        self, current: Contender, candidates: Sequence[Contender], seconds: float
    ) -> None:
        """Leaves each candidate with its gates."""

        def narrowed(field: list[Contender]) -> list[Contender]:
            if current.fault:
                raise FirstwordError(f"The current settings do not run: {current.fault}")
            left = [c for c in field[1:] if self._has_a_chance(current, c, len(candidates))]
            if len(current.rounds) >= _OPEN_ROUNDS:
                left = sorted(left, key=lambda each: self._lag(current, each))[:1]
            return [current, *left] if left else []

        turns = 2 * ROUNDS + _OPEN_ROUNDS * (len(candidates) - 1)
        self._play([current, *candidates], turns, seconds, narrowed, with_answers=True)
        for candidate in candidates:
            candidate.gates = self._gates(current, candidate, len(candidates))

    def compare(self, contenders: Sequence[Contender], seconds: float) -> None:
        def running(field: list[Contender]) -> list[Contender]:
            return [contender for contender in field if not contender.fault]

        self._play(list(contenders), ROUNDS * len(contenders), seconds, running, with_answers=False)

    def _play(
        self,
        field: list[Contender],
        turns: int,
        seconds: float,
        narrowed: Callable[[list[Contender]], list[Contender]],
        *,
        with_answers: bool,
    ) -> None:
        end_s, overhead_s = time.monotonic() + seconds, OVERHEAD_S
        for number in range(ROUNDS):
            traffic_s = (end_s - (began_s := time.monotonic())) / max(1, turns) - overhead_s
            requests = max(LEAST_ROUND_REQUESTS, round(traffic_s * self.source.rate))
            stretch = self.source.stretches(ROUNDS, requests, unseen=True)[number]
            # In any fixed order, one good spell of the machine can win a side several rounds.
            for contender in random.sample(field, len(field)):
                try:
                    asks = with_answers and not number
                    contender.rounds.append(
                        self.tester.run(contender.command, stretch, with_answers=asks)
                    )
                except ServerFailed as error:
                    contender.fault = str(error)
            self.say(f"Round {number + 1} of {ROUNDS}: {', '.join(map(self._latest, field))}.")
            traffic_s = (stretch.point.requests or 0) / self.source.rate
            overhead_s = (time.monotonic() - began_s) / len(field) - traffic_s
            turns -= len(field)
            needed_s = turns * (overhead_s + LEAST_ROUND_REQUESTS / self.source.rate)
            if not number and (over_s := time.monotonic() + needed_s - end_s) > _NOTICEABLE_S:
                self.say(
                    f"Servers start slowly, so this runs {over_s / 60:.0f} minutes over budget."
                )
            if not (field := narrowed(field)):
                return

    def _latest(self, contender: Contender) -> str:
        if contender.fault:
            return f"{contender.name} failed"
        return f"{contender.name} {self.goal.ttft_ms(contender.rounds[-1].records):,.0f} ms"

    def _lag(self, current: Contender, candidate: Contender) -> tuple[bool, float]:
        *others, _ = traffic_gates(self.goal, current.by_round, candidate.by_round)
        ratios = log_ratios(self.goal, current.by_round, candidate.by_round)
        return not all(gate.passed for gate in others), fmean(ratios)

    def _has_a_chance(self, current: Contender, candidate: Contender, candidates: int) -> bool:
        """No later round mends these."""
        gates = self._gates(current, candidate, candidates)
        return all(gate.passed for gate in gates if gate.name in ("runs", "tokens", "memory"))

    def _gates(self, current: Contender, candidate: Contender, candidates: int) -> list[Gate]:
        if candidate.fault:
            return [Gate("runs", False, candidate.fault)]
        played = current.by_round[: len(candidate.rounds)]
        return [
            tokens_gate(current.rounds[0].answers, candidate.rounds[0].answers, self.goal.most_kl),
            memory_gate(self.goal, candidate.peak_bytes),
            *traffic_gates(self.goal, played, candidate.by_round, candidates),
        ]


def least_contest_s(source: Source) -> float:
    return 2 * ROUNDS * (LEAST_ROUND_REQUESTS / source.rate + OVERHEAD_S / 2)
