"""Builds synthetic steps and times them. They overwrite pages, so no request may be running."""

from collections.abc import Callable, Hashable, Mapping
from time import perf_counter
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from firstword.serving.backends import Backend
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Draw, Segment, Step

_Key = TypeVar("_Key", bound=Hashable)
Action = Callable[[], object]


def synthetic_step(
    backend: Backend,
    start: int,
    count: int,
    *,
    sequences: int = 1,
    outputs: int = 0,
    sampling: Sampling | None = None,
    scratch_pages: int | None = None,
) -> Action:
    """Runs `count` tokens from position `start` of each sequence, and samples its last `outputs`.

    Sequences have pages of their own, as far as the pool allows. With `scratch_pages`, they read
    only that many, and write only to page 0: on the CPU, a page takes memory once it is written.
    """
    first, each = start // backend.page_tokens, (start + count) // backend.page_tokens + 1
    draws, segments = [Draw(sampling or Sampling(), 0)] * outputs, []
    for n in range(sequences):
        pages = [(n * each + page) % (scratch_pages or backend.pages) for page in range(each)]
        if scratch_pages:
            pages[first:] = [0] * (each - first)
        segments.append(Segment(n, start, [0] * count, pages, draws))
    step = Step(segments)
    return lambda: backend.run(step)


def time_s(action: Action, attempts: int = 1) -> float:
    """The shortest of the attempts."""
    times_s = []
    for _ in range(attempts):
        began_s = perf_counter()
        action()
        times_s.append(perf_counter() - began_s)
    return min(times_s)


def time_interleaved(
    actions: Mapping[_Key, Action], least_s: float, least_rounds: int = 3, most_rounds: int = 200
) -> dict[_Key, NDArray[np.float64]]:
    """Each action's time in each round. A drift in the machine's speed affects them all alike."""
    rounds: list[list[float]] = []
    while len(rounds) <= (most_rounds if sum(map(sum, rounds)) < least_s else least_rounds):
        rounds.append(list(map(time_s, actions.values())))
    return dict(zip(actions, np.array(rounds[1:]).T, strict=True))  # The first is a warm-up.


def extra_s(longer_s: float, shorter_s: float, floor: float = 0.02) -> float:
    """The difference, but at least `floor * shorter_s`: noise must not make a cost negative."""
    return float(max(longer_s - shorter_s, floor * shorter_s))
