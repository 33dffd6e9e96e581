"""Reads one call's arguments as they come, and gives them as JSON."""

import json
import re
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from typing import Protocol, TypeVar

from pydantic_core import from_json

from firstword.serving.text.notations import JSON, NUMBER, PYTHON, Fields, Notation, Quote
from firstword.serving.text.schemas.subschemas import TYPES
from firstword.serving.text.stops import start_of_possible

T = TypeVar("T")
Reading = Generator[None, None, T]  # It yields whenever it has to wait for more text.

_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)
_NOT_BLANK = re.compile(r"[^ \t\r\n]")
_AFTER_WORD = re.compile(r"[ \t\r\n,)\]}<]")
_CONSTANTS = {n.constant(word): word for n in (JSON, PYTHON) for word in JSON.constants}
_LIST_OF_CONSTANTS = re.compile(rf"\[({'|'.join(_CONSTANTS)})[,\]]")
_STRING_OR_WORD = re.compile(r"""(?s)'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\w+""")
_LONGEST_SCALAR = 64  # Characters. A bare value that is longer is given before it has ended.


class ArgumentReader(Protocol):
    def add(self, text: str) -> tuple[str, str | None]:
        """The JSON that is now certain, and once the arguments have ended, the text after them."""


class JsonReader:
    def __init__(self) -> None:
        self._depth, self._in_string, self._escaping, self._begun = 0, False, False, False

    def add(self, text: str) -> tuple[str, str | None]:
        if not (text := text if self._begun else text.lstrip(" \t\r\n")):
            return "", None
        self._begun, start, self._escaping = True, int(self._escaping), False
        for found in _STRUCTURE.finditer(text, start):
            self._escaping = found[0] == "\\"
            if found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string and found[0] in "{}":
                self._depth += 1 if found[0] == "{" else -1
                if self._depth <= 0:
                    return text[: found.end()], text[found.end() :]
        return text, None


class ValueReader:
    """Reads a value that its own quotes or brackets delimit."""

    def __init__(self, notation: Notation) -> None:
        self._text, self._at = "", 0
        self._json: list[str] = []
        self._reading = self._read(notation)

    def add(self, text: str) -> tuple[str, str | None]:
        self._text, self._at, rest = self._text[self._at :] + text, 0, None
        try:
            next(self._reading)
        except StopIteration:
            rest = self._text[self._at :]
        written = "".join(self._json)
        self._json.clear()
        return written, rest

    def _read(self, notation: Notation) -> Reading[None]:
        yield from self._value(notation)

    def _value(self, notation: Notation) -> Reading[None]:
        brackets, last = list[str](), ""
        while brackets or not last:
            first = yield from self._next_letter()
            if first in "[{]},:":
                self._at += 1
                self._json.append(first + " " * (first in ",:"))
                if first in "[{":
                    brackets.append(first)
                elif first in "]}":
                    del brackets[-1:]
            elif brackets[-1:] == ["{"] and last in "{,":
                self._json.append(JSON.write((yield from self._key(notation, ":"))) + ": ")
                first = ":"
            elif quote := (yield from self._opening(notation.quotes)):
                yield from self._string(quote)
            else:
                word = yield from self._word()
                self._json.append(_scalar(word) or JSON.write(word))
            last = first

    def _key(self, notation: Notation, following: str) -> Reading[str]:
        """Takes what follows it too."""
        pieces: list[str] = []
        if quote := (yield from self._opening(notation.quotes)):
            yield from self._inside(quote, pieces.append)
        yield from self._inside(Quote("", following), pieces.append)
        return "".join(pieces)

    def _string(self, quote: Quote) -> Reading[None]:
        self._json.append('"')
        yield from self._inside(quote, lambda text: self._json.append(JSON.write(text)[1:-1]))
        self._json.append('"')

    def _inside(self, quote: Quote, give: Callable[[str], None]) -> Reading[None]:
        """Gives a string's text in pieces, and takes its closing."""
        if quote.escapes:
            special = re.compile(rf"[\\{quote.closing}]")
            while (yield from self._until(special, give)) != quote.closing:
                give((yield from self._escape()))
        else:
            while (end := self._text.find(quote.closing, self._at)) < 0:
                give(self._take(max(self._at, start_of_possible(quote.closing, self._text))))
                yield
            give(self._take(end))
        self._at += len(quote.closing)

    def _escape(self) -> Reading[str]:
        """One that JSON does not have stands for itself, but for that of an apostrophe."""
        letter = (yield from self._ahead(2))[1]
        escape = yield from self._ahead(6 if letter == "u" else 2)
        if re.match(r"\\u[dD][89abAB]", escape) and (yield from self._starts(escape + "\\u")):
            escape = yield from self._ahead(12)
        with suppress(ValueError):
            text: str = json.loads(f'"{escape}"')
            self._at += len(escape)
            return text.encode(errors="replace").decode()  # Half a pair cannot be sent.
        return self._take(self._at + 2).replace("\\'", "'")

    def _word(self) -> Reading[str]:
        pieces = [self._take(self._at + 1)]
        yield from self._until(_AFTER_WORD, pieces.append)
        return "".join(pieces)

    def _opening(self, quotes: Collection[Quote]) -> Reading[Quote | None]:
        for quote in quotes:
            if (yield from self._skip(quote.opening)):
                return quote
        return None

    def _next_letter(self) -> Reading[str]:
        """After any blanks."""
        return (yield from self._until(_NOT_BLANK, lambda _: None))

    def _until(self, letters: re.Pattern[str], give: Callable[[str], None]) -> Reading[str]:
        while not (found := letters.search(self._text, self._at)):
            give(self._take(len(self._text)))
            yield
        give(self._take(found.start()))
        return found[0]

    def _skip(self, literal: str) -> Reading[bool]:
        if found := (yield from self._starts(literal)):
            self._at += len(literal)
        return found

    def _starts(self, literal: str) -> Reading[bool]:
        while literal.startswith(begun := self._text[self._at : self._at + len(literal)]):
            if begun == literal:
                return True
            yield
        return False

    def _ahead(self, count: int) -> Reading[str]:
        while len(self._text) < self._at + count:
            yield
        return self._text[self._at : self._at + count]

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        return text


class FieldReader(ValueReader):
    def __init__(self, fields: Fields, closing: str, types_of: Callable[[str], set[str]]) -> None:
        """`closing` follows the last field. `types_of` gives those that a key's value may have."""
        super().__init__(fields.scalars)
        self._fields, self._closing, self._types_of = fields, closing, types_of

    def _read(self, notation: Notation) -> Reading[None]:
        fields, comma = self._fields, ""
        self._json.append("{")
        while (yield from self._starts_a_field()):
            key = yield from self._key(notation, fields.after_key)
            self._json.append(f"{comma}{JSON.write(key)}: ")
            if fields.end_tag:
                yield from self._bare_value(self._types_of(key))
            else:
                yield from self._value(notation)
            comma = ", "
        self._json.append("}")

    def _starts_a_field(self) -> Reading[bool]:
        yield from self._next_letter()
        yield from self._skip(self._fields.between.strip())
        first = yield from self._next_letter()
        if self._fields.before_key:
            return (yield from self._skip(self._fields.before_key))
        return first != self._closing[0]

    def _bare_value(self, types: set[str]) -> Reading[None]:
        """It is a string unless it looks like a value of another of these types."""
        fields, (*sections, bare) = self._fields, self._fields.quotes
        if quote := (yield from self._opening(sections)):
            return (yield from self._string(quote))
        start, is_whole = yield from self._start_of_value(types)
        if is_whole and (scalar := _scalar(start)) and _fits(scalar, types):
            self._json.append(scalar)
            return (yield from self._inside(bare, lambda _: None))
        notation = fields.arrays if start.startswith("[") else fields.objects
        containers = fields.lookalikes(types & {"array", "object"}) or "(?!)"
        is_alike = re.match(containers, start) or _LIST_OF_CONSTANTS.match(start)
        if types == set(TYPES) and is_alike:  # It may be any text, though.
            pieces: list[str] = []
            yield from self._inside(bare, pieces.append)
            self._json.append(_container_or_string("".join(pieces), notation))
        elif re.match(containers if "string" in types else r"[\[{]", start):
            yield from self._value(notation)
            yield from self._inside(bare, lambda _: None)
        else:
            yield from self._string(bare)

    def _start_of_value(self, types: set[str]) -> Reading[tuple[str, bool]]:
        """Enough of it to tell its type, and whether that is all of it. Nothing is taken."""
        end_tag = self._fields.end_tag
        window = 0 if types == {"string"} else _LONGEST_SCALAR + len(end_tag)
        while True:
            start, found, _ = self._text[self._at : self._at + window].partition(end_tag)
            if found or len(start) == window:
                return start, bool(found)
            yield


def _scalar(word: str) -> str | None:
    return word if re.fullmatch(NUMBER, word) else _CONSTANTS.get(word)


def _fits(scalar: str, types: set[str]) -> bool:
    """Where no string is allowed, any scalar is nearer to what was meant."""
    number = "integer" if scalar.lstrip("-").isdecimal() else "number"
    own = {"true": "boolean", "false": "boolean", "null": "null"}.get(scalar, number)
    return own in types or "string" not in types


def _container_or_string(text: str, notation: Notation) -> str:
    def outline(found: re.Match[str]) -> str:
        return '""' if found[0][0] in "'\"" else _CONSTANTS.get(found[0], found[0])

    written, rest = (text, "") if notation == JSON else ValueReader(notation).add(text)
    with suppress(ValueError):
        if notation != JSON:  # The reader is lenient: it takes [1 2] for [12].
            from_json(_STRING_OR_WORD.sub(outline, text))
        if rest == "" and from_json(written, allow_inf_nan=False) is not None:
            return written
    return JSON.write(text)
