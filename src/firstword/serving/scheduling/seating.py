"""Decides who may decode when there are more claims than seats."""

from collections.abc import Sequence
from dataclasses import dataclass

from firstword.serving.scheduling.fairness import Standing, standings
from firstword.serving.scheduling.task import Task


@dataclass(frozen=True, slots=True)
class Seating:
    """A decoding task that has no seat sits out. It keeps its pages until somebody needs them."""

    seated: Sequence[Task]
    waiting: Sequence[Task]  # Those that will get a seat come before those that will not.
    new_decodes: int
    standings: dict[Task, Standing]


def share_seats(
    decoding: Sequence[Task],
    waiting: Sequence[Task],
    claims: Sequence[Task],
    capacity: int,
    starved: Task | None,
) -> Seating:
    """`claims` are those of the waiting tasks that need a seat soon.

    Seats go by standing, and among equals to those that are already decoding, the earliest first.
    A `starved` task counts as one of the highest priority.
    """
    ranks = standings([*decoding, *waiting])
    if not ranks:
        return Seating(decoding[:capacity], waiting, max(0, capacity - len(decoding)), ranks)
    if starved in ranks:
        ranks[starved] = (min(ranks.values())[0], 0, 0)
    winners = set(sorted([*decoding, *claims], key=ranks.__getitem__)[:capacity])
    seated = [task for task in decoding if task in winners]
    losers = set(claims) - winners
    waiting = sorted(waiting, key=losers.__contains__)
    return Seating(seated, waiting, capacity - len(seated), ranks)
