"""Writes a reply's layout as a grammar, in llguidance's dialect of Lark."""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from operator import eq
from time import thread_time

from firstword.serving.text.calls import CallSyntax, Channels, words_of
from firstword.serving.text.layout import Layout, Schema
from firstword.serving.text.schemas.fields import FieldWriter
from firstword.serving.text.schemas.rules import JsonStyle, RuleWriter
from firstword.serving.text.schemas.shapes import ValueSlot
from firstword.serving.text.schemas.shaping import find_shapes
from firstword.serving.text.schemas.spelling import literal as _quoted
from firstword.serving.text.schemas.subschemas import SchemaReader, TooComplex, refusal, size_bytes
from firstword.serving.text.schemas.terminals import Terminals

TOO_COMPLEX = "It is past the limits on a grammar's size and work. Simplify it"
MOST_GRAMMAR_BYTES = 2 * 2**20
# Reading a schema may take a step for every two of its bytes, and its share of these. A step is
# some microseconds, but for trials of patterns, so there is a limit on CPU time too.
_SHARED_STEPS = 50_000
MOST_READING_S = 6.0  # For all schemas. Each may take half of what is left.

# White space has a bound. Given none, a small model may write nothing else.
_ANSWER_SPACE = r" |\n[ \t]{0,24}"
_ANY_SPACE = r"[ \t\r\n]{1,40}"
_TERMINALS = (
    r"ANY: /(?s:.*)/",
    r"BLANKS: /[ \t\r\n]*/",
    r"GAP: /[ \n]{1,2}/",
    f"SPACE: /{_ANY_SPACE}/?",
)


class LayoutGrammar:
    """Its text is a list of copies, nearly always one. A reply must follow them all."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._terminals = layout, Terminals()
        constraints = layout.constraints
        self.schemas: dict[str, tuple[str, Schema]] = {}  # Rule: whose it is, and the schema.
        if constraints.answer and not constraints.must_call:
            self.schemas["answer"] = "the response format", constraints.answer
        for number, (name, schema) in enumerate((constraints.functions or {}).items()):
            self.schemas[f"arguments_{number}"] = f"the tool {name}", schema
        deadline_s = thread_time() + MOST_READING_S
        self._roots = {
            rule: self._read(rule, schema, deadline_s) for rule, (_, schema) in self.schemas.items()
        }

    def write(self, loosened: Collection[str] = ()) -> list[str]:
        """The schemas of the rules in `loosened` give way to their types."""
        layout, constraints = self._layout, self._layout.constraints
        if channels := layout.syntax.channels:
            rules = [*_start(layout, f"{_quoted(channels.restart)} body")]
            rules += _messages(layout, channels)
        elif constraints.is_free:
            rules = [*_start(layout, "body"), *_free_body(layout)]
        else:
            rules = [*_start(layout, "GAP? body"), *_fixed_body(layout)]
        rules += _TERMINALS
        if constraints.functions:
            rules += _calls(layout)
        roots = {rule: root for rule, root in self._roots.items() if rule not in loosened}
        tools = [rule for rule in loosened if rule != "answer"]
        rules += [f"{rule}: {tools[0]}" for rule in tools[1:]]  # Any object, written once.
        if tools:
            roots[tools[0]] = self._read(tools[0], Schema({}, strict=False), math.inf)
        if "answer" in loosened:
            roots["answer"] = self._read("answer", self.schemas["answer"][1].loosened(), math.inf)
        return self._copies(rules, roots)

    def write_alone(self, rule: str) -> list[str]:
        return self._copies([f"start: {rule}"], {rule: self._roots[rule]})

    def _read(self, rule: str, schema: Schema, deadline_s: float) -> ValueSlot:
        owner = self.schemas[rule][0]
        steps = 100 + size_bytes(schema) // 2 + _SHARED_STEPS // len(self.schemas)
        try:
            reader = SchemaReader(schema, owner, steps, (thread_time() + deadline_s) / 2)
            return find_shapes(reader, self._terminals, arguments=rule != "answer")
        except TooComplex:
            raise refusal(f"that of {owner}", TOO_COMPLEX) from None

    def _copies(self, outer: list[str], roots: Mapping[str, ValueSlot]) -> list[str]:
        texts: list[str] = []
        copies = 1
        while len(texts) < copies:
            rules = list(outer)
            for rule, root in roots.items():
                writer = self._writer(rule, copy=len(texts))
                rules += writer.write(root)
                copies = max(copies, writer.copies)
            texts.append("\n".join([*rules, *self._terminals.definitions_for("\n".join(rules))]))
            if len(texts[0]) * copies > MOST_GRAMMAR_BYTES:
                raise TooComplex
        return texts

    def _writer(self, rule: str, copy: int) -> RuleWriter:
        """Arguments are spaced as a template will write the call, so that they stay cached."""
        layout, strict = self._layout, self.schemas[rule][1].strict
        if rule == "answer":
            space: str | None = _ANY_SPACE if layout.written else _ANSWER_SPACE
        else:
            space = _ANY_SPACE if layout.any_spacing else None
        style = JsonStyle(space=space, keeps_order=strict and rule == "answer", strict=strict)
        if rule != "answer" and layout.syntax.fields:
            return FieldWriter(rule, self._terminals, style, copy, layout.syntax.fields)
        return RuleWriter(rule, self._terminals, style, copy)


def _start(layout: Layout, after_reasoning: str) -> Iterator[str]:
    if layout.reasoning is None:
        yield "start: body"
        return
    opening = "" if layout.starts_in_reasoning else _to_reasoning(layout)
    yield f"start: reasoning {after_reasoning}" + (" | body" if opening else "")
    yield f"reasoning[lazy]: {opening} ANY {_quoted(layout.reasoning.closing)}"


def _to_reasoning(layout: Layout) -> str:
    assert layout.reasoning
    return r'"\n"? ' * (not layout.syntax.channels) + _quoted(layout.reasoning.opening)


def _free_body(layout: Layout) -> Iterator[str]:
    """Any text, until it starts a call. With no function to call, it cannot start one."""
    before = "ANY" if layout.calls_after_text else "BLANKS"
    not_reasoning = f" & ~({_to_reasoning(layout)} ANY)" if layout.reasoning else ""
    syntax, functions = layout.syntax, layout.constraints.functions or {}
    ways = " | ".join(_joined(way, "BLANKS") for way in syntax.ways_to_arguments)
    signs, bodies = [], ["TEXT?"]
    for number, opening in enumerate(layout.openings):
        if opening.tentative:
            lead = _joined(opening.trigger + opening.to_name, "BLANKS")
            names = ["/[A-Za-z0-9_.]+/", *map(_quoted, functions)] if syntax.fields else ['/[^"]*/']
            signs.append(f"{lead} ({' | '.join(names)}) ({ways}) BLANKS {_quoted(syntax.bracket)}")
            for index, name in enumerate(functions):
                yield f"HEAD_{number}_{index}: BLANKS {lead} {_quoted(name)} ({ways}) BLANKS"
                bodies.append(f"HEAD_{number}_{index} arguments_{index} rest")
            continue
        signs.append(trigger := _joined(opening.trigger, "BLANKS"))
        if functions:
            yield f"HEAD_{number}: ({before} {trigger}){not_reasoning}"
            yield f"head_{number}[lazy]: HEAD_{number}"
            yield from _literal(f"to_name_{number}", opening.to_name, layout)
            bodies.append(f"head_{number} to_name_{number} calls")
    yield f"TEXT: ANY & ~({before} ({' | '.join(signs)}) ANY){not_reasoning}"
    yield "body: " + " | ".join(bodies)


def _fixed_body(layout: Layout) -> Iterator[str]:
    bodies = [] if layout.constraints.must_call else ["answer"]
    for number, opening in enumerate(layout.openings if layout.constraints.functions else ()):
        yield from _literal(f"opening_{number}", opening.trigger + opening.to_name, layout)
        bodies.append(f"opening_{number} calls")
    yield "body: " + " | ".join(bodies)


def _messages(layout: Layout, channels: Channels) -> Iterator[str]:
    """The answer, or a call. If the reply is free, a preamble may come before either."""
    constraints, end = layout.constraints, _quoted(channels.end)
    lasts = [f"{_quoted(layout.syntax.literals[0])} calls"] if constraints.functions else []
    if not constraints.must_call:
        lasts.append(f"{_quoted(channels.answer)} answer" if constraints.answer else "TEXT")
    yield f"TEXT: {_quoted(channels.answer)} (ANY & ~(ANY {end} ANY))"
    yield f"preamble[lazy]: {_quoted(channels.preamble)} ANY {end}"
    preamble = f"(preamble {_quoted(channels.restart)})?"
    yield f"body: {preamble * bool(constraints.is_free and constraints.functions)} last"
    yield "last: " + " | ".join(lasts)


def _calls(layout: Layout) -> Iterator[str]:
    syntax, functions = layout.syntax, layout.constraints.functions or {}
    to_arguments, more = _quoted(syntax.to_arguments), ""
    if layout.any_spacing:
        ways = " | ".join(_joined(way, "SPACE") for way in syntax.ways_to_arguments)
        to_arguments = "SPACE " * syntax.to_arguments[0].isspace() + f"({ways}) SPACE"
    if syntax.to_next_name and not layout.constraints.one_call:
        yield from _literal("to_next_name", syntax.to_next_name, layout)
        more = "(to_next_name call)*"
    yield from _literal("closing", syntax.closing, layout)
    yield "calls: call rest"
    yield f"rest: {more} (closing{_early_end(syntax) if more else ''})"
    yield "call: " + " | ".join(f"NAME_{n} arguments_{n}" for n in range(len(functions)))
    for number, name in enumerate(functions):
        yield f"NAME_{number}: {_quoted(name)} {to_arguments}"


def _early_end(syntax: CallSyntax) -> str:
    """Where two long markers start alike, llguidance would force that start, spelled in letters.

    It forces nothing at a place where the reply may also end.
    """
    length = sum(takewhile(bool, map(eq, syntax.closing, syntax.to_next_name or "")))
    before, _, begun = syntax.closing[:length].rpartition("<")
    return f" | {_quoted(before)}" if before and begun and ">" not in begun else ""


def _literal(rule: str, literal: str, layout: Layout) -> Iterator[str]:
    """As templates write it, so that it stays cached, unless the layout allows any spacing."""
    if literal and layout.any_spacing:
        yield f"{rule}: {rule.upper()}"
        yield f"{rule.upper()}: SPACE {_joined(literal, 'SPACE')}"
    else:
        yield f"{rule}: {_quoted(literal)}"


def _joined(literal: str, space: str) -> str:
    return f" {space} ".join(map(_quoted, words_of(literal)))
