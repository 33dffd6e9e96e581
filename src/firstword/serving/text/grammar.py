"""Writes a reply's layout as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterator

from firstword.serving.text.layout import Layout
from firstword.serving.text.schemas import answer_schema, arguments_schema


def write_grammar(layout: Layout, *, patterns: bool = True) -> str:
    """`patterns` is whether to enforce those of schemas that are not strict."""
    rules = [r"ANY: /(?s:.*)/", r"BLANKS: /[ \n]*/", r"GAP: /[ \n]{1,2}/"]
    constraints = layout.constraints
    free = constraints.answer is None and not constraints.must_call
    rules += _start(layout, "body" if free else "GAP? body")
    rules += _free_body(layout) if free else _fixed_body(layout, patterns)
    if constraints.functions:
        rules += _calls(layout, patterns)
    return "\n".join(rules)


def _start(layout: Layout, after_reasoning: str) -> Iterator[str]:
    if layout.reasoning is None:
        yield "start: body"
        return
    opening = "" if layout.starts_in_reasoning else _quoted(layout.reasoning.opening)
    yield f"start: reasoning {after_reasoning}" + (" | body" if opening else "")
    yield f"reasoning[lazy]: {opening} ANY {_quoted(layout.reasoning.closing)}"


def _free_body(layout: Layout) -> Iterator[str]:
    """Any text, until it has a trigger. With no function to call, it cannot have one."""
    before = "ANY" if layout.calls_after_text else "BLANKS"
    not_reasoning = f" & ~({_quoted(layout.reasoning.opening)} ANY)" if layout.reasoning else ""
    triggers = " | ".join(_quoted(opening.trigger) for opening in layout.openings)
    yield f"TEXT: ANY & ~({before} ({triggers}) ANY){not_reasoning}"
    bodies = ["TEXT?"]
    for number, opening in enumerate(layout.openings if layout.constraints.functions else ()):
        yield f"HEAD_{number}: ({before} {_quoted(opening.trigger)}){not_reasoning}"
        yield f"head_{number}[lazy]: HEAD_{number}"
        bodies.append(f"head_{number} {_quoted(opening.to_name)} calls")
    yield "body: " + " | ".join(bodies)


def _fixed_body(layout: Layout, patterns: bool) -> Iterator[str]:
    constraints, bodies = layout.constraints, []
    if constraints.answer and not constraints.must_call:
        yield f"answer: %json {answer_schema(constraints.answer, patterns=patterns)}"
        bodies.append("answer")
    if constraints.functions:
        bodies += [f"{_quoted(o.trigger + o.to_name)} calls" for o in layout.openings]
    yield "body: " + " | ".join(bodies)


def _calls(layout: Layout, patterns: bool) -> Iterator[str]:
    syntax, functions = layout.syntax, layout.constraints.functions or {}
    more = ""
    if syntax.to_next_name and not layout.constraints.one_call:
        more = f"({_quoted(syntax.to_next_name)} call)*"
    yield f"calls: call {more} {_quoted(syntax.closing)}"
    yield "call: " + " | ".join(f"call_{number}" for number in range(len(functions)))
    for number, (name, schema) in enumerate(functions.items()):
        arguments = arguments_schema(schema, patterns=patterns)
        yield f"call_{number}: {_quoted(name + syntax.to_arguments)} %json {arguments}"


def _quoted(literal: str) -> str:
    return json.dumps(literal) if literal else ""
