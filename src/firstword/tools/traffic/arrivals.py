"""When requests are due, and which turn of which conversation each one is."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from firstword.tools.traffic.workload import PlannedConversation

# Distributions of the time between arrivals. Bursty is gamma(1/4): twice Poisson's spread (CV 2).
GAP_LAWS: dict[str, Callable[[random.Random], float]] = {
    "poisson": lambda rng: rng.expovariate(1),
    "constant": lambda rng: 1,
    "bursty": lambda rng: rng.gammavariate(0.25, 1),
}
_REPLY_ALLOWANCE_S = 1.0


@dataclass(frozen=True, slots=True)
class Slot:
    due_s: float
    number: int  # Of the conversation, whose turns come in order.
    conversation: PlannedConversation


def arrival_times_s(law: str, rate: float, count: int, seed: int) -> Iterator[float]:
    """`count` times from zero, scaled to span `count / rate`, so that every seed gives `rate`."""

    def gaps() -> Iterator[float]:
        rng = random.Random(seed)
        return (GAP_LAWS[law](rng) for _ in range(count))

    stretch = count / rate / sum(gaps())
    times = itertools.accumulate(gaps(), initial=0.0)
    return (time * stretch for time in itertools.islice(times, count))


def fill_slots(
    times_s: Iterable[float], conversations: Iterator[PlannedConversation]
) -> Iterator[Slot]:
    """Give each time to a conversation whose pause is over, or else to a new one.

    So the rate counts requests, not conversations, and does not depend on a server's speed.
    """
    numbered = enumerate(conversations)
    paused: list[tuple[float, int, int, PlannedConversation]] = []
    for due_s in times_s:
        if paused and paused[0][0] <= due_s:
            _, number, turn, conversation = heapq.heappop(paused)
        else:
            turn, (number, conversation) = 0, next(numbered)
        yield Slot(due_s, number, conversation)
        if turn + 1 < len(conversation.turns):
            ready_s = due_s + _REPLY_ALLOWANCE_S + conversation.turns[turn + 1].pause_s
            heapq.heappush(paused, (ready_s, number, turn + 1, conversation))
