"""Virtual time."""

import heapq
from collections.abc import Callable
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()  # Breaks ties: the action that was set first goes first.

    def at(self, time_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (max(time_s, self.now_s), next(self._numbers), action))

    def run(self) -> None:
        """Until nothing is left to do."""
        while self._agenda:
            self.now_s, _, action = heapq.heappop(self._agenda)
            action()
