"""Searches Firstword's own settings in the simulator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from firstword.config_file import differences, in_words
from firstword.errors import FirstwordError
from firstword.records.record import Outcome, RequestRecord
from firstword.serving.scheduling.policies import Deadline
from firstword.settings import PolicyName, Settings, Speculate
from firstword.tools.simulator.clients import TrafficWindow, simulate
from firstword.tools.simulator.speed import Speed
from firstword.tools.tuning.gates import LEAST_GAIN
from firstword.tools.tuning.goal import Goal
from firstword.tools.tuning.profile import unqueued_ms
from firstword.tools.tuning.study import Choices, Space, Study, Trial
from firstword.tools.tuning.windows import thinned

_PACE_MARGIN = 0.95  # Aim this far under the TPOT target, since the simulator is not exact.
_NEGLIGIBLE = 0.01
_SHORTLIST = 5
_LOAD_SHARES = (0.8, 0.6, 0.4, 0.2, 0.1)


@dataclass(frozen=True)
class SimulatedSearch:
    current: Settings
    # For the current settings, and for each other precision and thread count that was timed.
    speeds: Mapping[Settings, Speed]
    goal: Goal
    windows: Sequence[TrafficWindow]

    @cached_property
    def baseline(self) -> list[RequestRecord]:
        records = self._simulate({}, self.windows)
        if 2 * sum(record.outcome is Outcome.INVALID for record in records) > len(records):
            raise FirstwordError(
                f"Most of these prompts are longer than the context of "
                f"{self.speeds[self.current].context_tokens:,} tokens. Try --length-scale."
            )
        return records

    def finalists(
        self, study: Study, seconds: float, most: int, on_trial: Callable[[Trial], None]
    ) -> dict[Settings, float]:
        """The settings that promise a gain, each with its TTFT over that of the current ones."""
        study.search(self._space(), self._score, seconds, {}, on_trial)
        ranking = [trial.choices for trial in study.ranking]
        # The best of many noisy scores is biased, so the leaders are scored again with new noise.
        best = min(ranking[:_SHORTLIST], key=lambda choices: self._score(choices, noise_seed=1))
        # Another precision or policy may fail a gate, so the runner-up is the best without them.
        kind = self._kind(best)
        leaders = [best, *(c for c in ranking if kind != self._kind(c) == self._kind({}))]
        found, current_score = {}, self._score({}, noise_seed=2)
        current_ms = self.goal.ttft_ms(self._simulate({}, self.windows, noise_seed=2))
        for choices in map(self._pruned, leaders[:most]):
            records = self._simulate(choices, self.windows, noise_seed=2)
            ratio = self.goal.ttft_ms(records) / current_ms
            if ratio < 1 - LEAST_GAIN and self._score_of(records) < current_score:
                found[self._settings(choices)] = ratio
        return found

    def reach(self, study: Study) -> str | None:
        """What this machine can do, if even the best settings miss the target."""
        goal, best = self.goal, study.ranking[0].choices
        records, target_ms = self._simulate(best, self.windows), goal.target.ttft_ms
        if goal.ttft_ms(records) <= target_ms:
            return None
        missed = (
            f"This machine cannot hold {goal.name} within {target_ms:,.0f} ms on this traffic. "
            f"By simulation it can hold about {goal.ttft_ms(records):,.0f} ms"
        )
        for share in _LOAD_SHARES if unqueued_ms(goal, records) <= target_ms else ():
            lighter = [thinned(window, share) for window in self.windows]
            if goal.ttft_ms(self._simulate(best, lighter)) <= target_ms:
                return f"{missed}, or the target at {share:.0%} of this load."
        return (
            f"{missed}. Reading the prompts alone takes {unqueued_ms(goal, records):,.0f} ms, so "
            "it takes shorter prompts, a smaller model or a faster machine."
        )

    def describe(self, choices: Choices) -> str:
        return in_words(differences(self._settings(choices), self.current)) or "as they are"

    @cached_property
    def _machines(self) -> dict[str, Settings]:
        """The timed settings by name. An index could mean other settings in a resumed study."""
        return {in_words(differences(each, self.current)): each for each in self.speeds}

    def _space(self) -> Space:
        usual_s = Deadline().default_prefill_s(self.speeds[self.current].steps.estimate())
        return {
            "policy": CategoricalDistribution(get_args(PolicyName)),
            "step_s": FloatDistribution(0.004, max(1.0, round(4 * usual_s)), log=True),
            "streaming_share": FloatDistribution(0.1, 1.0),
            "short_first": FloatDistribution(0.1, 100.0, log=True),
            "max_num_seqs": IntDistribution(2, 256, log=True),
            "max_num_batched_tokens": IntDistribution(32, 8192, log=True),
            "protected_share": FloatDistribution(0.1, 1.0),
            "speculate": CategoricalDistribution(get_args(Speculate)),
            "machine": CategoricalDistribution(list(self._machines)),
        }

    def _kind(self, choices: Choices) -> tuple[object, ...]:
        settings = self._settings(choices)
        return settings.precision, settings.policy

    def _pruned(self, choices: Choices) -> Choices:
        """Drops each choice that makes no difference to the score."""
        good_enough = self._score(choices) + _NEGLIGIBLE
        for name in list(choices):
            without = {other: value for other, value in choices.items() if other != name}
            same = self._settings(without) == self._settings(choices)
            if same or self._score(without) <= good_enough:
                choices = without
        return choices

    def _settings(self, choices: Choices) -> Settings:
        fields = dict(choices)
        timed = self._machines.get(fields.pop("machine", ""), self.current)
        settings: Settings = replace(timed, **fields)
        return replace(settings, draft_model=None) if settings.speculate == "off" else settings

    def _simulate(
        self, choices: Choices, windows: Sequence[TrafficWindow], noise_seed: int = 0
    ) -> list[RequestRecord]:
        speed = self.speeds[self._machines.get(choices.get("machine", ""), self.current)]
        settings = self._settings(choices)
        return [
            record
            for index, window in enumerate(windows)
            for record in simulate(speed, settings, window, noise_seed=100 * noise_seed + index)
        ]

    def _score(self, choices: Choices, noise_seed: int = 0) -> float:
        return self._score_of(self._simulate(choices, self.windows, noise_seed))

    def _score_of(self, records: Sequence[RequestRecord]) -> float:
        goal = self.goal
        slowest_ms = max(_PACE_MARGIN * goal.target.tpot_ms, goal.tpot_ms(self.baseline))
        return goal.score(records, slowest_ms)
