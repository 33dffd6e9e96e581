"""From traffic to a verdict, for Firstword and for any other engine."""

import math
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from firstword.config_file import differences, in_words
from firstword.errors import FirstwordError
from firstword.records.record import RequestRecord
from firstword.settings import Settings
from firstword.tools.launching import ServerFailed, own_command
from firstword.tools.simulator.calibration import Calibrator
from firstword.tools.tuning.ab_test import LEAST_ROUND_REQUESTS, OVERHEAD_S, ABTest, Variant
from firstword.tools.tuning.gates import LEAST_GAIN
from firstword.tools.tuning.goal import Goal, errors
from firstword.tools.tuning.machines import time_machines
from firstword.tools.tuning.profile import bottleneck, profile_of
from firstword.tools.tuning.recipe import Recipe
from firstword.tools.tuning.rounds import Tester
from firstword.tools.tuning.simulated_search import SimulatedSearch
from firstword.tools.tuning.study import Choices, Study, Trial
from firstword.tools.tuning.windows import Source

FINALISTS = 2
SIMULATED_SHARE, REAL_SEARCH_SHARE = 0.2, 0.45  # Of the budget. The A/B test has the rest.
_WINDOWS, _WINDOW_REQUESTS = 2, 150
_REAL_TRIALS = 12


@dataclass
class TuningVerdict:
    engine: str
    current: Variant
    findings: list[str] = field(default_factory=list)
    changes: dict[Variant, dict[str, Any]] = field(default_factory=dict)  # By candidate.
    study: Study | None = None
    command: str = ""  # Starts another engine with the winner's options.

    @property
    def winner(self) -> Variant | None:
        return next((candidate for candidate in self.changes if candidate.wins), None)

    @property
    def summary(self) -> str:
        if winner := self.winner:
            return f"Change to {in_words(self.changes[winner])}."
        reason = "no candidate passed every gate" if self.changes else "the search found no better"
        return f"Keep what you have: {reason}."

    def conclude(self) -> None:
        """Closes the study, so that the same command starts a new search and does not resume."""
        if self.study:
            self.study.conclude(self.summary, tuple(g for c in self.changes for g in c.gates))


@dataclass(frozen=True)
class Tuner:
    goal: Goal
    source: Source
    study_path: Path
    traffic_facts: object  # Part of the study's key: other traffic must not resume its trials.
    say: Callable[[str], None]

    def tune_own(self, current: Settings, calibrator: Calibrator, seconds: float) -> TuningVerdict:
        end_s, goal = time.monotonic() + seconds, self.goal
        windows = self.source.windows(_WINDOWS, _WINDOW_REQUESTS, unseen=False)
        profile = profile_of(windows)
        verdict = TuningVerdict("firstword", Variant("current", own_command(current)))
        self._note(verdict, f"Traffic: {profile}")
        speeds = time_machines(current, calibrator, any_precision=goal.most_kl is not None)
        search = SimulatedSearch(current, speeds, goal, windows)
        limit = bottleneck(goal, search.baseline, profile, speeds[current])
        self._note(verdict, f"Bottleneck: {limit}")
        study = verdict.study = self._study(current, speeds[current])

        def show(trial: Trial) -> None:
            if trial is study.ranking[0]:
                self.say(f"Trial {len(study.trials)} leads: {search.describe(trial.choices)}.")

        finalists = search.finalists(study, SIMULATED_SHARE * seconds, FINALISTS, show)
        self._note(verdict, f"Searched {len(study.trials)} settings in the simulator.")
        if reach := search.reach(study):
            self._note(verdict, reach)
        for number, (settings, ratio) in enumerate(finalists.items(), 1):
            candidate = Variant(f"candidate {number}", own_command(settings))
            verdict.changes[candidate] = changes = differences(settings, current)
            gain = f"{goal.name} {1 - ratio:.0%} lower, by simulation"
            self._note(verdict, f"Candidate {number}: {in_words(changes)} ({gain}).")
        return self._decide(verdict, Tester(goal), end_s)

    def tune_other(self, recipe: Recipe, model: str, seconds: float) -> TuningVerdict:
        end_s, goal, tester = time.monotonic() + seconds, self.goal, Tester(self.goal)
        current = Variant("current", recipe.command(model, recipe.current))
        verdict = TuningVerdict(recipe.name, current)
        windows = self.source.windows(_WINDOWS, _WINDOW_REQUESTS, unseen=False)
        self._note(verdict, f"Traffic: {profile_of(windows)}")
        traffic_s = REAL_SEARCH_SHARE * seconds / _REAL_TRIALS - OVERHEAD_S
        requests = max(2 * LEAST_ROUND_REQUESTS, round(traffic_s * self.source.rate))
        [window] = self.source.windows(1, requests, unseen=False)
        study = verdict.study = self._study(recipe, model, requests)
        latest: list[RequestRecord] = []

        def score(choices: Choices) -> float:
            try:
                trial_round = tester.run(recipe.command(model, choices), window)
            except ServerFailed as error:
                if choices == recipe.current:
                    raise FirstwordError(f"{recipe.name} does not run as it is: {error}") from None
                raise
            fits = trial_round.peak_bytes <= (goal.memory_bytes or math.inf)
            if not fits and choices != recipe.current:
                raise ServerFailed("it took more than --memory.")
            latest[:] = trial_round.records
            return goal.score(latest, goal.target.tpot_ms)

        def show(trial: Trial) -> None:
            end = trial.fault or (
                f"{goal.name} {goal.ttft_ms(latest):,.0f} ms, TPOT {goal.tpot_ms(latest):,.0f} ms, "
                f"{errors(latest)} failed."
            )
            self.say(f"Trial {len(study.trials)}, {in_words(trial.choices) or 'as it is'}: {end}")

        study.search(recipe.space, score, REAL_SEARCH_SHARE * seconds, recipe.current, show)
        failed = len(study.trials) - len(study.ranking)
        self._note(verdict, f"Ran {len(study.trials)} settings, of which {failed} failed.")
        to_beat = (study.trials[0].score or 0) - LEAST_GAIN  # The first ran the current options.
        better = (trial for trial in study.ranking[:FINALISTS] if (trial.score or 0) < to_beat)
        for number, trial in enumerate(better, 1):
            candidate = Variant(f"candidate {number}", recipe.command(model, trial.choices))
            verdict.changes[candidate] = trial.choices
            self._note(verdict, f"Candidate {number}: {in_words(trial.choices)}.")
        if winner := self._decide(verdict, tester, end_s).winner:
            variables = [f"{name}={value}" for name, value in recipe.environment.items()]
            words = recipe.words(model, "PORT", verdict.changes[winner])
            verdict.command = shlex.join(["env"] * bool(variables) + variables + words)
        return verdict

    def compare(self, verdicts: Sequence[TuningVerdict], seconds: float) -> list[Variant]:
        """Runs the engines in turns, each with its best settings."""
        best = [Variant(v.engine, (v.winner or v.current).command) for v in verdicts]
        ABTest(self.goal, self.source, Tester(self.goal), self.say).compare(best, seconds)
        return best

    def _decide(self, verdict: TuningVerdict, tester: Tester, end_s: float) -> TuningVerdict:
        if verdict.changes:
            ab_test = ABTest(self.goal, self.source, tester, self.say)
            ab_test.challenge(verdict.current, list(verdict.changes), end_s - time.monotonic())
            best_ms = self.goal.ttft_ms((verdict.winner or verdict.current).records)
            if best_ms > (target_ms := self.goal.target.ttft_ms):
                held = f"{self.goal.name} was {best_ms:,.0f} ms in real runs"
                self._note(verdict, f"The target of {target_ms:,.0f} ms is not met: {held}.")
        return verdict

    def _study(self, *facts: object) -> Study:
        study = Study(self.study_path, self.goal, self.traffic_facts, *facts)
        if study.trials:
            self.say(f"Resuming after {len(study.trials)} trials in {self.study_path}.")
        return study

    def _note(self, verdict: TuningVerdict, finding: str) -> None:
        verdict.findings.append(finding)
        self.say(finding)
