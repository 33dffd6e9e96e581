"""What every source of drafts has in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from firstword.serving.scheduling.draft_budget import DraftBudget
from firstword.serving.scheduling.task import Task


@dataclass(slots=True)
class HitRate:
    """The recent acceptance rate of one kind of draft token."""

    chance: float

    def observe(self, hit: bool) -> None:
        self.chance += (hit - self.chance) / 24


@dataclass(slots=True)
class Draft:
    task: Task
    room: int
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # That all of the tokens are right.
    # (index, token, rate): each updates its rate after the step, even if it was not drafted.
    predictions: list[tuple[int, int, HitRate]] = field(default_factory=list)

    @property
    def position(self) -> int:
        return len(self.task.tokens) + len(self.tokens)

    def allows(self, rate: HitRate, budget: DraftBudget, drafting_s: float = 0.0) -> bool:
        has_room = len(self.tokens) < self.room
        return has_room and budget.allows(self.position, self.chance * rate.chance, drafting_s)

    def predict(self, token: int, rate: HitRate) -> None:
        self.predictions.append((len(self.tokens), token, rate))

    def add(self, token: int, rate: HitRate, budget: DraftBudget, drafting_s: float = 0.0) -> None:
        self.chance *= rate.chance
        budget.spend(self.position, self.chance, drafting_s)
        self.tokens.append(token)


class Drafter(Protocol):
    def extend(
        self, drafts: Sequence[Draft], budget: DraftBudget, interrupted: Callable[[], bool]
    ) -> float:
        """Adds what the budget allows, until interrupted. Returns the seconds that a model ran."""

    def forget(self, task: Task) -> None:
        """The task has ended."""
