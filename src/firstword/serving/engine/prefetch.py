"""Prompts that the server expects next, waiting for a lull to be read in.

They wait outside the scheduler, where they would hold pages and places that real requests need.
"""

from collections import deque

from firstword.serving.engine.output import OutputProcessor
from firstword.serving.scheduling.request import Request
from firstword.serving.scheduling.scheduler import Scheduler

_MOST_WAITING = 64


class Guesses:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._waiting: deque[tuple[Request, OutputProcessor, int]] = deque(maxlen=_MOST_WAITING)

    def add(self, request: Request, reply: OutputProcessor) -> None:
        self._waiting.append((request, reply, self._cached_length(request)))

    def take(self) -> tuple[Request, OutputProcessor] | None:
        """One at a time. A guess whose start has been evicted since is no longer worth reading."""
        scheduler = self._scheduler
        full = len(scheduler.tasks) >= scheduler.limits.max_queue
        while self._waiting and not (scheduler.readers or scheduler.background or full):
            request, reply, cached_length = self._waiting.popleft()
            if self._cached_length(request) >= cached_length:
                return request, reply
        return None

    def _cached_length(self, request: Request) -> int:
        return self._scheduler.cache.cached_length(request.prompt, request.partition)
