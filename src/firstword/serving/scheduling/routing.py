"""Which replica gives a request its earliest first token."""

from collections.abc import Sequence
from dataclasses import dataclass

from firstword.serving.scheduling.cost import CostModel
from firstword.serving.scheduling.policies import streaming_load
from firstword.serving.scheduling.scheduler import Scheduler

# Reading again what another replica has cached also holds up those who come next, and evicts.
READING_WEIGHT = 3.0


@dataclass(frozen=True, slots=True)
class Offer:
    """What one replica holds out to one request."""

    backlog_s: float
    cached_tokens: int
    cost: CostModel


def backlog_s(scheduler: Scheduler) -> float:
    """The prompts that wait to be read there, and a step of its streams."""
    streams = scheduler.streams
    step_s = scheduler.cost.seconds(streaming_load(streams)) if streams else 0.0
    return step_s + sum(task.reading_s for task in scheduler.readers)


def earliest(prompt_tokens: int, offers: Sequence[Offer]) -> int:
    """The index of the best offer. Of equals the first wins, so put the longest unused first."""

    def first_token_s(index: int) -> float:
        offer = offers[index]
        reading_s = offer.cost.reading_s(min(offer.cached_tokens, prompt_tokens), prompt_tokens)
        return offer.backlog_s + READING_WEIGHT * reading_s

    return min(range(len(offers)), key=first_token_s)
