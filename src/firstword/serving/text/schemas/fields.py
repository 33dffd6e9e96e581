"""Writes the rules for arguments that stand in tags, or as Python's keywords."""

import json
from dataclasses import replace
from functools import partial

from firstword.serving.text.notations import Fields, Quote
from firstword.serving.text.schemas import spelling
from firstword.serving.text.schemas.rules import JsonStyle, RuleWriter
from firstword.serving.text.schemas.scalars import type_of
from firstword.serving.text.schemas.shapes import (
    ArrayShape,
    ListedShape,
    NumberShape,
    ObjectShape,
    StringShape,
    ValueShape,
    ValueSlot,
)
from firstword.serving.text.schemas.subschemas import TYPES
from firstword.serving.text.schemas.terminals import (
    Terminals,
    Text,
    all_of,
    in_any_quotes,
    other_than,
)

_NOTHING = '""'


class FieldWriter(RuleWriter):
    """Writes the outermost object. What its values contain is left to other writers."""

    def __init__(
        self, name: str, terminals: Terminals, style: JsonStyle, copy: int, fields: Fields
    ) -> None:
        super().__init__(name, terminals, replace(style, notation=fields.scalars), copy)
        self._fields, self._end_tag = fields, spelling.literal(fields.end_tag)
        self._comma, self._close = spelling.literal(fields.between), {"}": _NOTHING}
        self._values: dict[ValueSlot, str] = {}
        self._inner = {
            notation: RuleWriter(
                f"{name}_in{n}", terminals, replace(style, notation=notation), copy
            )
            for n, notation in enumerate((fields.arrays, fields.objects))
        }

    def finish(self) -> list[str]:
        rules = super().finish()
        for writer in self._inner.values():
            rules += writer.finish()
            self.copies = max(self.copies, writer.copies)
        return rules

    def _enclosed(self, brackets: str, inside: str, *, may_be_empty: bool) -> str:
        return " | ".join([inside] * bool(inside) + [_NOTHING] * may_be_empty)

    def _member(self, key: str | Text, slot: ValueSlot) -> str:
        fields = self._fields
        if slot not in self._values:
            ways = dict.fromkeys(way for shape in slot.shapes for way in self._ways(shape, slot))
            self._values[slot] = self._rule(f"{self._name}_value{len(self._values)}", list(ways))
        before, after = map(spelling.literal, (fields.before_key, fields.after_key))
        head = self._terminals.name(f"{before} {self._key(key, fields.after_key)} {after}")
        blanks = fields.after_value.removeprefix(fields.end_tag)
        return f"{head} {self._values[slot]} {spelling.literal(blanks)}"

    def _ways(self, shape: ValueShape, slot: ValueSlot) -> list[str]:
        """The lexer is greedy, so a scalar is one terminal with its end tag, as a string is."""
        name, fields = self._terminals.name, self._fields
        match shape:
            case StringShape(text):
                return [self._whole_string(text, quote, slot) for quote in fields.quotes]
            case NumberShape(expression) if _is_compiled_apart(shape):
                return [f"{expression} {self._end_tag}"]
            case NumberShape(expression):
                return [name(f"{expression} {self._end_tag}")]
            case ListedShape(values):
                strings = [json.loads(value) for value in values if value[0] == '"']
                others = [value for value in values if value[0] != '"']
                ways = [name(f"{self._one_of(others)} {self._end_tag}")] if others else []
                text = partial(spelling.exactly, strings)
                return ways + [self._terminals.quoted(text, q) for q in fields.quotes if strings]
        notation = fields.arrays if isinstance(shape, ArrayShape) else fields.objects
        return [f"{self._inner[notation].slot(ValueSlot([shape]))} {self._end_tag}"]

    def _whole_string(self, text: Text, quote: Quote, slot: ValueSlot) -> str:
        """A bare one cannot look like what the parser would take for something else."""
        if quote.opening:
            return self._terminals.quoted(text, quote)
        taken = [f"{spelling.literal(q.opening)} /(?s:.*)/" for q in self._fields.quotes[:-1]]
        if pattern := self._fields.lookalikes(self._rival_types(slot)):
            taken.append(f"/{pattern}/")
        if self._style.strict and any(map(_is_compiled_apart, slot.shapes)):
            taken.append("/[0-9-](?s:.*)/")
        text = all_of(text, *(other_than(in_any_quotes(each)) for each in taken))
        return self._terminals.quoted(text, quote)

    def _rival_types(self, slot: ValueSlot) -> set[str]:
        types = {name for shape in slot.shapes for name in _types_of(shape)}
        if len(types) == len(TYPES):  # However it is read, it fits.
            return set()
        return types - {"integer", "number"} if any(map(_is_compiled_apart, slot.shapes)) else types


def _is_compiled_apart(shape: ValueShape) -> bool:
    """Such a number cannot be a part of a terminal, so a string that starts alike outlasts it."""
    return isinstance(shape, NumberShape) and shape.expression.startswith("%json")


def _types_of(shape: ValueShape) -> set[str]:
    match shape:
        case ListedShape(values):
            return {type_of(json.loads(value)) for value in values}
        case NumberShape(_, whole):
            return {"integer"} if whole else {"integer", "number"}
        case ArrayShape():
            return {"array"}
    return {"object" if isinstance(shape, ObjectShape) else "string"}
