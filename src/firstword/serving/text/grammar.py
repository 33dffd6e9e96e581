"""Writes a reply's layout as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterator

from firstword.serving.text.layout import Layout
from firstword.serving.text.schemas import answer_schema, arguments_schema


def write_grammar(layout: Layout, *, patterns: bool = True) -> str:
    """`patterns` is whether to enforce those of schemas that are not strict."""
    rules = [r"ANY: /(?s:.*)/", r"BLANKS: /[ \n]*/", r"GAP: /[ \n]{1,2}/"]
    demands = layout.demands
    free = demands.answer is None and not demands.must_call
    rules += _start(layout, "body" if free else "GAP? body")
    rules += _free_body(layout) if free else _fixed_body(layout, patterns)
    if demands.functions:
        rules += _calls(layout, patterns)
    return "\n".join(rules)


def _start(layout: Layout, after_thought: str) -> Iterator[str]:
    if layout.thought is None:
        yield "start: body"
        return
    opening = "" if layout.starts_in_thought else _quoted(layout.thought.opening)
    yield f"start: thought {after_thought}" + (" | body" if opening else "")
    yield f"thought[lazy]: {opening} ANY {_quoted(layout.thought.closing)}"


def _free_body(layout: Layout) -> Iterator[str]:
    """Any text, until it has a trigger. With no function to call, it cannot have one."""
    before = "ANY" if layout.calls_after_text else "BLANKS"
    unthought = f" & ~({_quoted(layout.thought.opening)} ANY)" if layout.thought else ""
    triggers = " | ".join(_quoted(opening.trigger) for opening in layout.openings)
    yield f"TEXT: ANY & ~({before} ({triggers}) ANY){unthought}"
    bodies = ["TEXT?"]
    for number, opening in enumerate(layout.openings if layout.demands.functions else ()):
        yield f"HEAD_{number}: ({before} {_quoted(opening.trigger)}){unthought}"
        yield f"head_{number}[lazy]: HEAD_{number}"
        bodies.append(f"head_{number} {_quoted(opening.to_name)} calls")
    yield "body: " + " | ".join(bodies)


def _fixed_body(layout: Layout, patterns: bool) -> Iterator[str]:
    demands, bodies = layout.demands, []
    if demands.answer and not demands.must_call:
        yield f"answer: %json {answer_schema(demands.answer, patterns=patterns)}"
        bodies.append("answer")
    if demands.functions:
        bodies += [f"{_quoted(o.trigger + o.to_name)} calls" for o in layout.openings]
    yield "body: " + " | ".join(bodies)


def _calls(layout: Layout, patterns: bool) -> Iterator[str]:
    syntax, functions = layout.syntax, layout.demands.functions or {}
    more = ""
    if syntax.to_next_name and not layout.demands.one_call:
        more = f"({_quoted(syntax.to_next_name)} call)*"
    yield f"calls: call {more} {_quoted(syntax.closing)}"
    yield "call: " + " | ".join(f"call_{number}" for number in range(len(functions)))
    for number, (name, schema) in enumerate(functions.items()):
        arguments = arguments_schema(schema, patterns=patterns)
        yield f"call_{number}: {_quoted(name + syntax.to_arguments)} %json {arguments}"


def _quoted(literal: str) -> str:
    return json.dumps(literal) if literal else ""
