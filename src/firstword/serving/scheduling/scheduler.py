"""Keeps the tasks, plans each step and takes in its result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from firstword.errors import Overloaded
from firstword.serving.scheduling.cache import PrefixCache
from firstword.serving.scheduling.cost import CostModel, StepShape
from firstword.serving.scheduling.planner import Limits, Planner
from firstword.serving.scheduling.policies import Policy, Queue, streaming_load
from firstword.serving.scheduling.request import Purpose, Request
from firstword.serving.scheduling.shortlist import Shortlist
from firstword.serving.scheduling.step import Sample, Segment, Step, StepResult
from firstword.serving.scheduling.task import Finish, Task

REFRESHED_EACH_STEP = 4  # Readers that look for what others have cached since they came.
MEMORY_S = 4.0  # How far back `punctual_share` looks.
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
    """Steps alternate `plan` and `apply`. Between the two, only `add` and `speculate` may come."""

    def __init__(self, cache: PrefixCache, cost: CostModel, policy: Policy, limits: Limits) -> None:
        self.cache, self.cost, self.policy, self.limits = cache, cost, policy, limits
        self.tasks: dict[int, Task] = {}
        self.streams: list[Task] = []
        self.readers: list[Task] = []
        self.background: list[Task] = []
        self.pinned: list[Task] = []
        self.preemptions = 0
        self._shortlist = Shortlist()
        self._ids = count()
        self._refreshed = 0
        self._usual_reply_tokens = 128.0
        self._oldest_served_s, self._refused_s = 0.0, -math.inf
        self._punctual_share, self._punctual_at_s = 0.0, 0.0

    def add(self, request: Request, now_s: float) -> Task:
        """Raises Overloaded if the request would wait too long for others."""
        if len(self.tasks) >= self.limits.max_queue:
            raise Overloaded(f"{self.limits.max_queue} requests are queued", retry_after_s=1)
        task = Task(next(self._ids), request, self._usual_reply_tokens)
        task.reply_s = task.expected_tokens * self.cost.streaming_s(len(task.tokens))
        self._refresh(task)
        wait_s = 0.0 if request.admitted else self._wait_s(task, now_s)
        if wait_s > self.limits.max_wait_s:
            self.cache.release(task.lease)
            if task.reading_s < request.targets.ttft_s / 2:
                self._refused_s = now_s
            raise Overloaded(
                f"the wait would be about {wait_s:.1f} s, and the limit is "
                f"{self.limits.max_wait_s:g} s",
                retry_after_s=min(wait_s - self.limits.max_wait_s, self.limits.max_wait_s),
            )
        if not self.readers:
            self._oldest_served_s = now_s
        self.tasks[task.id] = task
        self._group(task).append(task)
        if not task.background:
            self._shortlist.welcome(task)
        return task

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
            self.cache.release(task.lease)
        if task.generated:
            self._usual_reply_tokens += (task.generated - self._usual_reply_tokens) / 16

    def plan(self, now_s: float) -> Step | None:
        for _ in range(min(REFRESHED_EACH_STEP, len(self.readers))):
            self._refreshed += 1
            self._refresh(self.readers[self._refreshed % len(self.readers)])
        choice = self.policy.choose(self._queue(self._shortlist.of(self.readers), now_s))
        self._shortlist.keep_leaders(choice.readers)
        planner = Planner(self.cache, self.cost, self.limits, self.readers)
        planner.fill(self.streams, choice, self.background)
        self.preemptions += planner.preemptions
        segments, copies = planner.segments, self.cache.take_copies()
        if not segments and not copies:
            return None
        abandonable = any(self.tasks[segment.task_id].background for segment in segments)
        return Step(segments, copies, now_s, abandonable)

    def make_room(self, task: Task, drafts: int) -> int:
        """For drafts after a task's last token, without preempting. Says how many fit."""
        drafts = min(drafts, task.request.max_tokens - task.generated - 1)
        return self.cache.reserve(task.lease, len(task.tokens) + drafts) - len(task.tokens)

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
        load, elapsed_s = StepShape.of(step.segments), now_s - step.planned_s
        self._account(step, load, now_s)
        self.cost.observe(load, elapsed_s)
        return [
            self._advance(segment, samples, now_s)
            for segment, samples in zip(step.segments, result.samples, strict=True)
        ]

    def fast_forward(self, tokens: Sequence[int], began_s: float, now_s: float) -> None:
        """For the simulator, in place of a step for each token: every stream draws these.

        The streams must have been alone, must have made room, and must all go on afterwards.
        """
        self.cost.observe(streaming_load(self.streams), (now_s - began_s) / len(tokens))
        punctual = sum((task.first_token_s or 0) <= task.deadline_s for task in self.streams)
        self._note_punctual(punctual / len(self.streams), now_s - began_s, now_s)
        for task in self.streams:
            task.tokens += tokens
            task.next_draw += len(tokens)
            self.cache.publish(task.lease, task.tokens, len(task.tokens) - 1)

    def _wait_s(self, newcomer: Task, now_s: float) -> float:
        """For the readers ahead of it, and for a stream to end if there is no room for another."""
        wait_s = self.policy.wait_s(newcomer, self._queue(self.readers, now_s))
        if not self.streams or newcomer.request.max_tokens <= 1:
            return wait_s
        seats = self.limits.max_num_seqs - len(self.streams)
        if seats > 0 and self.policy.choose(self._queue((), now_s)).new_streams:
            return wait_s
        steps = min(stream.expected_tokens for stream in self.streams)
        return wait_s + steps * self.cost.seconds(streaming_load(self.streams))

    def _account(self, step: Step, load: StepShape, now_s: float) -> None:
        """A reader's own time is what its segment would have taken alone. The rest is waiting."""
        elapsed_s, punctual_tokens, first_reader = now_s - step.planned_s, 0, None
        for segment in step.segments:
            task = self.tasks[segment.task_id]
            if not task.generated:
                share = self.cost.seconds(StepShape.of([segment])) / self.cost.seconds(load)
                task.prefill_s += share * elapsed_s
                first_reader = first_reader or task
                task.cached_tokens = max(0, task.cached_tokens - len(segment.tokens))
            if not task.background and (task.first_token_s or now_s) <= task.deadline_s:
                punctual_tokens += len(segment.tokens)
        if self.readers and first_reader is self.readers[0]:
            self._oldest_served_s = now_s  # What others leave of a step does not count as a turn.
        self._note_punctual(punctual_tokens / load.tokens, elapsed_s, now_s)

    def _note_punctual(self, share: float, elapsed_s: float, now_s: float) -> None:
        recent = share * -math.expm1(-elapsed_s / MEMORY_S)
        self._punctual_share = self._recent_punctual_share(now_s) + recent
        self._punctual_at_s = now_s

    def _advance(self, segment: Segment, samples: Sequence[Sample], now_s: float) -> Progress:
        task = self.tasks[segment.task_id]
        scored = sum(draw.given is not None for draw in segment.draws)
        computed = segment.start + len(segment.tokens) - segment.drafts
        guesses = segment.tokens[len(segment.tokens) - segment.drafts :]
        finish, drawn = None, []
        if computed == len(task.tokens) and not task.request.max_tokens:
            finish, samples = Finish.LENGTH, samples[:scored]
        for sample, guess in zip(samples[scored:], [*guesses, None], strict=False):
            if task.first_token_s is None:
                self._group(task).remove(task)
                self.streams.append(task)
                task.first_token_s = now_s
            drawn.append(sample)
            finish = task.append(sample.token)
            if finish or sample.token != guess:
                break
            computed += 1
        task.next_draw += scored + len(drawn)
        self.cache.publish(task.lease, task.tokens, computed)
        task.reading_s = self.cost.reading_s(task.computed, len(task.tokens))
        if finish:
            self.remove(task)
        return Progress(task, samples[:scored], drawn, finish, segment.drafts)

    def _refresh(self, task: Task) -> None:
        self.cache.follow(task.lease, task.tokens, task.reusable)
        task.reading_s = self.cost.reading_s(task.computed, len(task.tokens))

    def _group(self, task: Task) -> list[Task]:
        if task.background:
            return self.background
        return self.readers if task.first_token_s is None else self.streams

    def _recent_punctual_share(self, now_s: float) -> float:
        return self._punctual_share * math.exp(min(0, self._punctual_at_s - now_s) / MEMORY_S)

    def _queue(self, readers: Sequence[Task], now_s: float) -> Queue:
        return Queue(
            now_s=now_s,
            cost=self.cost,
            streams=self.streams,
            readers=readers,
            oldest_served_s=self._oldest_served_s,
            punctual_share=self._recent_punctual_share(now_s),
            max_wait_s=self.limits.max_wait_s,
            overloaded=now_s - self._refused_s < OVERLOAD_MEMORY_S,
        )
