"""Keeps planning quick under a long queue, by showing the policy only part of it."""

from collections.abc import Sequence
from operator import attrgetter

from firstword.serving.scheduling.task import Task

GROUP_SIZE = 40


class Shortlist:
    """It has the oldest readers, the last step's leaders, newcomers, and the others in turn."""

    def __init__(self) -> None:
        self._kept: list[Task] = []
        self._turn = 0

    def welcome(self, task: Task) -> None:
        self._kept.append(task)

    def keep_leaders(self, order: Sequence[Task]) -> None:
        self._kept = list(order[:GROUP_SIZE])

    def of(self, readers: Sequence[Task]) -> Sequence[Task]:
        """In order of arrival, as `readers` are."""
        if len(readers) <= 3 * GROUP_SIZE:
            return readers
        self._turn = (self._turn + GROUP_SIZE) % len(readers)
        picked = {*readers[:GROUP_SIZE], *readers[self._turn : self._turn + GROUP_SIZE]}
        picked.update(task for task in self._kept if task.waiting)
        return sorted(picked, key=attrgetter("id"))
