"""Shares the engine between callers: between tenants, and between the requests of one tenant.

The tasks of one request (its `n` choices, or a list of prompts) are siblings. While nothing is
scarce, or all tasks are of one tenant and priority and have no siblings, this changes nothing.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from firstword.serving.scheduling.task import Task

Standing = tuple[int, int, int]  # Lower has the better claim to a seat or a page.

_USAGE_MEMORY_S = 0.5  # A tenant that has been idle goes first for about this long.


def standings(tasks: Sequence[Task]) -> dict[Task, Standing]:
    """(priority, place among its tenant's tasks, place among its siblings). Empty if all are equal.

    Serving tasks in this order is max-min fair: every tenant gets a first seat before any gets a
    second, and so does every request within a tenant. Places follow the order of `tasks`.
    """
    callers = {(task.priority, task.request.tenant) for task in tasks}
    if len(callers) <= 1 and len({task.group for task in tasks}) == len(tasks):
        return {}
    several_tenants = len({tenant for _, tenant in callers}) > 1
    siblings, places = Counter[int](), {}
    for task in tasks:
        places[task] = siblings[task.group]
        siblings[task.group] += 1
    tenants, found = Counter[str](), {}
    for task in sorted(tasks, key=lambda task: (task.priority, places[task])):
        found[task] = (task.priority, tenants[task.request.tenant], places[task])
        tenants[task.request.tenant] += several_tenants
    return found


class PrefillUsage:
    """How much prefill time each tenant has had lately. The one with the least goes first."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._at_s = 0.0

    def add(self, tenant: str, seconds: float, now_s: float) -> None:
        if now_s > self._at_s:
            kept = math.exp((self._at_s - now_s) / _USAGE_MEMORY_S)
            self._seconds = {name: kept * used_s for name, used_s in self._seconds.items()}
            self._at_s = now_s
        self._seconds[tenant] = self._seconds.get(tenant, 0.0) + seconds

    def in_turn(self, order: Sequence[Task]) -> Sequence[Task]:
        """Each tenant's own tasks stay in the policy's order."""
        if len({task.request.tenant for task in order}) <= 1:
            return order
        return sorted(order, key=lambda t: (t.priority, self._seconds.get(t.request.tenant, 0.0)))


class HeldSiblings:
    """Lets a request's tasks into the queue a few at a time, as a polite client would send them.

    A held task has no pages, and counts for nothing in anybody's wait.
    """

    def __init__(self) -> None:
        self._groups: dict[int, deque[Task]] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def count(self, *, background: bool) -> int:
        return sum(len(held) for held in self._groups.values() if held[0].background == background)

    def add(self, tasks: Sequence[Task]) -> None:
        if tasks:
            self._groups[tasks[0].group] = deque(tasks)

    def remove(self, task: Task) -> None:
        self._groups[task.group].remove(task)
        if not self._groups[task.group]:
            del self._groups[task.group]

    def release(self, queued: Sequence[Task], free_seats: int, step_tokens: int) -> Iterator[Task]:
        """The caller must queue each task before it takes the next.

        A request always has one task in the queue. It gets another while its prefill there is less
        than a step, if a seat is free or another request has at least two more.
        """
        tasks, tokens = Counter(task.group for task in queued), Counter[int]()
        most = max(Counter(task.group for task in queued if task.generated).values(), default=0)
        for task in queued:
            if not task.generated:
                tokens[task.group] += _own_tokens(task)
                free_seats -= not task.background
        for group in sorted(self._groups, key=tasks.__getitem__):
            while group in self._groups:
                task = self._groups[group][0]
                has_seat = task.background or free_seats > 0 or tasks[group] + 1 < most
                if tasks[group] and not (has_seat and tokens[group] < step_tokens):
                    break
                self.remove(task)
                yield task
                tasks[group] += 1
                tokens[group] += _own_tokens(task)
                free_seats -= not task.background


def _own_tokens(task: Task) -> int:
    """The later choices of a prompt will find all but its last token cached."""
    return 1 if task.request.sampling.choice else task.remaining
