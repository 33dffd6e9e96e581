"""Decides whether one more draft token is worth its place in a step."""

from firstword.serving.scheduling.cost import CostModel, StepShape

MARGIN = 1.15  # Chances and costs are both estimates, so a draft must pay with some to spare.
MAX_SLOWDOWN = 2.25  # Drafts may make a step this many times longer, since arrivals wait for it.


class DraftBudget:
    """A draft is worth it if it raises the tokens a second that the step is expected to yield."""

    def __init__(self, cost: CostModel, shape: StepShape, most_tokens: int) -> None:
        self._cost, self._shape, self._most_tokens = cost, shape, most_tokens
        self._expected_tokens = float(shape.outputs)
        self._drafting_s = 0.0
        self.plain_s = self._verify_s = cost.seconds(shape)

    def allows(self, position: int, chance: float, drafting_s: float) -> bool:
        """`chance` is that of this draft and all before it being right."""
        step_s = self._verify_s + self._drafting_s
        extra_s = self._cost.seconds(self._with(position)) - self._verify_s + drafting_s
        return (
            self._shape.tokens < self._most_tokens
            and step_s + extra_s <= MAX_SLOWDOWN * self.plain_s
            and chance / extra_s > MARGIN * self._expected_tokens / step_s
        )

    def spend(self, position: int, chance: float, drafting_s: float) -> None:
        self._shape = self._with(position)
        self._verify_s = self._cost.seconds(self._shape)
        self._expected_tokens += chance
        self._drafting_s += drafting_s

    def _with(self, position: int) -> StepShape:
        return self._shape.plus(position, 1, 1)._replace(keys=self._shape.keys + 1)
