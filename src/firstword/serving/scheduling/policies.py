"""Who goes first, and how long a step may take. A policy chooses and never changes anything."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from firstword.serving.scheduling.cost import CostModel, StepShape
from firstword.serving.scheduling.task import Task

_LATE = 1e9  # Added to a rank in seconds, it puts a task behind all that are on time.
_CROWDED = 0.2  # Of the places for streams.
_priority = attrgetter("priority")


@dataclass(frozen=True, slots=True)
class Queue:
    """What a policy may look at. Tasks are in order of arrival."""

    now_s: float
    cost: CostModel
    streams: Sequence[Task]  # Past their first token. They are in every step.
    readers: Sequence[Task]  # Waiting for it.
    oldest_served_s: float  # When the longest-waiting reader last had a turn, or began to wait.
    punctual_share: float  # Of recent time, how much went to tasks that were on target.
    max_wait_s: float  # What admission promised.
    overloaded: bool  # Lately a request was refused that would have been on time alone.


@dataclass(frozen=True, slots=True)
class Ordering:
    readers: Sequence[Task]
    budget_s: float = math.inf
    new_streams: int = sys.maxsize  # Other readers stop just short of their first token.


class Policy(Protocol):
    def choose(self, queue: Queue) -> Ordering: ...

    def wait_s(self, newcomer: Task, queue: Queue) -> float:
        """How long it would wait for others."""


@dataclass(frozen=True, slots=True)
class FirstComeFirstServed:
    def choose(self, queue: Queue) -> Ordering:
        return Ordering(sorted(queue.readers, key=_priority))

    def wait_s(self, newcomer: Task, queue: Queue) -> float:
        return _work_s(queue.readers, ahead_of=newcomer)


@dataclass(frozen=True, slots=True)
class HighestResponseRatioNext:
    """The reader that has waited longest, relative to the time it needs, goes first."""

    def choose(self, queue: Queue) -> Ordering:
        now_s, readers = queue.now_s, queue.readers
        ranks = [(task.request.arrival_s - now_s) / task.reading_s for task in readers]
        return Ordering(_ranked(readers, ranks))

    def wait_s(self, newcomer: Task, queue: Queue) -> float:
        return _work_s(queue.readers, ahead_of=newcomer)


@dataclass(frozen=True, slots=True, kw_only=True)
class Deadline:
    """Puts as many first tokens on target as it can, while every stream keeps its pace.

    Readers that can still be on time go first. Late ones follow, so that one miss does not cause
    the next. In both groups little uncached work overtakes much, though not for ever, and the
    oldest readers have a turn at least every `patience_s`.
    """

    step_s: float = 0.04  # The step in progress is the least that an arrival waits.
    step_tokens: int = 40
    reading_s: float | None = None  # How long a step reads, in place of what those two come to.
    patience_s: float = 1.2
    pace_margin: float = 0.85  # A step aims at this share of the tightest time per token.
    streaming_share: float = 0.65  # Streams may fill this much of a step; the rest is for reading.
    stretch: float = 4.0  # A second more of reading is like a deadline this many seconds later.
    overload_share: float = 0.005  # Of the time, what late readers are promised in overload.
    caution: float = 1.3  # To be promised its target, a newcomer must afford this times its wait.

    def choose(self, queue: Queue) -> Ordering:
        cost, load = queue.cost, streaming_load(queue.streams)
        longest = max((len(stream.tokens) for stream in queue.streams), default=1)
        streaming_s, alone_s = cost.seconds(load), cost.seconds(StepShape().plus(longest - 1, 1, 1))
        # A target that this machine cannot meet gives way to the best that leaves time to read.
        pace_s = max(self.pace_margin * _tightest_tpot_s(queue), alone_s + 0.6 * cost.weights_s)
        budget_s = min(pace_s, streaming_s + (self.reading_s or self.usual_reading_s(cost)))
        if not queue.streams:
            return Ordering(self._order(queue), budget_s)
        room_s = alone_s + self.streaming_share * (pace_s - alone_s) - streaming_s
        new_streams = math.ceil(room_s / cost.streaming_s(load.keys // load.tokens))
        order = self._order(queue)
        if queue.overloaded and len(queue.streams) >= _CROWDED * (len(queue.streams) + new_streams):
            # Time that looks spare is not: a late reply would take it from the next to come.
            punctual, _ = _split(order, queue.now_s)
            order = list(dict.fromkeys([*order[: self._is_oldests_turn(queue)], *punctual]))
        return Ordering(order, budget_s, max(0, new_streams))

    def wait_s(self, newcomer: Task, queue: Queue) -> float:
        punctual, late = _split(queue.readers, queue.now_s)
        wait_s = _work_s(punctual, ahead_of=newcomer)
        start_s = queue.now_s + self.caution * wait_s + self.stretch * newcomer.reading_s
        if start_s + newcomer.reading_s <= newcomer.deadline_s and self.choose(queue).new_streams:
            return wait_s
        *ranks, own_rank = self._ranks([*late, newcomer], math.inf)
        ahead = [task for task, rank in zip(late, ranks, strict=True) if rank <= own_rank]
        return wait_s + _work_s(ahead, ahead_of=newcomer) / self._late_share(queue)

    def usual_reading_s(self, cost: CostModel) -> float:
        """A large model needs longer steps, or it would spend them on fetching its weights."""
        return max(self.step_s, 3 * cost.weights_s, self.step_tokens * cost.token_s)

    def _late_share(self, queue: Queue) -> float:
        """Of the time to come, how much late readers can count on.

        Their turns win them a quarter at least. In overload they are not promised that: it would
        cost as many requests their target, and those could use any time that there is.
        """
        if queue.overloaded:
            return self.overload_share
        return max(1 - queue.punctual_share, 0.25)

    def _order(self, queue: Queue) -> Sequence[Task]:
        if self._is_oldests_turn(queue):
            return queue.readers
        return _ranked(queue.readers, self._ranks(queue.readers, queue.now_s))

    def _is_oldests_turn(self, queue: Queue) -> bool:
        return bool(queue.readers) and queue.now_s - queue.oldest_served_s > self._patience_s(queue)

    def _ranks(self, tasks: Sequence[Task], now_s: float) -> list[float]:
        """Lower goes first."""
        stretch = self.stretch
        return [
            task.deadline_s
            + stretch * task.reading_s
            + (_LATE if now_s + task.reading_s > task.deadline_s else 0.0)
            for task in tasks
        ]

    def _patience_s(self, queue: Queue) -> float:
        """Turns come more often as the oldest reader's wait nears the limit."""
        oldest = queue.readers[0]
        waited_s = queue.now_s - oldest.request.arrival_s - oldest.prefill_s
        left_share = 1 - waited_s / max(queue.max_wait_s, self.step_s)
        return max(self.step_s / 2, self.patience_s * left_share)


def streaming_load(streams: Sequence[Task]) -> StepShape:
    keys = sum(len(stream.tokens) for stream in streams)
    return StepShape(tokens=len(streams), pairs=keys, keys=keys, outputs=len(streams))


def _tightest_tpot_s(queue: Queue) -> float:
    return min((task.request.targets.tpot_s for task in queue.streams), default=math.inf)


def _split(tasks: Sequence[Task], now_s: float) -> tuple[list[Task], list[Task]]:
    """Those that can still be on time, and those that cannot."""
    punctual: list[Task] = []
    late: list[Task] = []
    for task in tasks:
        (punctual if now_s + task.reading_s <= task.deadline_s else late).append(task)
    return punctual, late


def _ranked(tasks: Sequence[Task], ranks: Sequence[float]) -> list[Task]:
    """By priority, and then by rank. Two sorts by numbers are quicker than one by tuples."""
    order = sorted(range(len(tasks)), key=ranks.__getitem__)
    return sorted(map(tasks.__getitem__, order), key=_priority)


def _work_s(tasks: Sequence[Task], ahead_of: Task) -> float:
    """What is left of their prompts, and the replies that they will then stream."""
    return sum(
        task.reply_s + (0 if task.request.sampling.choice else task.reading_s)  # Choices share it.
        for task in tasks
        if task.priority <= ahead_of.priority
    )


POLICIES: dict[str, Policy] = {
    "deadline": Deadline(),
    "fcfs": FirstComeFirstServed(),
    "hrrn": HighestResponseRatioNext(),
}
