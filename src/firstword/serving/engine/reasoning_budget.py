"""Closes a reply's reasoning once it has used its budget of tokens, so that an answer follows."""

import codecs
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

from firstword.serving.scheduling.request import Constraint
from firstword.serving.text.reasoning import ReasoningState, Stage
from firstword.serving.text.vocabulary import Vocabulary


class ReasoningMasks:
    """What the budgets of one model share."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int], shown: Collection[int]
    ) -> None:
        """`shown` are the control tokens that a reply spells out."""
        self._vocabulary, self._size_bytes = vocabulary, 4 * -(-size // 32)
        self._silent = vocabulary.controls.difference(shown).union(end_tokens)
        self.no_end = self._mask((1 << size) - 1 & ~sum(1 << token for token in end_tokens))
        self.towards = cache(self._towards)

    def bytes_of(self, token: int) -> bytes:
        return b"" if token in self._silent else self._vocabulary.bytes_of(token)

    def _towards(self, text: str) -> bytes | None:
        """Allows only the longest token that this text starts with."""
        for end in range(len(text), 0, -1):
            token = self._vocabulary.token_for(text[:end])
            if token is not None and self.bytes_of(token) == text[:end].encode():
                return self._mask(1 << token)
        return None

    def _mask(self, bits: int) -> bytes:
        return bits.to_bytes(self._size_bytes, "little")


@dataclass(frozen=True, slots=True)
class _Spending:
    reasoning: ReasoningState
    tokens_left: int
    cut_character: bytes = b""


class ReasoningBudget:
    """The scheduler's `Constraint`, around a grammar if there is one.

    A mask depends on the tokens before it alone, so drafts and batching cannot change a reply.
    """

    def __init__(
        self, tokens: int, start: ReasoningState, masks: ReasoningMasks, grammar: Constraint | None
    ) -> None:
        self._masks, self._grammar = masks, grammar
        self._spending = _Spending(start, tokens)

    @property
    def ready(self) -> bool:
        return self._grammar is None or self._grammar.ready

    def masks(self, drafts: Sequence[int]) -> list[bytes | None]:
        given = self._grammar.masks(drafts) if self._grammar else [None] * (len(drafts) + 1)
        spending = self._spending
        masks = [self._mask(spending, given[0])]
        for draft, mask in zip(drafts, given[1:], strict=False):
            if (last := masks[-1]) and not last[draft // 8] >> draft % 8 & 1:
                break
            spending = self._after(spending, draft)
            masks.append(self._mask(spending, mask))
        return masks

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._spending = self._after(self._spending, token)
        if self._grammar:
            self._grammar.advance(tokens)

    def _after(self, spending: _Spending, token: int) -> _Spending:
        if spending.reasoning.stage is Stage.ANSWER:
            return spending
        spelling = spending.cut_character + self._masks.bytes_of(token)
        text, used = codecs.utf_8_decode(spelling, "replace", False)
        tokens_left = spending.tokens_left - (spending.reasoning.stage is Stage.INSIDE)
        return _Spending(spending.reasoning.after(text)[0], tokens_left, spelling[used:])

    def _mask(self, spending: _Spending, grammars: bytes | None) -> bytes | None:
        reasoning = spending.reasoning
        if spending.tokens_left > 0 or reasoning.stage in (Stage.BEFORE, Stage.ANSWER):
            return grammars
        own: bytes | None = self._masks.no_end  # Until the answer has begun.
        if reasoning.markers and reasoning.stage is Stage.INSIDE and not spending.cut_character:
            own = self._masks.towards(reasoning.markers.closing.removeprefix(reasoning.held))
        if own is None or grammars is None:
            return own or grammars
        both = int.from_bytes(own, "little") & int.from_bytes(grammars, "little")
        return both.to_bytes(len(grammars), "little") if both else grammars
