"""Writes a schema's `pattern` as a terminal for the text between a string's quotes.

A sequence is written from its end, so that what follows is known at every assertion:
`(?=a)b` is `b & a...`, `(?!a)b` is `b & ~(a...)`, and `$b` is `b & ""`.
"""

from collections.abc import Iterator

from firstword.serving.text.schemas.pattern_syntax import (
    Alternation,
    Anchor,
    LookAhead,
    Repetition,
    Term,
    UnsupportedPattern,
    parse_pattern,
)
from firstword.serving.text.schemas.spelling import Characters, character
from firstword.serving.text.schemas.terminals import Terminals, repeated

_EMPTY = '""'
_LATE_START = "It has a ^ after other text"


def pattern_terminal(
    pattern: str, terminals: Terminals, quote: str, *, negated: bool = False
) -> str:
    """For the strings that have a match anywhere. `negated` says that the caller will negate it."""
    whole, writer = parse_pattern(pattern), _PatternWriter(terminals, quote, negated)
    anything = terminals.characters(quote)
    first, later = (writer.before(whole, anything, start) for start in (True, False))
    ways = [first] if first and first != later else []
    skipped = anything if first == later else f"{terminals.character(quote)}+"
    ways += [f"{skipped} {later}"] if later else []
    if not ways:
        raise UnsupportedPattern(_LATE_START)
    return terminals.name(" | ".join(ways))


class _PatternWriter:
    def __init__(self, terminals: Terminals, quote: str, negated: bool) -> None:
        self._terminals, self._quote, self._negated = terminals, quote, negated

    def before(self, term: Term, rest: str, at_start: bool) -> str | None:
        """The term and then the rest. None if that cannot match here."""
        name, anything = self._terminals.name, self._terminals.characters(self._quote)
        match term:
            case Anchor.START:
                return rest if at_start else None
            case Anchor.END:
                return _EMPTY if rest in (anything, _EMPTY) else name(f"{rest} & {_EMPTY}")
            case LookAhead(body, negative):
                writer = _PatternWriter(self._terminals, self._quote, self._negated != negative)
                if ahead := writer.before(body, anything, at_start):
                    return name(f"{rest} & {'~' * negative}{ahead}")
                return rest if negative else None
            case Alternation(branches):
                ways = [way for b in branches if (way := self._sequence(b, rest, at_start))]
                return name(" | ".join(ways)) if ways else None
            case Repetition(inner, 0, 1):
                return self.before(Alternation([[inner], []]), rest, at_start)
        raise UnsupportedPattern("It repeats an anchor or a look-ahead")

    def _sequence(self, terms: list[Term], rest: str, at_start: bool) -> str | None:
        widths = (n for n, term in enumerate(terms) if not isinstance(term, Anchor | LookAhead))
        first_wide, written = next(widths, len(terms)), [rest]
        for index, term in reversed(list(enumerate(terms))):
            if all(isinstance(leaf, Characters) for leaf in _leaves(term)):
                written.append(self._plain(term))
                continue
            joined = self.before(term, self._joined(written), at_start and index <= first_wide)
            if self._negated and at_start and index > first_wide and Anchor.START in _leaves(term):
                raise UnsupportedPattern(_LATE_START)  # What came before may have been empty.
            if joined is None:
                return None
            written = [joined]
        return self._joined(written)

    def _joined(self, backwards: list[str]) -> str:
        return self._terminals.name(" ".join(backwards[::-1])) if backwards[1:] else backwards[0]

    def _plain(self, term: Term) -> str:
        name = self._terminals.name
        match term:
            case Characters():
                return name(f"/{character(term, self._quote, every_escape=self._negated)}/")
            case Repetition(inner, least, most):
                return repeated(self._plain(inner), least, most)
        assert isinstance(term, Alternation)
        return name(" | ".join(" ".join(map(self._plain, b)) or _EMPTY for b in term.branches))


def _leaves(term: Term) -> Iterator[Term]:
    """Its characters and its assertions."""
    match term:
        case Alternation(branches):
            yield from (leaf for branch in branches for each in branch for leaf in _leaves(each))
        case Repetition(inner):
            yield from _leaves(inner)
        case LookAhead(body):
            yield from (term, *_leaves(body))
        case _:
            yield term
