"""Tells the types that an argument may have, for the syntaxes that do not quote their strings."""

import math
from collections.abc import Iterator

from firstword.serving.text.layout import Schema
from firstword.serving.text.schemas.scalars import Parts, stated, type_of
from firstword.serving.text.schemas.subschemas import TYPES, SchemaReader, Subschema, TooComplex

_STEPS = 2000  # A few milliseconds at most, since a reply is parsed on the engine's thread.


def types_of_argument(schema: Schema, key: str) -> set[str]:
    """It may name more than the schema allows, and never fewer."""
    reader = SchemaReader(Schema(schema.definition, strict=False), "", _STEPS, math.inf)
    types: set[str] = set()
    try:
        for outer in reader.alternatives([reader.root]):
            for parts in _applying(reader, list(outer.parts), key):
                for alternative in reader.alternatives(parts):
                    types |= _allowed(reader, list(alternative.parts))
    except TooComplex:
        return set(TYPES)
    return types or set(TYPES)


def _applying(reader: SchemaReader, parts: Parts, key: str) -> Iterator[list[Subschema]]:
    """The subschemas of a listed key. Any other may fall under each that there is for others."""
    if listing := [part for part, _, names in stated(parts, "properties") if key in names]:
        yield [reader.inner(part, "properties", key) for part in listing]
        return
    for part, keyword, _ in stated(parts, "additionalProperties"):
        yield [reader.inner(part, keyword)]
    for part, keyword, patterns in stated(parts, "patternProperties"):
        yield from ([reader.inner(part, keyword, pattern)] for pattern in patterns)
        if "additionalProperties" not in part.keywords:
            yield []


def _allowed(reader: SchemaReader, parts: Parts) -> set[str]:
    types = set(TYPES)
    for _, keyword, value in stated(parts, "type", "enum"):
        reader.spend(len(value) // 64)
        types &= value if keyword == "type" else set(map(type_of, value))
    return types
