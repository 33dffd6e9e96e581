"""What every source of guesses has in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from firstword.serving.scheduling.draft_budget import DraftBudget
from firstword.serving.scheduling.task import Task


@dataclass(slots=True)
class HitRate:
    """How often one kind of guess has lately been right."""

    chance: float

    def observe(self, hit: bool) -> None:
        self.chance += (hit - self.chance) / 24


@dataclass(slots=True)
class Draft:
    task: Task
    room: int
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # That all of the tokens are right.
    # Guesses to learn from, by their index in the draft. They need not have been part of it.
    bets: list[tuple[int, int, HitRate]] = field(default_factory=list)

    @property
    def position(self) -> int:
        return len(self.task.tokens) + len(self.tokens)

    def allows(self, rate: HitRate, budget: DraftBudget, drafting_s: float = 0.0) -> bool:
        has_room = len(self.tokens) < self.room
        return has_room and budget.allows(self.position, self.chance * rate.chance, drafting_s)

    def bet(self, token: int, rate: HitRate) -> None:
        self.bets.append((len(self.tokens), token, rate))

    def add(self, token: int, rate: HitRate, budget: DraftBudget, drafting_s: float = 0.0) -> None:
        self.chance *= rate.chance
        budget.spend(self.position, self.chance, drafting_s)
        self.tokens.append(token)


class Drafter(Protocol):
    def extend(
        self, drafts: Sequence[Draft], budget: DraftBudget, hurry: Callable[[], bool]
    ) -> None:
        """Adds to each draft what the budget allows, and stops early once there is a hurry."""

    def forget(self, task: Task) -> None:
        """The task has ended."""
