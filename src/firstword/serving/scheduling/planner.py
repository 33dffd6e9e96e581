"""Fills one step, in the order and within the budget that a policy chose."""

from collections.abc import Iterator, Sequence
from itertools import chain

from firstword.serving.scheduling.cache import PrefixCache
from firstword.serving.scheduling.cost import CostModel, StepShape
from firstword.serving.scheduling.policies import Ordering
from firstword.serving.scheduling.step import Segment
from firstword.serving.scheduling.task import Task
from firstword.settings import Settings

MIN_PREFILL_TOKENS = 4  # Whatever the budget, so that prompts always advance.
MOST_PASSED_OVER = 32  # Keeps planning quick when a long queue is stuck behind something.


class Planner:
    """A task may preempt any that is behind it in line or was passed over, so one always runs."""

    def __init__(
        self, cache: PrefixCache, cost: CostModel, settings: Settings, prefilling: Sequence[Task]
    ) -> None:
        self._cache, self._cost, self._prefilling = cache, cost, prefilling
        self._max_tokens = settings.step_tokens
        self._seats = min(settings.max_num_seqs, settings.step_tokens)
        self.segments: list[Segment] = []
        self.preemptions = 0
        self._shape = StepShape()
        self._has_prefill = False
        self._has_waiting_task = False
        self._pages_in_flight: set[object] = set()
        self._passed_over: list[Task] = []

    def fill(
        self, decoding: Sequence[Task], ordering: Ordering, background: Sequence[Task]
    ) -> None:
        new_decodes = min(ordering.new_decodes, self._seats - len(decoding))
        # Preempted tasks recompute their tokens in the time that plain decodes leave.
        line = [
            *sorted(decoding, key=lambda task: task.remaining > 1),
            *ordering.prefilling,
            *background,
        ]
        for place, task in enumerate(line):
            if len(self.segments) == self._seats or len(self._passed_over) == MOST_PASSED_OVER:
                return
            if task.background and self._has_waiting_task:
                return
            if task.blocked:
                continue
            if self._is_plain_decode(task):
                self._add(task, 1)
                continue
            starts_decoding = task.first_token_s is None and task.request.max_tokens > 1
            may_draw = task.can_draw and (new_decodes > 0 or not starts_decoding)
            wanted = self._wanted(task, may_draw)
            if not wanted:
                self._passed_over.append(task)
                continue
            count = self._affordable(task, wanted, ordering.budget_s)
            count = self._find_pages(task, count, line, place)
            if count:
                new_decodes -= starts_decoding and count == task.remaining
                self._add(task, count)
            if count < wanted and not task.generated:
                return

    def _is_plain_decode(self, task: Task) -> bool:
        """One token, whose page is there already: most of a step's tasks, so it is kept quick."""
        page_table = task.page_table
        return (
            task.first_token_s is not None
            and page_table.length + 1
            == len(task.tokens)
            <= len(page_table.pages) * self._cache.page_tokens
        )

    def _wanted(self, task: Task, may_draw: bool) -> int:
        if task.computed < task.reusable:
            self._cache.match_prefix(task.page_table, task.tokens, task.reusable)
            if self._next_page(task) in self._pages_in_flight:
                return 0  # Another task computes that page in this step.
            self._cache.copy_on_write(task.page_table, task.tokens, task.reusable)
        return task.remaining if may_draw else task.remaining - 1

    def _next_page(self, task: Task) -> object:
        size = self._cache.page_tokens
        index = task.computed // size
        if (index + 1) * size > task.reusable:
            return task
        parent = task.page_table.nodes[index - 1] if index else None
        return (
            parent,
            task.page_table.partition,
            tuple(task.tokens[index * size : (index + 1) * size]),
        )

    def _affordable(self, task: Task, wanted: int, budget_s: float) -> int:
        most = min(wanted, self._max_tokens - self._shape.tokens)
        if task.generated and task.remaining == 1:
            return most
        count = self._cost.tokens_within(budget_s, self._shape, task.computed, most)
        if self._has_prefill:
            return count
        self._has_prefill = True
        # A few tokens over the budget are better than a whole step more before the first token.
        spare = count // 8 if self.segments else count // 3  # Fewer if it delays decodes.
        if most == task.remaining and most - count <= max(MIN_PREFILL_TOKENS, spare):
            return most
        return min(most, max(count, MIN_PREFILL_TOKENS))

    def _find_pages(self, task: Task, count: int, line: Sequence[Task], place: int) -> int:
        cache, end = self._cache, task.computed + count
        victims = self._victims(line, place)
        while cache.missing_pages(task.page_table, end) > cache.available_pages:
            if (victim := next(victims, None)) is None:
                break
            cache.release(victim.page_table)
            victim.page_table.counts_as_reuse = False
            self.preemptions += 1
        return cache.reserve(task.page_table, end) - task.computed

    def _victims(self, line: Sequence[Task], place: int) -> Iterator[Task]:
        in_line = set(line)
        outsiders = [task for task in reversed(self._prefilling) if task not in in_line]
        for task in chain(outsiders, reversed(line[place + 1 :]), self._passed_over):
            if task.page_table.pages and (task.background or not line[place].background):
                yield task

    def _add(self, task: Task, count: int) -> None:
        segment = task.segment(count)
        self.segments.append(segment)
        self._shape = self._shape.plus(segment.start, count, len(segment.draws))
        if count > 1:
            self._pages_in_flight.add(self._next_page(task))
        self._has_waiting_task |= task.first_token_s is None and not task.background
