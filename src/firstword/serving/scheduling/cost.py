"""Predicts how long a step takes from its shape."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from firstword.serving.scheduling.step import Segment

LEARNING_RATE = 0.1
LARGEST_SURPRISE = 2.0  # A step that was descheduled says little about the next one.


class StepShape(NamedTuple):
    tokens: int = 0
    pairs: int = 0  # Of a query and a key that it attends to.
    keys: int = 0  # Read from memory, once for each segment.
    outputs: int = 0

    @classmethod
    def of(cls, segments: Iterable[Segment]) -> Self:
        load = cls()
        for segment in segments:
            load = load.plus(segment.start, len(segment.tokens), len(segment.draws))
        return load

    def plus(self, start: int, count: int, outputs: int = 0) -> Self:
        """With `count` more tokens of one task, from position `start` on."""
        return type(self)(
            self.tokens + count,
            self.pairs + count * start + count * (count + 1) // 2,
            self.keys + start + count,
            self.outputs + outputs,
        )


@dataclass(slots=True, kw_only=True)
class CostModel:
    weights_s: float  # To read every weight from memory.
    token_s: float  # To multiply one token by them.
    pair_s: float
    key_s: float
    output_s: float

    def seconds(self, load: StepShape) -> float:
        # Reading weights and multiplying overlap, so a step's first few tokens are nearly free.
        return (
            math.hypot(self.weights_s, load.tokens * self.token_s)
            + load.pairs * self.pair_s
            + load.keys * self.key_s
            + load.outputs * self.output_s
        )

    def reading_s(self, start: int, end: int) -> float:
        """What the tokens from `start` to `end` add to steps that run anyway."""
        return (end - start) * (self.token_s + (start + end) / 2 * self.pair_s)

    def streaming_s(self, context: int) -> float:
        """What one token of one stream adds to a step that runs anyway."""
        return self.token_s + self.output_s + context * (self.pair_s + self.key_s)

    def tokens_within(self, budget_s: float, load: StepShape, start: int, most: int) -> int:
        """How many tokens from `start` on can join `load` before it passes the budget."""
        return bisect_right(
            range(1, most + 1), budget_s, key=lambda count: self.seconds(load.plus(start, count))
        )

    def observe(self, load: StepShape, elapsed_s: float) -> None:
        """Moves each coefficient towards the truth, by its share in the prediction."""
        predicted_s = self.seconds(load)
        ratio = min(max(elapsed_s / predicted_s, 1 / LARGEST_SURPRISE), LARGEST_SURPRISE)

        def correction(part_s: float) -> float:
            return math.pow(ratio, LEARNING_RATE * part_s / predicted_s)

        multiplying_s = load.tokens * self.token_s
        overlapped_s = math.hypot(self.weights_s, multiplying_s)
        self.weights_s *= correction(self.weights_s**2 / overlapped_s)
        self.token_s *= correction(multiplying_s**2 / overlapped_s)
        self.pair_s *= correction(load.pairs * self.pair_s)
        self.key_s *= correction(load.keys * self.key_s)
        self.output_s *= correction(load.outputs * self.output_s)
