"""Regular expressions for the ways in which JSON can spell characters, strings and integers.

`quote` is the mark that a backslash escapes: JSON's, Python's single one, or none for a text that
has no escapes at all.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

Ranges = tuple[tuple[int, int], ...]  # Of code points, with both ends included.

LAST_CODE_POINT = 0x10FFFF
_UNESCAPED = {'"': r'[^"\\\x00-\x1F]', "'": r"[^'\\\x00-\x08\x0B-\x1F]"}
_BASIC_PLANE = ((0, 0xD7FF), (0xE000, 0xFFFF))  # Without the surrogates.
_LETTERS = dict(zip('"\\\b\f\n\r\t', ('"', r"\\", *"bfnrt"), strict=True))
_ESCAPE_LETTERS = {'"': _LETTERS | {"/": r"\/"}, "'": _LETTERS | {"'": "'"}}


@dataclass(frozen=True, slots=True)
class Characters:
    """A character class."""

    ranges: Ranges = ()
    properties: tuple[str, ...] = ()  # Such as \p{L}. Only llguidance knows their members.
    negated: bool = False


ALL = Characters(((0, LAST_CODE_POINT),))


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return (*gaps, (start, LAST_CODE_POINT)) if start <= LAST_CODE_POINT else tuple(gaps)


@lru_cache(256)
def character(characters: Characters, quote: str, *, every_escape: bool = False) -> str:
    """One of the class, as it is or escaped.

    Nobody escapes printable ASCII, so a class of nothing else has no `\\u` form. A class that is
    to be negated asks for `every_escape`, or an escape would be a way past it.
    """
    outside = complement(characters.ranges)
    ranges = outside if characters.negated else complement(outside)
    scalars = _within(characters.ranges, (*_BASIC_PLANE, (0x10000, LAST_CODE_POINT)))
    members = "".join(rf"\x{{{low:X}}}-\x{{{high:X}}}" for low, high in scalars)
    members = members + "".join(characters.properties) or r"\x00"
    plain = f"[{'^' * characters.negated}{members}]"
    if not quote:
        return plain
    ways, escapes = [f"[{plain}&&{_UNESCAPED[quote]}]"], _ESCAPE_LETTERS[quote]
    if characters.properties and every_escape:
        ranges = ALL.ranges
    elif characters.properties and characters.negated:
        ranges = ()
    elif characters.properties:
        known = [*ranges, *(each for name in characters.properties for each in _category(name))]
        ranges = complement(complement(known))
    if letters := [to for c, to in escapes.items() if _within(ranges, ((ord(c),) * 2,))]:
        ways.append(rf"\\[{''.join(letters)}]")
    if every_escape or any(low < 0x20 or high > 0x7E for low, high in ranges):
        ways += _unicode_escapes(ranges)
    return _either(ways)


def exactly(texts: Iterable[str], quote: str) -> str:
    """An expression in Lark for any one of these."""
    ways = ("".join(_one_character(letter, quote) for letter in text) for text in texts)
    return f"/(?:{'|'.join(ways)})/"


def literal(text: str) -> str:
    """As Lark writes it."""
    return json.dumps(text, ensure_ascii=False)


def integer(least: int | None, most: int | None) -> str:
    """In a range that is not empty."""
    ways = []
    if least is None or least < 0:
        nearest = 1 if most is None else max(1, -most)
        ways.append("-" + _natural(nearest, None if least is None else -least))
    if most is None or most >= 0:
        ways.append(_natural(max(0, least or 0), most))
    return _either(ways)


@lru_cache(64)
def _category(unicode_property: str) -> Ranges:
    """Its members in the basic plane, if it is a general category such as \\p{L} or \\p{Nd}."""
    if not (found := re.fullmatch(r"\\p\{?([CLMNPSZ][a-z]?)\}?", unicode_property)):
        return ()
    members = (c for c in range(0x10000) if unicodedata.category(chr(c)).startswith(found[1]))
    return complement(complement((code, code) for code in members))


@lru_cache(4096)
def _one_character(letter: str, quote: str) -> str:
    code = ord(letter)
    if letter.isascii() and (letter.isalnum() or letter in "_ "):
        return letter
    is_surrogate = 0xD800 <= code <= 0xDFFF
    if not quote:
        return rf"\x{{{0xFFFD if is_surrogate else code:X}}}"
    escapes = _ESCAPE_LETTERS[quote]
    ways = [rf"\\{escapes[letter]}"] if letter in escapes else []
    if re.match(_UNESCAPED[quote], letter) and not is_surrogate:
        ways.append(rf"\x{{{code:X}}}")
    if not 0x20 <= code <= 0x7E:
        ways += list(_unicode_escapes(((code, code),))) or [_escape(code, code)]
    return _either(ways)


def _unicode_escapes(ranges: Ranges) -> Iterator[str]:
    for low, high in _within(ranges, _BASIC_PLANE):
        yield _escape(low, high)
    for low, high in _within(ranges, ((0x10000, LAST_CODE_POINT),)):
        # A pair is 0xD800 + (code - 0x10000) // 1024, then 0xDC00 + (code - 0x10000) % 1024.
        (first, start), (last, end) = divmod(low - 0x10000, 1024), divmod(high - 0x10000, 1024)
        blocks = [(first, first, start, end if first == last else 1023)]
        blocks += [(first + 1, last - 1, 0, 1023), (max(last, first + 1), last, 0, end)]
        for a, b, c, d in blocks:
            if a <= b:
                yield _escape(0xD800 + a, 0xD800 + b) + _escape(0xDC00 + c, 0xDC00 + d)


def _escape(low: int, high: int) -> str:
    return r"\\u" + _numerals(f"{low:04x}", f"{high:04x}", "0123456789abcdef")


def _natural(least: int, most: int | None) -> str:
    low = str(least)
    high = "9" * len(low) if most is None else str(most)
    ways = [f"[1-9][0-9]{{{len(low)},}}"] if most is None else []
    if len(low) < len(high):
        ways.append(_numerals(low, "9" * len(low), "0123456789"))
        if len(low) + 1 < len(high):
            ways.append(f"[1-9][0-9]{{{len(low)},{len(high) - 2}}}")
        low = "1".ljust(len(high), "0")
    return _either([*ways, _numerals(low, high, "0123456789")])


def _numerals(low: str, high: str, digits: str) -> str:
    """From `low` to `high`, which have the same width."""

    def digit(some: str) -> str:
        return f"[{some}{some.lstrip('0123456789').upper()}]"

    if not low:
        return ""
    first, last, width = digits.index(low[0]), digits.index(high[0]), len(low) - 1
    if first == last:
        return digit(low[0]) + _numerals(low[1:], high[1:], digits)
    ways, bottom, top = [], "0" * width, digits[-1] * width
    if low[1:] != bottom:
        ways.append(digit(low[0]) + _numerals(low[1:], top, digits))
        first += 1
    if high[1:] != top:
        ways.append(digit(high[0]) + _numerals(bottom, high[1:], digits))
        last -= 1
    if first <= last:
        ways.append(f"{digit(digits[first : last + 1])}{digit(digits)}{{{width}}}")
    return _either(ways)


def _within(ranges: Ranges, bounds: Ranges) -> Ranges:
    overlaps = ((max(a, c), min(b, d)) for a, b in ranges for c, d in bounds)
    return tuple((low, high) for low, high in overlaps if low <= high)


def _either(ways: list[str]) -> str:
    return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"
