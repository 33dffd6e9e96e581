"""Keeps the tasks, plans each step and takes in its result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from firstword.errors import Overloaded
from firstword.serving.scheduling.cache import PrefixCache
from firstword.serving.scheduling.cost import CostModel, StepShape
from firstword.serving.scheduling.planner import Planner
from firstword.serving.scheduling.policies import Queue, decode_shape, policy_for
from firstword.serving.scheduling.request import Purpose, Request
from firstword.serving.scheduling.shortlist import Shortlist
from firstword.serving.scheduling.step import Sample, Segment, Step, StepResult
from firstword.serving.scheduling.task import Finish, Task
from firstword.settings import Settings

MAX_TASKS = 2048
REFRESHED_EACH_STEP = 4  # Waiting tasks that look again for a prefix that others have cached.
MEMORY_S = 4.0  # How far back `on_time_share` looks.
OVERLOAD_MEMORY_S = 30.0  # Longer than the lulls that chance leaves in an overload.


@dataclass(frozen=True, slots=True)
class Progress:
    """What a step did for one task."""

    task: Task
    scores: Sequence[Sample]  # Of tokens of the prompt.
    samples: Sequence[Sample]
    finish: Finish | None
    drafted: int = 0


class Scheduler:
    """Steps alternate `plan` and `apply`. Between the two, only drafts may be added."""

    def __init__(self, cache: PrefixCache, cost: CostModel, settings: Settings) -> None:
        self.cache, self.cost = cache, cost
        self.configure(settings)
        self.tasks: dict[int, Task] = {}
        self.decoding: list[Task] = []  # Past their first token.
        self.prefilling: list[Task] = []  # Waiting for it, in order of arrival.
        self.background: list[Task] = []  # Read-aheads, which nobody waits for.
        self.pinned: list[Task] = []
        self.preemptions = 0
        self._shortlist = Shortlist()
        self._ids = count()
        self._refreshed = 0
        self._usual_reply_tokens = 128.0
        self._oldest_served_s, self._refused_s = 0.0, -math.inf
        self._on_time_share, self._on_time_at_s = 0.0, 0.0

    def configure(self, settings: Settings) -> None:
        """Takes effect from the next step. Tasks under way go on undisturbed."""
        self.settings, self.policy = settings, policy_for(settings)
        self.cache.protected_share = settings.protected_share

    def add(self, requests: Sequence[Request], now_s: float) -> list[Task]:
        """Admits all of them, or raises Overloaded if the first would wait too long for others."""
        if len(self.tasks) + len(requests) > MAX_TASKS:
            raise Overloaded(f"{MAX_TASKS} requests are queued", retry_after_s=1)
        tasks = [self._new_task(requests[0])]
        self._check_wait(tasks[0], now_s)
        tasks += map(self._new_task, requests[1:])
        if not self.prefilling:
            self._oldest_served_s = now_s
        for task in tasks:
            self.tasks[task.id] = task
            self._group(task).append(task)
            if not task.background:
                self._shortlist.add(task)
        return tasks

    def remove(self, task: Task) -> None:
        """Ends a task, if it has not ended. What it computed stays cached."""
        if self.tasks.pop(task.id, None) is None:
            return
        self._group(task).remove(task)
        task.ended = True
        if not task.generated:
            task.cached_tokens = max(0, task.cached_tokens - task.remaining)
        if task.request.purpose is Purpose.PIN and not task.remaining:
            self.pinned.append(task)
        else:
            self.cache.release(task.page_table)
        if task.generated:
            self._usual_reply_tokens += (task.generated - self._usual_reply_tokens) / 16

    def plan(self, now_s: float) -> Step | None:
        for _ in range(min(REFRESHED_EACH_STEP, len(self.prefilling))):
            self._refreshed += 1
            self._refresh(self.prefilling[self._refreshed % len(self.prefilling)])
        ordering = self.policy.choose(self._queue(self._shortlist.of(self.prefilling), now_s))
        self._shortlist.keep_leaders(ordering.prefilling)
        planner = Planner(self.cache, self.cost, self.settings, self.prefilling)
        planner.fill(self.decoding, ordering, self.background)
        self.preemptions += planner.preemptions
        segments, copies = planner.segments, self.cache.take_copies()
        if not segments and not copies:
            return None
        abandonable = any(self.tasks[segment.task_id].background for segment in segments)
        return Step(segments, copies, now_s, abandonable)

    def make_room(self, task: Task, drafts: int) -> int:
        """Reserves pages for drafts, without preempting. Returns how many drafts fit."""
        drafts = min(drafts, task.request.max_tokens - task.generated - 1)
        return self.cache.reserve(task.page_table, len(task.tokens) + drafts) - len(task.tokens)

    def speculate(self, step: Step, drafts: Mapping[int, Sequence[int]], now_s: float) -> Step:
        """Adds drafts, by task, for which `make_room` has been called."""
        segments = [
            self.tasks[segment.task_id].segment(len(segment.tokens), drafts[segment.task_id])
            if segment.task_id in drafts
            else segment
            for segment in step.segments
        ]
        return replace(step, segments=segments, planned_s=now_s)

    def apply(self, step: Step, result: StepResult, now_s: float) -> list[Progress]:
        if not step.segments:
            return []
        shape, elapsed_s = StepShape.of(step.segments), now_s - step.planned_s
        self._account(step, shape, now_s)
        self.cost.observe(shape, elapsed_s)
        return [
            self._advance(segment, samples, now_s)
            for segment, samples in zip(step.segments, result.samples, strict=True)
        ]

    def fast_forward(self, tokens: Sequence[int], began_s: float, now_s: float) -> None:
        """For the simulator: one decode step for each of `tokens`, which every task draws.

        All tasks must be decoding, must have made room, and must go on afterwards.
        """
        self.cost.observe(decode_shape(self.decoding), (now_s - began_s) / len(tokens))
        on_time = sum((task.first_token_s or 0) <= task.deadline_s for task in self.decoding)
        self._note_on_time(on_time / len(self.decoding), now_s - began_s, now_s)
        for task in self.decoding:
            task.tokens += tokens
            task.next_draw += len(tokens)
            self.cache.publish(task.page_table, task.tokens, len(task.tokens) - 1)

    def _new_task(self, request: Request) -> Task:
        task = Task(next(self._ids), request, self._usual_reply_tokens)
        task.decode_s = task.expected_tokens * self.cost.decode_s(len(task.tokens))
        self._refresh(task)
        return task

    def _check_wait(self, task: Task, now_s: float) -> None:
        wait_s, limit_s = self._wait_s(task, now_s), self.settings.max_wait_s
        if wait_s > limit_s:
            self.cache.release(task.page_table)
            if task.prefill_left_s < task.request.targets.ttft_s / 2:
                self._refused_s = now_s
            raise Overloaded(
                f"the wait would be about {wait_s:.1f} s, and the limit is {limit_s:g} s",
                retry_after_s=min(wait_s - limit_s, limit_s),
            )

    def _wait_s(self, newcomer: Task, now_s: float) -> float:
        """For the prefill ahead of it, and for a reply to end if no more tasks may decode."""
        wait_s = self.policy.wait_s(newcomer, self._queue(self.prefilling, now_s))
        if not self.decoding or newcomer.request.max_tokens <= 1:
            return wait_s
        seats = self.settings.max_num_seqs - len(self.decoding)
        if seats > 0 and self.policy.choose(self._queue((), now_s)).new_decodes:
            return wait_s
        steps = min(task.expected_tokens for task in self.decoding)
        return wait_s + steps * self.cost.seconds(decode_shape(self.decoding))

    def _account(self, step: Step, shape: StepShape, now_s: float) -> None:
        """A task's prefill time is what its segment would take alone. The rest is queueing."""
        elapsed_s, on_time_tokens, first_prefill = now_s - step.planned_s, 0, None
        for segment in step.segments:
            task = self.tasks[segment.task_id]
            if not task.generated:
                share = self.cost.seconds(StepShape.of([segment])) / self.cost.seconds(shape)
                task.prefill_s += share * elapsed_s
                first_prefill = first_prefill or task
                task.cached_tokens = max(0, task.cached_tokens - len(segment.tokens))
            if not task.background and (task.first_token_s or now_s) <= task.deadline_s:
                on_time_tokens += len(segment.tokens)
        if self.prefilling and first_prefill is self.prefilling[0]:
            self._oldest_served_s = now_s  # Only going first counts as its turn.
        self._note_on_time(on_time_tokens / shape.tokens, elapsed_s, now_s)

    def _note_on_time(self, share: float, elapsed_s: float, now_s: float) -> None:
        recent = share * -math.expm1(-elapsed_s / MEMORY_S)
        self._on_time_share = self._recent_on_time_share(now_s) + recent
        self._on_time_at_s = now_s

    def _advance(self, segment: Segment, samples: Sequence[Sample], now_s: float) -> Progress:
        task = self.tasks[segment.task_id]
        scored = sum(draw.given is not None for draw in segment.draws)
        computed = segment.start + len(segment.tokens) - segment.drafts
        drafts = segment.tokens[len(segment.tokens) - segment.drafts :]
        finish, drawn = None, []
        if computed == len(task.tokens) and not task.request.max_tokens:
            finish, samples = Finish.LENGTH, samples[:scored]
        for sample, draft in zip(samples[scored:], [*drafts, None], strict=False):
            if task.first_token_s is None:
                self._group(task).remove(task)
                self.decoding.append(task)
                task.first_token_s = now_s
            drawn.append(sample)
            finish = task.append(sample.token)
            if finish or sample.token != draft:
                break
            computed += 1
        task.next_draw += scored + len(drawn)
        self.cache.publish(task.page_table, task.tokens, computed)
        task.prefill_left_s = self.cost.prefill_s(task.computed, len(task.tokens))
        if finish:
            self.remove(task)
        elif drawn and task.request.constraint:
            task.request.constraint.advance([sample.token for sample in drawn])
        return Progress(task, samples[:scored], drawn, finish, segment.drafts)

    def _refresh(self, task: Task) -> None:
        self.cache.match_prefix(task.page_table, task.tokens, task.reusable)
        task.prefill_left_s = self.cost.prefill_s(task.computed, len(task.tokens))

    def _group(self, task: Task) -> list[Task]:
        if task.background:
            return self.background
        return self.prefilling if task.first_token_s is None else self.decoding

    def _recent_on_time_share(self, now_s: float) -> float:
        return self._on_time_share * math.exp(min(0, self._on_time_at_s - now_s) / MEMORY_S)

    def _queue(self, prefilling: Sequence[Task], now_s: float) -> Queue:
        return Queue(
            now_s=now_s,
            cost=self.cost,
            decoding=self.decoding,
            prefilling=prefilling,
            oldest_served_s=self._oldest_served_s,
            on_time_share=self._recent_on_time_share(now_s),
            max_wait_s=self.settings.max_wait_s,
            overloaded=now_s - self._refused_s < OVERLOAD_MEMORY_S,
        )
