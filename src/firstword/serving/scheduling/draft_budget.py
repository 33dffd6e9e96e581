"""Decides whether one more draft token is worth its place in a step."""

from firstword.serving.scheduling.cost import CostModel, StepShape

MARGIN = 1.15  # Chances and costs are both estimates, so a draft must pay with some to spare.
LONGEST_STRETCH = 2.25  # Of the step without drafts. An arrival has to wait for it.


class DraftBudget:
    """A draft is worth it if it raises the tokens a second that the step is expected to yield."""

    def __init__(self, cost: CostModel, load: StepShape, most_tokens: int) -> None:
        self._cost, self._load, self._most_tokens = cost, load, most_tokens
        self._expected_tokens = float(load.outputs)
        self._drafting_s = 0.0
        self.plain_s = self._checking_s = cost.seconds(load)

    def allows(self, position: int, chance: float, drafting_s: float) -> bool:
        """`chance` is that of this draft and all before it being right."""
        step_s = self._checking_s + self._drafting_s
        extra_s = self._cost.seconds(self._with(position)) - self._checking_s + drafting_s
        return (
            self._load.tokens < self._most_tokens
            and step_s + extra_s <= LONGEST_STRETCH * self.plain_s
            and chance / extra_s > MARGIN * self._expected_tokens / step_s
        )

    def spend(self, position: int, chance: float, drafting_s: float) -> None:
        self._load = self._with(position)
        self._checking_s = self._cost.seconds(self._load)
        self._expected_tokens += chance
        self._drafting_s += drafting_s

    def _with(self, position: int) -> StepShape:
        return self._load.plus(position, 1, 1)._replace(keys=self._load.keys + 1)
