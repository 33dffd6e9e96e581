"""Holds one reply to its grammar, token by token, with llguidance."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import takewhile
from operator import and_
from typing import TYPE_CHECKING

from firstword.errors import InvalidRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher

Masks = list[bytes | None]
Matchers = list["LLMatcher"]  # One for each copy of a grammar. With none, anything is allowed.


@dataclass(slots=True, kw_only=True)
class GrammarMatcher:
    """One reply's place in its grammar. A mask usually takes microseconds, but can take seconds.

    A grammar can prove too hard only once it is in use. The reply so far is then replayed into the
    next of its fallbacks. When there are none left it has failed, and only the end is allowed.
    """

    matchers: Matchers
    fallbacks: Sequence[Callable[[], Matchers]]
    too_hard: InvalidRequest
    end_tokens: Collection[int]
    mask_bytes: int
    failure: Exception | None = None
    _tokens: list[int] = field(default_factory=list)

    def copy(self) -> "GrammarMatcher":
        matchers = [matcher.deep_copy() for matcher in self.matchers]
        return replace(self, matchers=matchers, _tokens=list(self._tokens))

    def masks(self, drafts: Sequence[int]) -> Masks:
        """The mask for the next token, then one after each draft, up to the first forbidden one."""
        masks = [self._mask()]
        for draft in takewhile(lambda token: token not in self.end_tokens, drafts):
            if not _allows(masks[-1], draft) or not self._consume([draft]):
                break
            masks.append(self._mask())
        if self._broken or not all(mask is None or mask.strip(b"\0") for mask in masks):
            self.fall_back()
            return self.masks(())
        for matcher in self.matchers if len(masks) > 1 else ():
            matcher.rollback(len(masks) - 1)
        return masks

    def advance(self, tokens: Sequence[int]) -> None:
        tokens = [t for t in tokens if t not in self.end_tokens]  # Only `ignore_eos` sends one.
        self._tokens += tokens
        if not self._consume(tokens):
            self.fallbacks = self.fallbacks if self._broken else ()  # A token was forbidden.
            self.fall_back()

    def resume(self, tokens: Sequence[int]) -> bool:
        """Goes past what the caller wrote, under the first grammar that allows it, if any does."""
        self._tokens += tokens
        if not self._consume(tokens):
            self.fall_back()
        return self.failure is None

    def fall_back(self) -> None:
        if not self.matchers:
            return
        while self.fallbacks:
            compile_next, *self.fallbacks = self.fallbacks
            self.matchers = compile_next()
            if self._consume(self._tokens):
                return
        self.fail(self.too_hard)

    def fail(self, cause: Exception) -> None:
        self.matchers, self.failure = [], cause

    @property
    def _broken(self) -> bool:
        return any(matcher.is_error() for matcher in self.matchers)

    def _consume(self, tokens: Sequence[int]) -> bool:
        taken = (matcher.try_consume_tokens(list(tokens)) for matcher in self.matchers)
        return all(count == len(tokens) for count in taken) and not self._broken

    def _mask(self) -> bytes | None:
        if self.failure:
            return sum(1 << token for token in self.end_tokens).to_bytes(self.mask_bytes, "little")
        # llguidance keeps one bit more than there are tokens, which may take a word more.
        masks = [matcher.compute_bitmask()[: self.mask_bytes] for matcher in self.matchers]
        if len(masks) < 2:
            return masks[0] if masks else None
        return reduce(and_, map(int.from_bytes, masks)).to_bytes(self.mask_bytes)


def _allows(mask: bytes | None, token: int) -> bool:
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)
