"""Writes what a schema asks of a string or a number as an expression in Lark."""

import json
import math
import operator
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache, partial
from typing import Any

from firstword.serving.text.schemas import spelling
from firstword.serving.text.schemas.formats import DESCRIPTIVE_FORMATS, FORMATS
from firstword.serving.text.schemas.pattern_syntax import UnsupportedPattern
from firstword.serving.text.schemas.patterns import pattern_terminal
from firstword.serving.text.schemas.subschemas import Conflict, SchemaReader, Subschema, is_number
from firstword.serving.text.schemas.terminals import Terminals, Text, all_of, repeated

Parts = Sequence[Subschema]
Demand = tuple[Subschema, str, Any]  # A keyword and its value, and where they are.

MOST_COUNT = 1_000_000  # Of characters, items or properties. No reply is longer.
_LARGEST_INTEGER = 10**40
_LARGEST_NUMBER = 10**15  # In a range that llguidance writes.
# llguidance visits every remainder of a multiple, and none of its limits stops that.
_MOST_REMAINDERS = 100_000
_TRIAL_STEPS = 20
_BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


def stated(parts: Parts, *keywords: str) -> Iterator[Demand]:
    return ((p, k, p.keywords[k]) for p in parts for k in keywords if k in p.keywords)


def count_range(parts: Parts, noun: str) -> tuple[int, int | None]:
    """From minLength and maxLength, or the same for Items or Properties."""
    least, most = 0, MOST_COUNT
    for part, keyword, count in stated(parts, f"min{noun}", f"max{noun}"):
        if keyword.startswith("min"):
            least = max(least, int(count))
        else:
            most = min(most, int(count))
        if least > most:
            raise Conflict(part, keyword, f"It asks for at least {least:,} and at most {most:,}")
    return least, None if most == MOST_COUNT else most


class ScalarWriter:
    def __init__(self, reader: SchemaReader, terminals: Terminals) -> None:
        self._reader, self._terminals = reader, terminals
        self._patterns: dict[tuple[str, bool], Text | UnsupportedPattern] = {}

    def string(self, parts: Parts) -> Text:
        """A pattern counts for more than a format beside it, which yields if the two conflict."""
        terminals, lengths = self._terminals, count_range(parts, "Length")
        demands: list[Text] = []
        if lengths != (0, None):
            demands.append(lambda quote: repeated(terminals.character(quote), *lengths))
        patterns = list(stated(parts, "pattern"))
        for part, keyword, value in (*patterns, *stated(parts, "format")):
            if keyword == "format" and value not in FORMATS:
                if not patterns and value not in DESCRIPTIVE_FORMATS:
                    self._reader.pass_over(part, keyword, f"Unknown format: {value[:80]}")
                continue
            is_format = keyword == "format"
            demand = self._format(value) if is_format else self.pattern(part, keyword, value)
            if not demand:
                continue
            tried = terminals.quoted(all_of(*demands, demand))
            if (is_format and not demands) or self.works(tried):
                demands.append(demand)
            elif keyword == "pattern" or not patterns:
                self._give_up(part, keyword, tried)
        return all_of(*demands) if demands else terminals.characters

    def pattern(
        self, part: Subschema, keyword: str, pattern: str, *, negated: bool = False
    ) -> Text | None:
        """None if it has been passed over."""
        if (pattern, negated) not in self._patterns:
            self._reader.spend(len(pattern) // 8)
            text = cache(partial(pattern_terminal, pattern, self._terminals, negated=negated))
            try:
                text('"')
                self._patterns[pattern, negated] = text
            except UnsupportedPattern as fault:
                self._patterns[pattern, negated] = fault
        if not isinstance(found := self._patterns[pattern, negated], UnsupportedPattern):
            return found
        self._reader.pass_over(part, keyword, str(found))
        return None

    def number(self, parts: Parts, *, whole: bool) -> str:
        demands = [*stated(parts, *_BOUNDS), *self._multiples(parts)]
        if whole and all(k != "multipleOf" or value == 1 for _, k, value in demands):
            return self._terminals.name(f"/{spelling.integer(*_integer_range(parts))}/")
        enforced: list[dict[str, Any]] = []
        together = _numbers([_inclusive(k, value, demands) for _, k, value in demands], whole)
        modest = all(abs(value) <= _LARGEST_NUMBER for _, _, value in demands)
        if demands and modest and self.works(together):
            return together
        for part, keyword, value in demands:
            if keyword in _BOUNDS and _BOUNDS[keyword](0, value) and abs(value) > _LARGEST_NUMBER:
                if not self._reader.strict:
                    continue
                value = _LARGEST_NUMBER if value > 0 else -_LARGEST_NUMBER
            demand = _inclusive(keyword, value, demands)
            if self.works(tried := _numbers([*enforced, demand], whole)):
                enforced.append(demand)
            else:
                self._give_up(part, keyword, tried)
        if enforced:
            return _numbers(enforced, whole)
        fraction = "" if whole else r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"
        return self._terminals.name(f"/-?(0|[1-9][0-9]*){fraction}/")

    def values(self, parts: Parts) -> list[str]:
        """As JSON, those that every `enum` lists and every other keyword allows."""
        (first, _, listed), *_ = stated(parts, "enum")
        values = {_key(v): v for v in listed if is_number(v) or not isinstance(v, float)}
        if not values:
            raise Conflict(first, "enum", "It lists no value")
        keywords = ("enum", "type", *_BOUNDS, "multipleOf", "minLength", "maxLength", "pattern")
        for part, keyword, demand in stated(parts, *keywords):
            self._reader.spend(1 + len(values) // 4)
            if keyword == "enum":
                self._reader.spend(len(demand) // 4)
                demand = set(map(_key, demand))
            elif keyword == "pattern":
                self._reader.spend(len(values))
                if not (demand := self.matcher(part, keyword, demand)):
                    continue
            values = {key: v for key, v in values.items() if self._fits(v, keyword, demand)}
            if not values:
                raise Conflict(part, keyword, "None of the listed values fits it")
        self._reader.spend(sum(map(len, values)) // 32)
        return list(values)

    def matcher(self, part: Subschema, keyword: str, pattern: str) -> Text | None:
        """The strings that match, in any spelling. None if it is passed over."""
        if text := self.pattern(part, keyword, pattern, negated=True):
            if self.works(self._terminals.quoted(text)):
                return text
            self._reader.pass_over(part, keyword, "It matches nothing, or is too complex")
        return None

    def matches(self, text: Text, string: str) -> bool:
        self._reader.spend(2 + len(string) // 32)
        terminal = self._terminals.quoted(text)
        return self._terminals.matches(terminal, json.dumps(string, ensure_ascii=False))

    def works(self, expression: str) -> bool:
        self._reader.spend(_TRIAL_STEPS)
        return self._terminals.works(expression)

    def _format(self, name: str) -> Text:
        """Some allow an apostrophe, which would end a string in single quotes."""
        return lambda quote: FORMATS[name] + " & /[^']*/" * (quote == "'")

    def _multiples(self, parts: Parts) -> Iterator[Demand]:
        """The last digits decide factors of 2 and 5, so those count for 1,000 at most."""
        common = 1
        for part, keyword, value in stated(parts, "multipleOf"):
            together = math.lcm(common, Fraction(str(value)).numerator)
            decimal = math.gcd(together, _LARGEST_INTEGER)
            if together // decimal * min(decimal, 1000) > _MOST_REMAINDERS:
                self._reader.pass_over(part, keyword, "It has too many significant digits")
            else:
                common = together
                yield part, keyword, value

    def _give_up(self, part: Subschema, keyword: str, tried: str) -> None:
        if self._terminals.is_empty(tried):
            raise Conflict(part, keyword)
        self._reader.pass_over(part, keyword, "It is too large or too complex")

    def _fits(self, value: Any, keyword: str, demand: Any) -> bool:
        if keyword in ("enum", "type"):
            return (_key(value) if keyword == "enum" else type_of(value)) in demand
        if keyword == "pattern":
            return not isinstance(value, str) or self.matches(demand, value)
        if keyword.endswith("Length"):
            fits = operator.ge if keyword == "minLength" else operator.le
            return not isinstance(value, str) or bool(fits(len(value), demand))
        if keyword == "multipleOf":
            return not is_number(value) or Fraction(str(value)) % Fraction(str(demand)) == 0
        return not is_number(value) or bool(_BOUNDS[keyword](value, demand))


def _integer_range(parts: Parts) -> tuple[int | None, int | None]:
    least, most, sides = -_LARGEST_INTEGER, _LARGEST_INTEGER, set()
    for part, keyword, bound in stated(parts, *_BOUNDS):
        exclusive = keyword.startswith("exclusive")
        sides.add(side := keyword[-7:].lower())
        if side == "minimum":
            least = max(least, math.floor(bound) + 1 if exclusive else math.ceil(bound))
        else:
            most = min(most, math.ceil(bound) - 1 if exclusive else math.floor(bound))
        if least > most:
            raise Conflict(part, keyword, "No integer of up to 40 digits is in its range")
    return least if "minimum" in sides else None, most if "maximum" in sides else None


def _inclusive(keyword: str, bound: Any, demands: Sequence[Demand]) -> dict[str, Any]:
    """llguidance lets an exclusive bound itself through, where the other is less than 1 away."""
    if keyword.startswith("exclusive") and abs(bound) < 10**6:
        side = keyword[-7:].lower()
        others = (v for _, k, v in demands if k in _BOUNDS and k[-7:].lower() != side)
        if any(bound - 1 < other < bound + 1 for other in others):
            return {side: round(bound + (1e-9 if side == "minimum" else -1e-9), 15)}
    return {keyword: bound}


def _numbers(demands: list[dict[str, Any]], whole: bool) -> str:
    schema = {"type": "integer" if whole else "number", "allOf": demands}
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})


def _key(value: Any) -> str:
    """As JSON. It has no difference between 1 and 1.0."""
    whole = is_number(value) and abs(value) < _LARGEST_NUMBER and value == int(value)
    return json.dumps(int(value) if whole else value)


def type_of(value: Any) -> str:
    if is_number(value):
        return "integer" if value == int(value) else "number"
    return "null" if value is None else "string" if isinstance(value, str) else "boolean"
