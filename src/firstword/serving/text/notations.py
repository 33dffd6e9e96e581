"""The ways in which models write a call's arguments. JSON is one of them."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"


@dataclass(frozen=True, slots=True)
class Quote:
    opening: str
    closing: str  # If there is none, the string is empty.
    escapes: bool = False  # With backslashes. If not, a string ends at the first `closing`.

    @property
    def escaped(self) -> str:
        """The quote mark that needs a backslash. Empty if a backslash is like any character."""
        return self.closing if self.escapes else ""

    def write(self, text: str) -> str:
        if self.escapes:
            text = json.dumps(text, ensure_ascii=False)[1:-1]
        if self.escaped == "'":
            text = text.replace('\\"', '"').replace("'", "\\'")
        return self.opening + text + self.closing


DOUBLE_QUOTE, SINGLE_QUOTE = (Quote(mark, mark, escapes=True) for mark in "\"'")


@dataclass(frozen=True, slots=True, kw_only=True)
class Notation:
    """JSON's structure, in any spelling."""

    quotes: tuple[Quote, ...] = (DOUBLE_QUOTE,)
    constants: tuple[str, str, str] = ("true", "false", "null")
    space: str = " "  # After a comma or a colon.
    bare_keys: bool = False
    sorted_keys: bool = False

    def constant(self, as_json: str) -> str:
        """A number stays as it is."""
        return dict(zip(JSON.constants, self.constants, strict=True)).get(as_json, as_json)

    def in_order(self, keys: Collection[str]) -> list[str]:
        return sorted(keys, key=str.lower) if self.sorted_keys else list(keys)

    def write(self, value: Any) -> str:
        comma = "," + self.space
        if isinstance(value, str):
            fitting = (quote for quote in self.quotes if quote.closing not in value)
            return next(fitting, self.quotes[0]).write(value)
        if isinstance(value, Mapping):
            keys = {key: self.write_key(key, ":" * self.bare_keys) for key in self.in_order(value)}
            members = (f"{keys[key]}:{self.space}{self.write(value[key])}" for key in keys)
            return "{" + comma.join(members) + "}"
        if isinstance(value, list | tuple):
            return "[" + comma.join(map(self.write, value)) + "]"
        return self.constant(json.dumps(value))

    def write_key(self, key: str, following: str) -> str:
        """Bare if `following` is given, and a reader can tell where the key ends."""
        return key if following and re.fullmatch(bare_key(following), key) else self.write(key)


JSON = Notation()
PYTHON = Notation(quotes=(SINGLE_QUOTE, DOUBLE_QUOTE), constants=("True", "False", "None"))


@dataclass(frozen=True, slots=True, kw_only=True)
class Fields:
    """Arguments that stand in no brackets of their own:

    before_key KEY after_key VALUE after_value [between before_key KEY ...]
    """

    before_key: str = ""
    after_key: str
    after_value: str = ""  # If there is one, a string needs no quotes, and the schema tells types.
    between: str = ""
    cdata: bool = False  # A string with markup or a new line stands in a CDATA section.
    scalars: Notation = JSON
    arrays: Notation = JSON
    objects: Notation = JSON

    def all_in(self, notation: Notation) -> "Fields":
        return replace(self, scalars=notation, arrays=notation, objects=notation)

    @property
    def end_tag(self) -> str:
        return self.after_value.rstrip()

    @property
    def quotes(self) -> tuple[Quote, ...]:
        """Around a string that is a whole value. They take in the end tag. A bare one is last."""
        if not self.end_tag:
            return self.scalars.quotes
        section = [Quote("<![CDATA[", "]]>" + self.end_tag)] if self.cdata else []
        if self.end_tag[0].isspace():  # An empty string may have one new line for both its tags.
            section.append(Quote(self.end_tag.lstrip(), ""))
        return *section, Quote("", self.end_tag)

    @property
    def literals(self) -> list[str]:
        marks = (quote.opening + quote.closing for quote in self.quotes)
        return [self.before_key, self.after_key, *marks]

    def lookalikes(self, types: Collection[str]) -> str:
        """A pattern for the bare values that are of one of these types, rather than strings."""

        def quotes(notation: Notation) -> str:
            return "".join(quote.opening[0] for quote in notation.quotes)

        patterns = {
            "integer": "-?(0|[1-9][0-9]*)",
            "number": NUMBER,
            "array": rf"\[[{quotes(self.arrays)}\[\]{{0-9\-](?s:.*)",
            "object": rf"\{{[{quotes(self.objects)}}}](?s:.*)",
        }
        return "|".join(pattern for name, pattern in patterns.items() if name in types)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.between.join(
            self.before_key
            + self.scalars.write_key(key, self.after_key)
            + self.after_key
            + self._write_value(arguments[key])
            + self.after_value
            for key in self.scalars.in_order(arguments)
        )

    def _write_value(self, value: Any) -> str:
        if isinstance(value, str) and self.end_tag:
            return f"<![CDATA[{value}]]>" if self.cdata and re.search("[<&\n]", value) else value
        if isinstance(value, list | tuple):
            return self.arrays.write(value)
        return (self.objects if isinstance(value, Mapping) else self.scalars).write(value)


def bare_key(following: str) -> str:
    """A pattern for the keys that need no quotes before this text."""
    stop = rf"\x{ord(following[0]):02X}"
    return rf"""[^ \t\r\n"'<,:)\[\]{{}}{stop}][^\n<{stop}]*"""
