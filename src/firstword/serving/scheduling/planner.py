"""Fills one step, in the order and within the budget that a policy chose."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from firstword.serving.scheduling.cache import PrefixCache
from firstword.serving.scheduling.cost import CostModel, StepShape
from firstword.serving.scheduling.policies import Ordering
from firstword.serving.scheduling.step import Segment
from firstword.serving.scheduling.task import Task

LEAST_READING_TOKENS = 4  # Whatever the budget, so that prompts always advance.
MOST_PASSED_OVER = 32  # Keeps planning quick when a long queue is stuck behind something.


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    max_wait_s: float = 60.0
    max_queue: int = 2048


class Planner:
    """A task may take the pages of any that is behind it or stuck, so one can always go on."""

    def __init__(
        self, cache: PrefixCache, cost: CostModel, limits: Limits, readers: Sequence[Task]
    ) -> None:
        self._cache, self._cost, self._limits, self._readers = cache, cost, limits, readers
        self.segments: list[Segment] = []
        self.preemptions = 0
        self._load = StepShape()
        self._has_read = False
        self._first_token_at_stake = False
        self._pages_being_read: set[object] = set()
        self._passed_over: list[Task] = []

    def fill(self, streams: Sequence[Task], choice: Ordering, background: Sequence[Task]) -> None:
        limits = self._limits
        seats = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        new_streams = min(choice.new_streams, seats - len(streams))
        # Streams that were preempted catch up in the time that the others leave.
        line = [*sorted(streams, key=lambda task: task.remaining > 1), *choice.readers, *background]
        for place, task in enumerate(line):
            if len(self.segments) == seats or len(self._passed_over) == MOST_PASSED_OVER:
                return
            if task.background and self._first_token_at_stake:
                return
            if self._has_room_for_last_token(task):
                self._add(task, 1)
                continue
            starts_stream = task.first_token_s is None and task.request.max_tokens > 1
            may_draw = task.can_draw and (new_streams > 0 or not starts_stream)
            wanted = self._wanted(task, may_draw)
            if not wanted:
                self._passed_over.append(task)
                continue
            count = self._affordable(task, wanted, choice.budget_s)
            count = self._find_pages(task, count, line, place)
            if count:
                new_streams -= starts_stream and count == task.remaining
                self._add(task, count)
            if count < wanted and not task.generated:
                return

    def _has_room_for_last_token(self, task: Task) -> bool:
        """Most of a step's tasks are such streams, and need none of the weighing up."""
        lease = task.lease
        return (
            task.first_token_s is not None
            and lease.length + 1 == len(task.tokens) <= len(lease.pages) * self._cache.page_tokens
        )

    def _wanted(self, task: Task, may_draw: bool) -> int:
        if task.computed < task.reusable:
            self._cache.follow(task.lease, task.tokens, task.reusable)
            if self._next_page(task) in self._pages_being_read:
                return 0  # It will find that page in the cache.
            self._cache.borrow(task.lease, task.tokens, task.reusable)
        return task.remaining if may_draw else task.remaining - 1

    def _next_page(self, task: Task) -> object:
        size = self._cache.page_tokens
        index = task.computed // size
        if (index + 1) * size > task.reusable:
            return task
        parent = task.lease.nodes[index - 1] if index else None
        return parent, task.lease.partition, tuple(task.tokens[index * size : (index + 1) * size])

    def _affordable(self, task: Task, wanted: int, budget_s: float) -> int:
        most = min(wanted, self._limits.max_num_batched_tokens - self._load.tokens)
        if task.generated and task.remaining == 1:
            return most
        count = self._cost.tokens_within(budget_s, self._load, task.computed, most)
        if self._has_read:
            return count
        self._has_read = True
        # A few tokens over the budget are better than a whole step more before the first token.
        spare = count // 8 if self.segments else count // 3  # With streams, their pace is at stake.
        if most == task.remaining and most - count <= max(LEAST_READING_TOKENS, spare):
            return most
        return min(most, max(count, LEAST_READING_TOKENS))

    def _find_pages(self, task: Task, count: int, line: Sequence[Task], place: int) -> int:
        cache, end = self._cache, task.computed + count
        victims = self._victims(line, place)
        while cache.missing_pages(task.lease, end) > cache.available_pages:
            if (victim := next(victims, None)) is None:
                break
            cache.release(victim.lease)
            victim.lease.counts_as_reuse = False
            self.preemptions += 1
        return cache.reserve(task.lease, end) - task.computed

    def _victims(self, line: Sequence[Task], place: int) -> Iterator[Task]:
        in_line = set(line)
        outsiders = [task for task in reversed(self._readers) if task not in in_line]
        for task in chain(outsiders, reversed(line[place + 1 :]), self._passed_over):
            if task.lease.pages and (task.background or not line[place].background):
                yield task

    def _add(self, task: Task, count: int) -> None:
        segment = task.segment(count)
        self.segments.append(segment)
        self._load = self._load.plus(segment.start, count, len(segment.draws))
        if count > 1:
            self._pages_being_read.add(self._next_page(task))
        self._first_token_at_stake |= task.first_token_s is None and not task.background
