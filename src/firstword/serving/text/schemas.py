"""Readies a caller's JSON Schema for the grammar compiler."""

import json
from collections.abc import Mapping
from typing import Any

from firstword.errors import InvalidRequest
from firstword.serving.text.layout import Schema

MOST_LEVELS = 64
MOST_REFERENCES = 1000

# A space, or a new line and its indentation. Given more, a small model may write nothing else.
_ANSWER_SPACING = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
# As a template will write the call when it comes back, so that its tokens are still cached.
_ARGUMENT_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPEN_ENDED = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}


def answer_schema(schema: Schema, *, patterns: bool) -> str:
    """`patterns` is whether to enforce those of a schema that is not strict."""
    return _prepared(schema, {}, _ANSWER_SPACING, patterns)


def arguments_schema(schema: Schema, *, patterns: bool) -> str:
    definition = schema.definition
    overrides: dict[str, Any] = {"type": "object"}
    takes_none = definition.get("properties") == {} and not definition.get("required")
    if takes_none and not {"additionalProperties", *_OPEN_ENDED} & definition.keys():
        overrides["additionalProperties"] = False
    return _prepared(schema, overrides, _ARGUMENT_SPACING, patterns)


def _prepared(
    schema: Schema, overrides: Mapping[str, Any], spacing: Mapping[str, Any], patterns: bool
) -> str:
    keys = _checked_keys(schema.definition)
    definition = schema.definition if patterns or schema.strict else _plain(schema.definition)
    if "allOf" not in keys:  # Its branches add properties to one another.
        definition = _closed(definition)
    options = {**spacing, "lenient": not schema.strict}
    return json.dumps({**definition, **overrides, "x-guidance": options})


def _checked_keys(definition: Mapping[str, Any]) -> list[str]:
    """The compiler recurses through levels and references, on a stack that must not overflow."""
    keys: list[str] = []
    level: list[Any] = [definition]
    for _ in range(MOST_LEVELS):
        keys += [key for node in level if isinstance(node, Mapping) for key in node]
        values = (node.values() if isinstance(node, Mapping) else node for node in level)
        level = [value for some in values for value in some if isinstance(value, Mapping | list)]
        if not level:
            break
    if level:
        raise InvalidRequest(f"A schema is nested past the limit of {MOST_LEVELS} levels.")
    if keys.count("$ref") > MOST_REFERENCES:
        raise InvalidRequest(f"A schema has more than the limit of {MOST_REFERENCES} references.")
    return keys


def _closed(node: Any) -> Any:
    """An object that lists its properties gets no others unless it says so: models invent them."""
    if not isinstance(node, Mapping):
        return node
    closed = dict(node)
    for keyword in ("properties", "$defs", "definitions"):
        if isinstance(node.get(keyword), Mapping):
            closed[keyword] = {name: _closed(inner) for name, inner in node[keyword].items()}
    if "items" in node:
        closed["items"] = _closed(node["items"])
    match node.get("properties"), node.get("required", []):
        case {**listed}, [*required] if listed and not _OPEN_ENDED & node.keys():
            if all(str(name) in listed for name in required):
                closed.setdefault("additionalProperties", False)
    return closed


def _plain(node: Any) -> Any:
    """Without patterns, of which some (those that look ahead) cannot be compiled."""
    if isinstance(node, list):
        return [_plain(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    kept = (key for key in node if key != "pattern" or not isinstance(node[key], str))
    return {key: _plain(node[key]) for key in kept}
