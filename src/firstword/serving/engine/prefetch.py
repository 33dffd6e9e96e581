"""Prompts that the server expects next, to be prefilled when no other prompt waits.

They wait outside the scheduler, where they would hold pages and places that real requests need.
"""

from collections import deque
from collections.abc import Sequence

from firstword.serving.scheduling.request import Purpose, Request
from firstword.serving.scheduling.scheduler import Scheduler

_MOST_WAITING = 64


class PrefetchQueue:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._waiting: deque[tuple[Request, int]] = deque(maxlen=_MOST_WAITING)

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, prompt: Sequence[int], partition: str) -> None:
        purpose = Purpose.READ_AHEAD
        request = Request(prompt=prompt, max_tokens=0, purpose=purpose, partition=partition)
        self._waiting.append((request, self._cached_length(request)))

    def take(self) -> Request | None:
        """One at a time. A prompt whose prefix has been evicted since it was added is dropped."""
        scheduler = self._scheduler
        while self._waiting and not (
            scheduler.prefilling or scheduler.background or scheduler.held
        ):
            request, cached_length = self._waiting.popleft()
            if self._cached_length(request) >= cached_length:
                return request
        return None

    def _cached_length(self, request: Request) -> int:
        return self._scheduler.cache.cached_length(request.prompt, request.partition)
