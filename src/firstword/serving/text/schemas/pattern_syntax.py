"""Parses a schema's `pattern`: ECMAScript's syntax, and what Python's and Rust's commonly add."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from firstword.serving.text.schemas.spelling import ALL, Characters, Ranges, complement

MOST_CHARACTERS = 10_000
MOST_GROUP_LEVELS = 32
MOST_UNICODE_PROPERTIES = 50
MOST_REPEATS = 1_000_000

_SPACES = (9, 13), (32, 32), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A), (0x2028, 0x2029)
_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": (*_SPACES, *((code, code) for code in (0x202F, 0x205F, 0x3000, 0xFEFF))),
}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0, "b": 8}
_NOT_LINE_END = Characters(((10, 10), (13, 13), (0x2028, 0x2029)), negated=True)


class UnsupportedPattern(Exception):
    """Its message is a sentence for the caller."""


class Anchor(Enum):
    START = auto()
    END = auto()


@dataclass(frozen=True, slots=True)
class Alternation:
    branches: list[list["Term"]]


@dataclass(frozen=True, slots=True)
class Repetition:
    term: "Term"
    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class LookAhead:
    body: Alternation
    negative: bool


Term = Characters | Alternation | Repetition | LookAhead | Anchor


def parse_pattern(pattern: str) -> Alternation:
    if len(pattern) > MOST_CHARACTERS:
        raise UnsupportedPattern(f"It is past the limit of {MOST_CHARACTERS:,} characters")
    if pattern.count(r"\p") > MOST_UNICODE_PROPERTIES:
        raise UnsupportedPattern(f"It has over {MOST_UNICODE_PROPERTIES} Unicode properties")
    return _PatternParser(pattern).whole()


class _PatternParser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._at = pattern, 0
        self._flags = found[1] if (found := self._take(r"\(\?([isu]+)\)")) else ""

    def whole(self) -> Alternation:
        alternation = self._alternation(level=0)
        if self._at < len(self._pattern):
            raise self._unexpected()
        return alternation

    def _alternation(self, level: int) -> Alternation:
        if level > MOST_GROUP_LEVELS:
            raise UnsupportedPattern(f"Its groups are past the limit of {MOST_GROUP_LEVELS} levels")
        branches: list[list[Term]] = [[]]
        while not self._take(r"(?=\)|\Z)"):
            if self._take(r"\|"):
                branches.append([])
            else:
                branches[-1].append(self._repeated(self._term(level)))
        return Alternation(branches)

    def _term(self, level: int) -> Term:
        if found := self._take(r"(\^|\\A)|\$|\\[zZ]"):
            return Anchor.START if found[1] else Anchor.END
        if self._take(r"\(\?<[=!]"):
            raise UnsupportedPattern("It looks behind")
        if self._take(r"\\[bB1-9k]"):
            raise UnsupportedPattern("It has a word boundary or a back reference")
        if found := self._take(r"\((?:\?([=!])|\?:|\?P?<\w+>|(?!\?))"):
            body = self._alternation(level + 1)
            self._expect(r"\)")
            return LookAhead(body, negative=found[1] == "!") if found[1] else body
        if found := self._take(r"\[(\^?)"):
            return self._class(negated=bool(found[1]))
        if self._take(r"\."):
            return ALL if "s" in self._flags else _NOT_LINE_END
        self._expect(r"(?![*+?(])")
        return self._joined([self._member()], negated=False)

    def _repeated(self, term: Term) -> Term:
        if found := self._take(r"([*+?])\??"):
            return Repetition(term, int(found[1] == "+"), 1 if found[1] == "?" else None)
        if found := self._take(r"\{([0-9]{1,99})(,?)([0-9]{0,99})\}\??"):
            least = int(found[1])
            most = int(found[3]) if found[3] else None if found[2] else least
            if not least <= (least if most is None else most) <= MOST_REPEATS:
                raise UnsupportedPattern(f"{found[0]} is no range from 0 to {MOST_REPEATS:,}")
            return Repetition(term, least, most)
        return term

    def _class(self, negated: bool) -> Characters:
        members: list[Characters | int] = []
        while not self._take(r"\]"):
            self._expect(r"(?!\[:\^?[a-z]{1,9}:\])")  # ECMAScript has no [:alpha:].
            member = self._member()
            if isinstance(member, int) and self._take(r"-(?!\]|\\[dwsp])", re.IGNORECASE):
                last = self._member()
                if not isinstance(last, int) or last < member:
                    raise self._unexpected()
                member = Characters(((member, last),))
            members.append(member)
        return self._joined(members, negated)

    def _member(self) -> Characters | int:
        if found := self._take(r"\\([dwsDWS])"):
            ranges = _CLASSES[found[1].lower()]
            return Characters(ranges if found[1].islower() else complement(ranges))
        if found := self._take(r"\\[pP](?:\{[A-Za-z0-9_=]+\}|[A-Z])"):
            return Characters(properties=(found[0],))
        if found := self._take(r"\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        hexadecimal = r"\\(?:x(H{2})|u(H{4})|[xu]\{((?:10|H)?H{1,4})\})".replace("H", "[0-9a-fA-F]")
        if found := self._take(hexadecimal):
            return int(found[1] or found[2] or found[3], 16)
        if found := self._take(r"\\([tnvfr0b])"):
            return _CONTROLS[found[1]]
        return ord(self._expect(r"\\[^A-Za-z0-9]|[^\\]")[0][-1])

    def _joined(self, members: list[Characters | int], negated: bool) -> Characters:
        classes = [Characters(((m, m),)) if isinstance(m, int) else m for m in members]
        ranges = [each for some in classes for each in some.ranges]
        if "i" in self._flags:
            for first, last in ((65, 90), (97, 122)):
                letters = [(max(low, first), min(high, last)) for low, high in ranges]
                ranges += [(low ^ 32, high ^ 32) for low, high in letters if low <= high]
        properties = tuple(dict.fromkeys(each for some in classes for each in some.properties))
        return Characters(complement(complement(ranges)), properties, negated)

    def _take(self, syntax: str, flags: int = 0) -> re.Match[str] | None:
        if found := re.compile(syntax, flags).match(self._pattern, self._at):
            self._at = found.end()
        return found

    def _expect(self, syntax: str) -> re.Match[str]:
        if found := self._take(syntax):
            return found
        raise self._unexpected()

    def _unexpected(self) -> UnsupportedPattern:
        return UnsupportedPattern(f"Its syntax is not understood at character {self._at + 1}")
