"""Adds up what the requests of a file cost, and what could be saved."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from tokenizers import Tokenizer

from firstword.serving.server.cache_misses import Cause
from firstword.tools.explain.audit.breaks import Break, find_breaks
from firstword.tools.explain.audit.parts import Labeller, PromptPart
from firstword.tools.explain.audit.requests import AuditedRequest
from firstword.tools.explain.audit.tidying import Waste, tidy
from firstword.tools.explain.audit.units import Splitter, Unit, cached_tokens

_MOST_BREAKS = 5
_LEAST_TOKENS = 0.5  # In the average request, for a saving to be worth a mention.
_EXAMPLE_CHARACTERS = 70


@dataclass(frozen=True, slots=True)
class Pricing:
    prefill_ms: Callable[[int, int], float]  # For the tokens from one position to another.
    input_price: float  # For a million tokens.
    cached_price: float


@dataclass(frozen=True, slots=True)
class Cost:
    """Of one request, on average."""

    tokens: float = 0.0
    ms: float = 0.0
    money: float = 0.0

    @classmethod
    def total(cls, costs: Iterable[Self]) -> Self:
        columns = zip(*((cost.tokens, cost.ms, cost.money) for cost in costs), strict=True)
        return cls(*map(sum, columns))

    def less(self, other: Self) -> Self:
        return type(self)(self.tokens - other.tokens, self.ms - other.ms, self.money - other.money)


@dataclass(frozen=True, slots=True)
class PartCost:
    part: str
    cold: Cost
    warm: Cost  # With a prefix cache. Its tokens are the uncached ones.


@dataclass(frozen=True, slots=True)
class BreakCost:
    cause: Cause
    part: PromptPart
    example: str
    requests: int
    saving: Cost  # Once the breaks before it in the prompt are fixed too.


@dataclass(frozen=True, slots=True)
class Audit:
    requests: int
    total: PartCost
    parts: list[PartCost]
    breaks: list[BreakCost]
    waste: dict[Waste, Cost]  # Without a cache.


class Auditor:
    def __init__(
        self, requests: Sequence[AuditedRequest], tokenizer: Tokenizer, pricing: Pricing
    ) -> None:
        self._pricing, self._splitter = pricing, Splitter(tokenizer)
        labeller = Labeller(request.messages for request in requests)
        self._requests = [(request, labeller.blocks(request.messages)) for request in requests]
        self._units = [self._splitter.units(each.tools, blocks) for each, blocks in self._requests]
        self._cached = list(cached_tokens(self._units))

    def audit(self) -> Audit:
        kinds, before, waste = list(Waste), self.total().cold, {}
        for count, kind in enumerate(kinds, 1):  # Each on top of the last, so that they add up.
            after = self._cost_without(kinds[:count])
            if before.tokens - after.tokens >= _LEAST_TOKENS:
                waste[kind] = before.less(after)
            before = after
        return Audit(len(self._requests), self.total(), self._parts, self._breaks(), waste)

    def total(self) -> PartCost:
        parts = self._parts
        return PartCost("all", Cost.total(p.cold for p in parts), Cost.total(p.warm for p in parts))

    @cached_property
    def _parts(self) -> list[PartCost]:
        cold: dict[PromptPart, list[Cost]] = defaultdict(list)
        warm: dict[PromptPart, list[Cost]] = defaultdict(list)
        for units, cached in zip(self._units, self._cached, strict=True):
            start = 0
            for part, run in itertools.groupby(units, lambda unit: unit.part):
                end = start + _length(run)
                cold[part].append(self._cost(start, end))
                warm[part].append(self._cost(start, end, cached))
                start = end
        present = (part for part in PromptPart if part in cold)
        return [PartCost(part, Cost.total(cold[part]), Cost.total(warm[part])) for part in present]

    def _breaks(self) -> list[BreakCost]:
        alike: dict[tuple[Cause, PromptPart, str], list[Break]] = defaultdict(list)
        for found in find_breaks(self._units, self._cached):
            alike[found.cause, found.part, found.follows].append(found)
        costs = []
        for (cause, part, _), breaks in alike.items():
            saving = Cost.total(
                self._cost(each.start, each.end).less(self._cost(each.start, each.end, each.end))
                for each in breaks
            )
            if saving.tokens >= _LEAST_TOKENS:
                example = _shortened(breaks[0].text)
                costs.append(BreakCost(cause, part, example, len(breaks), saving))
        return sorted(costs, key=lambda cost: -cost.saving.tokens)[:_MOST_BREAKS]

    def _cost_without(self, kinds: Sequence[Waste]) -> Cost:
        costs = []
        for request, blocks in self._requests:
            messages = zip(request.messages, blocks, tidy(blocks, kinds), strict=True)
            kept = [old if role == "assistant" else new for (role, _), old, new in messages]
            costs.append(self._cost(0, _length(self._splitter.units(request.tools, kept))))
        return Cost.total(costs)

    def _cost(self, start: int, end: int, cached: int = 0) -> Cost:
        """What these tokens of one request add to the average of all."""
        pricing, new = self._pricing, min(max(start, cached), end)
        money = ((new - start) * pricing.cached_price + (end - new) * pricing.input_price) / 1e6
        count = len(self._requests)
        return Cost((end - new) / count, pricing.prefill_ms(new, end) / count, money / count)


def _length(units: Iterable[Unit]) -> int:
    return sum(unit.tokens for unit in units)


def _shortened(text: str) -> str:
    bare = " ".join(text.split())
    return bare if len(bare) <= _EXAMPLE_CHARACTERS else f"{bare[:_EXAMPLE_CHARACTERS]}..."
