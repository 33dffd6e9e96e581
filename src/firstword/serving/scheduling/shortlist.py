"""Keeps planning quick under a long queue, by showing the policy only part of it."""

from collections.abc import Sequence

from firstword.serving.scheduling.task import Task

GROUP_SIZE = 40


class Shortlist:
    """The oldest tasks, the last step's first few, new arrivals, and a rotating slice."""

    def __init__(self) -> None:
        self._kept: list[Task] = []
        self._turn = 0

    def add(self, task: Task) -> None:
        self._kept.append(task)

    def keep_leaders(self, order: Sequence[Task]) -> None:
        self._kept = list(order[:GROUP_SIZE])

    def of(self, prefilling: Sequence[Task]) -> Sequence[Task]:
        """In order of arrival, as `prefilling` is."""
        if len(prefilling) <= 3 * GROUP_SIZE:
            return prefilling
        self._turn = (self._turn + GROUP_SIZE) % len(prefilling)
        picked = {*prefilling[:GROUP_SIZE], *prefilling[self._turn : self._turn + GROUP_SIZE]}
        picked.update(task for task in self._kept if task.waiting)
        return [task for task in prefilling if task in picked]
