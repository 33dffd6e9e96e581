"""A grammar's terminals, and trials of one of them alone."""

import hashlib
import re
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from firstword.serving.text.notations import DOUBLE_QUOTE, Quote
from firstword.serving.text.schemas import spelling

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A set of strings. Given the quote mark that is escaped, it gives an expression for their text.
Text = Callable[[str], str]

_NAME = re.compile(r"\bT[0-9A-F]{16}\b")


def repeated(expression: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"({expression}){{{least},{most or ''}}}"


def all_of(*texts: Text) -> Text:
    return lambda quote: " & ".join(f"({text(quote)})" for text in texts)


def any_of(*texts: Text) -> Text:
    return lambda quote: " | ".join(f"({text(quote)})" for text in texts)


def other_than(text: Text) -> Text:
    """Only for `all_of`, beside a text that keeps to whole characters."""
    return lambda quote: f"~({text(quote)})"


def in_any_quotes(expression: str) -> Text:
    return lambda _: expression


class Terminals:
    """An expression is in Lark's notation, and may name earlier terminals."""

    def __init__(self) -> None:
        self._expressions: dict[str, str] = {}
        self._trials: dict[str, LLMatcher] = {}
        self.string = self.quoted(self.characters)

    def name(self, expression: str) -> str:
        """The same expression always has the same name."""
        name = "T" + hashlib.blake2b(expression.encode(), digest_size=8).hexdigest().upper()
        self._expressions[name] = expression
        return name

    def character(self, quote: str) -> str:
        return self.name(f"/{spelling.character(spelling.ALL, quote)}/")

    def characters(self, quote: str) -> str:
        return self.name(f"{self.character(quote)}*")

    def quoted(self, text: Text, quote: Quote = DOUBLE_QUOTE) -> str:
        opening, closing = spelling.literal(quote.opening), spelling.literal(quote.closing)
        inside = f"({text(quote.escaped)}) {closing}"
        if not quote.closing:
            inside = f'(({text("")}) & "")'
        elif not quote.escapes:
            inside = f"(({inside}) & ~(/(?s:.*)/ {closing} /(?s:.+)/))"
        return self.name(f"{opening} {inside}")

    def definitions_for(self, rules: str) -> list[str]:
        needed: dict[str, str] = {}
        unread = [rules]
        while unread:
            for name in _NAME.findall(unread.pop()):
                if name in self._expressions and name not in needed:
                    needed[name] = self._expressions[name]
                    unread.append(needed[name])
        return [f"{name}: {expression}" for name, expression in needed.items()]

    def works(self, expression: str) -> bool:
        """Whether it compiles, and matches anything."""
        return not self._trial(expression).is_error()

    def is_empty(self, expression: str) -> bool:
        return bool(re.search("NoExtension|Unsatisfiable", self._trial(expression).get_error()))

    def matches(self, expression: str, text: str) -> bool:
        matcher = self._trial(expression).deep_copy()
        spelled = text.encode(errors="backslashreplace")
        return matcher.consume_tokens(list(spelled)) and matcher.is_accepting()

    def _trial(self, expression: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        if expression not in self._trials:
            if len(self._trials) >= 64:  # Each holds a lexer.
                del self._trials[next(iter(self._trials))]
            grammar = "\n".join([f"start: {expression}", *self.definitions_for(expression)])
            limits = LLParserLimits(verbose_errors=False, max_lexer_states=10_000)
            self._trials[expression] = LLMatcher(self._bytes, grammar, log_level=0, limits=limits)
            self._trials[expression].compute_bitmask()  # Some faults show only now.
        return self._trials[expression]

    @cached_property
    def _bytes(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        return LLTokenizer("byte", slices=[])
