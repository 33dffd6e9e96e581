"""Reads a schema's parts: checks their keywords, follows references and multiplies out unions."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import thread_time
from typing import Any
from urllib.parse import unquote

from firstword.errors import InvalidRequest
from firstword.serving.text import cancellation
from firstword.serving.text.layout import Schema

MOST_LEVELS = 64
MOST_REFERENCES = 1000
# Unions that meet at one value multiply. So many branches may be read again, and no more.
MOST_REPEATED_BRANCHES = 256

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_TYPE_ALIASES = {
    **{name: name for name in TYPES},
    **{"dict": "object", "list": "array", "tuple": "array", "str": "string", "float": "number"},
    **{"double": "number", "int": "integer", "bool": "boolean", "none": "null"},
}
_UNSUPPORTED = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)


def is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _instance(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


_FORMS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    keyword: (description, is_right)
    for keywords, description, is_right in (
        ("$ref pattern format", "a string", _instance(str)),
        ("type", "a name or a list of them", _instance(str, list, tuple)),
        ("enum required prefixItems", "a list", _instance(list, tuple)),
        ("allOf anyOf oneOf", "a list of schemas", lambda v: isinstance(v, list) and bool(v)),
        ("properties patternProperties", "an object", _instance(Mapping)),
        (
            "additionalProperties additionalItems propertyNames",
            "a schema",
            _instance(Mapping, bool),
        ),
        ("items", "a schema", _instance(Mapping, bool, list)),
        ("uniqueItems nullable", "true or false", _instance(bool)),
        ("minimum maximum", "a number", is_number),
        ("exclusiveMinimum exclusiveMaximum", "a number", lambda v: is_number(v) or v is True),
        ("multipleOf", "a number above 0", lambda v: is_number(v) and v > 0),
        (
            "minLength maxLength minItems maxItems minProperties maxProperties",
            "a count",
            lambda v: is_number(v) and v >= 0 and v == int(v),
        ),
    )
    for keyword in keywords.split()
}


@dataclass(frozen=True, slots=True, eq=False)
class Subschema:
    """`keywords` are those that can be enforced, each in one form. Look nothing up in `source`."""

    source: Any
    parent: "Subschema | None" = None
    steps: Sequence[str | int] = ()  # From its parent, or from the root.
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> str:
        steps: list[str | int] = []
        place: Subschema | None = self
        while place:
            steps[:0], place = place.steps, place.parent
        return "/".join(["#", *(str(step)[:80] for step in steps)])

    def without(self, keyword: str) -> "Subschema":
        return replace(self, keywords={k: v for k, v in self.keywords.items() if k != keyword})


class Conflict(Exception):
    """No value fits, and dropping this keyword is a step to one that does."""

    def __init__(self, part: Subschema, keyword: str, reason: str = "No value fits it") -> None:
        self.part, self.keyword, self.reason = part, keyword, reason


class TooComplex(Exception):
    pass


@dataclass(slots=True)
class Alternative:
    """One branch of every union that applies to a value. The value must fit all its parts."""

    parts: dict[Subschema, None] = field(default_factory=dict)
    one_of: dict[Subschema, int] = field(default_factory=dict)  # The branch that each one took.
    # A part to read, or a keyword of its to come back to, with the references that led to it.
    unread: list[tuple[Subschema, str, frozenset[Subschema]]] = field(default_factory=list)


class SchemaReader:
    def __init__(self, schema: Schema, owner: str, steps: int, deadline_s: float) -> None:
        """`owner` names it in refusals. `deadline_s` is in this thread's CPU time."""
        self.strict, self._definition, self._owner = schema.strict, schema.definition, owner
        self._steps, self._deadline_s = steps, deadline_s
        self._parts: dict[int, Subschema] = {}
        self.root = self.read(schema.definition)

    def spend(self, steps: int) -> None:
        cancellation.check()
        self._steps -= steps
        if self._steps < 0 or thread_time() > self._deadline_s:
            raise TooComplex

    def pass_over(self, part: Subschema, keyword: str, reason: str) -> None:
        """The keyword will not be enforced here, which a strict schema does not allow."""
        if self.strict:
            raise refusal(f'"{keyword}" at {part.path} of {self._owner}', reason)

    def inner(self, part: Subschema, keyword: str, *key: str | int) -> Subschema:
        source = part.keywords[keyword]
        return self.read(source[key[0]] if key else source, part, (keyword, *key))

    def read(
        self, source: Any, parent: Subschema | None = None, steps: Sequence[str | int] = ()
    ) -> Subschema:
        if id(source) in self._parts:
            return self._parts[id(source)]
        part = Subschema(source, parent, steps)
        if isinstance(source, Mapping):
            self._parts[id(source)] = part
            self._check_keywords(part)
        elif source is False:
            part.keywords["false"] = True
        elif source is not True:
            self.pass_over(part, str(steps[0]) if steps else "$ref", "It is not a schema")
        return part

    def resolved(self, part: Subschema) -> Subschema:
        """Its target, if it is nothing but a reference. All that refer to one then share rules."""
        return (part.keywords.keys() == {"$ref"} and self._target(part)) or part

    def alternatives(self, parts: Sequence[Subschema]) -> Iterator[Alternative]:
        """Nothing here recurses, so a chain of references can have any length."""
        begun = [Alternative(unread=[(part, "", frozenset()) for part in reversed(parts)])]
        chosen_from, repeats = set[tuple[Subschema, str]](), 0
        while begun:
            alternative = begun.pop()
            while alternative.unread:
                part, union, via = alternative.unread.pop()
                self.spend(1 + len(via) // 256)
                if not union:
                    if self._add(part, via, alternative):
                        continue
                    break
                if union == "properties":  # They go after those of the keywords before them.
                    alternative.parts[part] = alternative.parts.pop(part)
                    continue
                branches = self._branches(part, union)
                if (part, union) in chosen_from and repeats > MOST_REPEATED_BRANCHES:
                    self.pass_over(part, union, "It combines with other unions in too many ways")
                    continue
                repeats += len(branches) * ((part, union) in chosen_from)
                chosen_from.add((part, union))
                size = len(alternative.parts) + len(alternative.unread)
                self.spend(len(branches) * (1 + size // 16))
                for index, branch in reversed(list(enumerate(branches))):
                    taken = alternative.one_of | ({part: index} if union == "oneOf" else {})
                    unread = [*alternative.unread, (branch, "", via)]
                    begun.append(Alternative(dict(alternative.parts), taken, unread))
                break
            else:
                yield alternative

    def _add(self, part: Subschema, via: frozenset[Subschema], alternative: Alternative) -> bool:
        """Says whether the alternative is still possible."""
        keywords, later = part.keywords, list[tuple[Subschema, str, frozenset[Subschema]]]()
        if part in via:
            self.pass_over(part, "$ref", "It leads back to itself")
            return False
        if part in alternative.parts:
            return True
        alternative.parts[part] = None
        via = via | {part} if "$ref" in keywords else via
        for keyword in keywords:
            if keyword == "$ref" and (target := self._target(part)):
                later.append((target, "", via))
            elif keyword == "allOf":
                later += [(branch, "", via) for branch in self._branches(part, keyword)]
            elif keyword in ("anyOf", "oneOf", "listed") or (keyword == "properties" and later):
                later.append((part, keyword, via))
        alternative.unread += reversed(later)
        return "false" not in keywords

    def _branches(self, part: Subschema, union: str) -> list[Subschema]:
        return [self.inner(part, union, index) for index in range(len(part.keywords[union]))]

    def _target(self, part: Subschema) -> Subschema | None:
        reference = part.keywords["$ref"]
        self._steps -= len(reference) // 64
        base, _, fragment = unquote(reference).partition("#")
        found = self._named.get(base) if base else self._definition
        if fragment and not fragment.startswith("/"):
            found, fragment = self._named.get(f"#{fragment}"), ""
        steps = [step.replace("~1", "/").replace("~0", "~") for step in fragment.split("/")[1:]]
        for step in steps:
            if isinstance(found, list) and step.isdecimal() and len(step) < 9:
                found = found[int(step)] if int(step) < len(found) else None
            else:
                found = found.get(step) if isinstance(found, Mapping) else None
        if found is None:
            self.pass_over(part, "$ref", f"{reference[:200]!a} is not in this schema")
        return None if found is None else self.read(found, None, steps)

    @cached_property
    def _named(self) -> dict[str, Any]:
        return {
            "#" * (keyword == "$anchor") + name.removesuffix("#"): node
            for node in _objects_in(self._definition)[0]
            for keyword in ("$id", "id", "$anchor")
            if isinstance(name := node.get(keyword), str)
        }

    def _check_keywords(self, part: Subschema) -> None:
        source, keywords = part.source, part.keywords
        for keyword, value in source.items():
            if value is None or (value is False and keyword.startswith("exclusive")):
                continue
            if keyword == "not" and value in ({}, True):
                keywords["false"] = True
            elif keyword in _UNSUPPORTED:
                self.pass_over(part, keyword, "This keyword is not supported")
                keywords["partly_read"] = True
            elif keyword in _FORMS and not _FORMS[keyword][1](value):
                self.pass_over(part, keyword, f"It must be {_FORMS[keyword][0]}")
            elif keyword in _FORMS:
                keywords[keyword] = value
        if "const" in source:
            keywords["enum"] = [source["const"]]
        if not all(isinstance(name, str) for name in keywords.get("required", ())):
            self.pass_over(part, "required", "It must list names")
            keywords["required"] = [name for name in keywords["required"] if isinstance(name, str)]
        if "oneOf" in keywords and isinstance(tag := source.get("discriminator"), Mapping):
            # pydantic does not list a tag that has a default as required, though it needs it.
            tags = [name for name in [tag.get("propertyName")] if isinstance(name, str)]
            keywords["required"] = [*keywords.get("required", ()), *tags]
        if "type" in keywords:
            self._check_type(part)
        _modernize(keywords)

    def _check_type(self, part: Subschema) -> None:
        given = part.keywords.pop("type")
        names = [given] if isinstance(given, str) else given
        for name in names:
            if name not in TYPES:
                self.pass_over(part, "type", f"Invalid type: {str(name)[:80]}")
        types = {_TYPE_ALIASES.get(str(name).lower()) for name in names}
        if None not in types:
            part.keywords["type"] = types | ({"integer"} if "number" in types else set())


def refusal(place: str, reason: str) -> InvalidRequest:
    message = f"The schema cannot be enforced: {place}. {reason}."
    printable = " ".join(message.encode(errors="backslashreplace").decode().split())
    return InvalidRequest(printable, code="invalid_schema")


def size_bytes(schema: Schema) -> int:
    return len(json.dumps(schema.definition, separators=(",", ":"), default=dict))


def _modernize(keywords: dict[str, Any]) -> None:
    """Says in one way what OpenAPI and the older drafts say in others."""
    for bound in ("Minimum", "Maximum"):
        if keywords.get(f"exclusive{bound}") is True:
            del keywords[f"exclusive{bound}"]
            if bound.lower() in keywords:
                keywords[f"exclusive{bound}"] = keywords.pop(bound.lower())
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
        if "additionalItems" in keywords:
            keywords["items"] = keywords["additionalItems"]
    if keywords.get("nullable"):
        if "type" in keywords:
            keywords["type"] |= {"null"}
        if "enum" in keywords:
            keywords["enum"] = [*keywords["enum"], None]
        if unions := {
            k: keywords.pop(k) for k in ("$ref", "allOf", "anyOf", "oneOf") if k in keywords
        }:
            keywords["anyOf"] = [unions, {"type": "null"}]
    values = keywords.get("enum", ())
    if containers := [value for value in values if isinstance(value, Mapping | list)]:
        scalars = [value for value in keywords.pop("enum") if not isinstance(value, Mapping | list)]
        keywords["listed"] = [
            *map(_schema_of, containers),
            *([{"enum": scalars}] if scalars else ()),
        ]


def _schema_of(value: Mapping[str, Any] | list[Any]) -> dict[str, Any]:
    """That only this value fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {name: {"const": inner} for name, inner in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def check_limits(definition: Mapping[str, Any], owner: str) -> None:
    objects, too_deep = _objects_in(definition)
    if too_deep or sum("$ref" in node for node in objects) > MOST_REFERENCES:
        limit = f"{MOST_LEVELS} levels" if too_deep else f"{MOST_REFERENCES} references"
        raise InvalidRequest(f"The schema of {owner} is past the limit of {limit}.")


def _objects_in(definition: Mapping[str, Any]) -> tuple[list[Mapping[str, Any]], bool]:
    """Those of the first `MOST_LEVELS` levels, and whether there are more levels."""
    objects: list[Mapping[str, Any]] = []
    level: list[Any] = [definition]
    for _ in range(MOST_LEVELS):
        objects += [node for node in level if not isinstance(node, list)]
        values = (node if isinstance(node, list) else node.values() for node in level)
        level = [value for some in values for value in some if isinstance(value, dict | list)]
        if not level:
            break
    return objects, bool(level)
