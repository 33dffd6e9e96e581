"""Adds drafts to a step that has time for them, and learns from how they fared."""

from collections.abc import Sequence

from firstword.serving.engine.speculation.drafter import Draft, Drafter
from firstword.serving.scheduling.cost import StepShape
from firstword.serving.scheduling.draft_budget import DraftBudget
from firstword.serving.scheduling.scheduler import Progress, Scheduler
from firstword.serving.scheduling.step import Step
from firstword.serving.scheduling.task import Task

LONGEST_DRAFT = 15


class Speculator:
    def __init__(self, scheduler: Scheduler, drafters: Sequence[Drafter]) -> None:
        self._scheduler, self._drafters = scheduler, drafters
        self._drafts: dict[int, Draft] = {}

    def make_room(self, step: Step) -> bool:
        """False if the machine has better things to do: any prompt to read comes first."""
        scheduler = self._scheduler
        tasks = [scheduler.tasks[segment.task_id] for segment in step.segments]
        self._drafts = {}
        only_streams = all(task.generated and task.remaining == 1 for task in tasks)
        if self._drafters and only_streams and not scheduler.readers:
            self._drafts = {t.id: Draft(t, scheduler.make_room(t, LONGEST_DRAFT)) for t in tasks}
        return bool(self._drafts)

    def draft(self, step: Step) -> dict[int, list[int]]:
        """It may run a model, and changes nothing in the scheduler, so it needs no lock."""
        scheduler, drafts = self._scheduler, list(self._drafts.values())
        most_tokens = scheduler.limits.max_num_batched_tokens
        budget = DraftBudget(scheduler.cost, StepShape.of(step.segments), most_tokens)
        for drafter in self._drafters:
            drafter.extend(drafts, budget, hurry=lambda: bool(scheduler.readers))
        return {draft.task.id: draft.tokens for draft in drafts if draft.tokens}

    def learn(self, progress: Progress) -> None:
        if draft := self._drafts.pop(progress.task.id, None):
            for index, token, rate in draft.bets:
                if index < len(progress.samples):
                    rate.observe(progress.samples[index].token == token)

    def forget(self, task: Task) -> None:
        for drafter in self._drafters:
            drafter.forget(task)
