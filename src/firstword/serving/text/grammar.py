"""Writes a reply's layout as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterator

from firstword.serving.text.calls import words_of
from firstword.serving.text.layout import Layout
from firstword.serving.text.schemas import answer_schema, arguments_schema

_TERMINALS = (
    r"ANY: /(?s:.*)/",
    r"BLANKS: /[ \t\r\n]*/",
    r"GAP: /[ \n]{1,2}/",
    r"SPACE: /[ \t\r\n]{0,40}/",  # Given no bound, a small model may write nothing else.
)


def write_grammar(layout: Layout, *, patterns: bool = True) -> str:
    """`patterns` is whether to enforce those of schemas that are not strict."""
    rules, constraints = list(_TERMINALS), layout.constraints
    rules += _start(layout, "body" if constraints.is_free else "GAP? body")
    rules += _free_body(layout) if constraints.is_free else _fixed_body(layout)
    if constraints.answer and not constraints.must_call:
        rules.append(f"answer: %json {answer_schema(constraints.answer, patterns=patterns)}")
    if constraints.functions:
        rules += _calls(layout)
        for number, schema in enumerate(constraints.functions.values()):
            rules.append(f"arguments_{number}: %json {arguments_schema(schema, patterns=patterns)}")
    return "\n".join(rules)


def _start(layout: Layout, after_reasoning: str) -> Iterator[str]:
    if layout.reasoning is None:
        yield "start: body"
        return
    opening = "" if layout.starts_in_reasoning else _quoted(layout.reasoning.opening)
    yield f"start: reasoning {after_reasoning}" + (" | body" if opening else "")
    yield f"reasoning[lazy]: {opening} ANY {_quoted(layout.reasoning.closing)}"


def _free_body(layout: Layout) -> Iterator[str]:
    """Any text, until it starts a call. With no function to call, it cannot start one."""
    before = "ANY" if layout.calls_after_text else "BLANKS"
    not_reasoning = f" & ~({_quoted(layout.reasoning.opening)} ANY)" if layout.reasoning else ""
    functions = layout.constraints.functions or {}
    ways = " | ".join(_joined(way, "BLANKS") for way in layout.syntax.ways_to_arguments)
    signs, bodies = [], ["TEXT?"]
    for number, opening in enumerate(layout.openings):
        if opening.tentative:
            lead = _joined(opening.trigger + opening.to_name, "BLANKS")
            signs.append(f'{lead} /[^"]*/ ({ways}) BLANKS "{{"')
            for index, name in enumerate(functions):
                yield f"HEAD_{number}_{index}: BLANKS {lead} {_quoted(name)} ({ways}) BLANKS"
                bodies.append(f"HEAD_{number}_{index} arguments_{index} closing")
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


def _calls(layout: Layout) -> Iterator[str]:
    syntax, functions = layout.syntax, layout.constraints.functions or {}
    to_arguments, more = _quoted(syntax.to_arguments), ""
    if layout.any_spacing:
        ways = " | ".join(_joined(way, "SPACE") for way in syntax.ways_to_arguments)
        to_arguments = f"({ways}) SPACE"
    if syntax.to_next_name and not layout.constraints.one_call:
        yield from _literal("to_next_name", syntax.to_next_name, layout)
        more = "(to_next_name call)*"
    yield from _literal("closing", syntax.closing, layout)
    yield f"calls: call {more} closing"
    yield "call: " + " | ".join(f"NAME_{n} arguments_{n}" for n in range(len(functions)))
    for number, name in enumerate(functions):
        yield f"NAME_{number}: {_quoted(name)} {to_arguments}"


def _literal(rule: str, literal: str, layout: Layout) -> Iterator[str]:
    """As templates write it, so that it stays cached, unless the layout allows any spacing."""
    if literal and layout.any_spacing:
        yield f"{rule}: {rule.upper()}"
        yield f"{rule.upper()}: SPACE {_joined(literal, 'SPACE')}"
    else:
        yield f"{rule}: {_quoted(literal)}"


def _joined(literal: str, space: str) -> str:
    return f" {space} ".join(map(_quoted, words_of(literal)))


def _quoted(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)
