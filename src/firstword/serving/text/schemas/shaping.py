"""Works out a schema's shapes. If it is not strict, a keyword at fault is dropped at its place."""

import json
from collections import deque
from collections.abc import Collection, Iterator
from functools import cache
from itertools import combinations

from firstword.serving.text.schemas import spelling
from firstword.serving.text.schemas.scalars import Parts, ScalarWriter, count_range, stated
from firstword.serving.text.schemas.shapes import (
    ArrayShape,
    ListedShape,
    NumberShape,
    ObjectShape,
    StringShape,
    ValueShape,
    ValueSlot,
    drop_impossible,
    drop_undersized,
    exclusive,
)
from firstword.serving.text.schemas.subschemas import (
    TYPES,
    Conflict,
    SchemaReader,
    Subschema,
    TooComplex,
)
from firstword.serving.text.schemas.terminals import (
    Terminals,
    Text,
    all_of,
    any_of,
    in_any_quotes,
    other_than,
)

# llguidance recurses from rule to rule. Each of these adds at most four rules to the longest path.
MOST_CONTAINERS = 5000
# minProperties and maxProperties are enforced with a counter, beside one bit for each property.
PROPERTY_BITS, MOST_COUNTED = 52, 2**12 - 1
_MOST_OVERLAPPING_PATTERNS = 3
_ESCAPED_ASCII = r"/.*\\u00([2-6]|7[^fF]).*/"  # The printable part of it.


def find_shapes(reader: SchemaReader, terminals: Terminals, *, arguments: bool) -> ValueSlot:
    """`arguments` are an object, whatever the schema says. Raises TooComplex only if strict."""
    return _ShapeFinder(reader, terminals).run(arguments)


class _ShapeFinder:
    """A slot stands for the subschemas that all apply to a value, and is worked out once."""

    def __init__(self, reader: SchemaReader, terminals: Terminals) -> None:
        self._reader, self._terminals = reader, terminals
        self._scalars = ScalarWriter(reader, terminals)
        self._an_object, self._a_string = (reader.read({"type": t}) for t in ("object", "string"))
        self._anything = ValueSlot()
        self._anything.shapes = [
            ObjectShape({}, frozenset(), [(terminals.characters, self._anything)]),
            ArrayShape([], self._anything),
            StringShape(terminals.characters),
            NumberShape(self._scalars.number([], whole=False)),
            ListedShape(["true", "false", "null"]),
        ]
        self._slots: dict[tuple[Subschema, ...], ValueSlot] = {(): self._anything}
        self._unread: deque[tuple[Parts, ValueSlot]] = deque()
        self._rivals: list[list[tuple[dict[Subschema, int], ValueShape]]] = []
        self._containers = 0

    def run(self, arguments: bool) -> ValueSlot:
        reader, anything = self._reader, self._anything
        root = self._slot([self._an_object] * arguments + [reader.root])
        while self._unread:
            parts, slot = self._unread.popleft()
            try:
                self._fill(slot, parts, forgiving=not reader.strict)
            except TooComplex:
                if reader.strict:
                    raise
                slot.shapes = list(anything.shapes)
        if arguments:
            root.shapes = [shape for shape in root.shapes if isinstance(shape, ObjectShape)]
        self._check_one_of()
        slots = list(self._slots.values())
        drop_impossible(slots, None if reader.strict else anything)
        while reader.strict and drop_undersized(slots):
            reader.spend(len(slots))
            drop_impossible(slots, None)
        if root.shapes:
            return root
        causes = (slot.conflict for slot in (root, *self._slots.values()) if not slot.shapes)
        cause = next(filter(None, causes), None) or self._vaguest_conflict()
        reader.pass_over(cause.part, cause.keyword, cause.reason)
        return ValueSlot(anything.shapes[:1]) if arguments else anything

    def _vaguest_conflict(self) -> Conflict:
        """For a schema that needs a value inside itself without end, or one that is `false`."""
        keywords = self._reader.root.keywords
        needy = ("required", "minProperties", "minItems", "$ref", "allOf", "anyOf", "oneOf")
        return Conflict(self._reader.root, next((k for k in needy if k in keywords), "not"))

    def _slot(self, parts: Parts) -> ValueSlot:
        key = tuple(dict.fromkeys(p for p in map(self._reader.resolved, parts) if p.keywords))
        if key not in self._slots:
            self._slots[key] = ValueSlot()
            self._unread.append((key, self._slots[key]))
        return self._slots[key]

    def _fill(self, slot: ValueSlot, parts: Parts, *, forgiving: bool) -> None:
        conflicts, rivals = [], []
        for alternative in self._reader.alternatives(parts):
            try:
                shapes = self._shapes(list(alternative.parts))
            except Conflict as conflict:
                conflicts.append((list(alternative.parts), conflict))
                continue
            slot.shapes += shapes
            rivals += [(alternative.one_of, shape) for shape in shapes if alternative.one_of]
        self._rivals += [rivals] if rivals and self._reader.strict else []
        if slot.shapes:
            return
        if forgiving:
            slot.shapes = [shape for each in conflicts for shape in self._relaxed(*each)]
            if not conflicts and any("$ref" in part.keywords for part in parts):
                slot.shapes = list(self._anything.shapes)  # It only leads back to itself.
        elif conflicts:
            slot.conflict = conflicts[0][1]

    def _relaxed(self, parts: Parts, conflict: Conflict) -> list[ValueShape]:
        while True:
            parts = [p.without(conflict.keyword) if p is conflict.part else p for p in parts]
            try:
                return self._shapes(parts)
            except Conflict as another:
                conflict = another

    def _shapes(self, parts: Parts) -> list[ValueShape]:
        """Raises Conflict if there are none."""
        self._reader.spend(1 + len(parts))
        types = set(TYPES)
        for part, keyword, allowed in stated(parts, "type"):
            if not (types := types & allowed):
                raise Conflict(part, keyword, "It leaves no type")
        if any(stated(parts, "enum")):
            return [ListedShape(self._scalars.values(parts))]
        shapes, conflicts = [], []
        for name in TYPES:
            if name in types and not (name == "integer" and "number" in types):
                try:
                    shapes.append(self._shape(name, parts))
                except Conflict as conflict:
                    conflicts.append(conflict)
        if not shapes:
            raise conflicts[0]
        return shapes

    def _shape(self, name: str, parts: Parts) -> ValueShape:
        match name:
            case "object":
                return self._object(parts)
            case "array":
                return self._array(parts)
            case "string":
                return StringShape(self._scalars.string(parts))
            case "number" | "integer":
                whole = name == "integer"
                return NumberShape(self._scalars.number(parts, whole=whole), whole)
        return ListedShape(["null"] if name == "null" else ["true", "false"])

    def _array(self, parts: Parts) -> ArrayShape:
        def item(index: int) -> Iterator[Subschema]:
            for part in parts:
                if index < len(part.keywords.get("prefixItems", ())):
                    yield self._reader.inner(part, "prefixItems", index)
                elif "items" in part.keywords:
                    yield self._reader.inner(part, "items")

        least, most = count_range(parts, "Items")
        length = max((len(first) for _, _, first in stated(parts, "prefixItems")), default=0)
        self._count_containers(1 + length)
        self._reader.spend(
            (1 + length) * len(parts) + least.bit_length() + (most or 0).bit_length()
        )
        *first, rest = (self._slot(list(item(index))) for index in range(length + 1))
        unique = any(value for _, _, value in stated(parts, "uniqueItems"))
        return ArrayShape(first, rest, least, most, unique)

    def _object(self, parts: Parts) -> ObjectShape:
        self._count_containers(1)
        least, most = count_range(parts, "Properties")
        listed = {name: None for _, _, some in stated(parts, "properties") for name in some}
        required = {name: None for _, _, some in stated(parts, "required") for name in some}
        self._reader.spend((len(listed) + len(required)) * len(parts))
        parts, patterns = self._key_patterns(parts)
        keys = self._keys(parts)
        # An object that lists its properties gets no others unless it says so: models invent them.
        lists = listed or (self._an_object in parts and any(stated(parts, "properties")))
        says_so = any(stated(parts, "additionalProperties", "patternProperties", "partly_read"))
        closed = lists and not says_so and required.keys() <= listed.keys() and least <= len(listed)
        names = listed | required
        if not closed and keys.values is not None:
            names |= dict.fromkeys(map(json.loads, keys.values))
        self._reader.spend(sum(map(len, names)) // 16)
        properties = {}
        for name in names:
            matched = [p for p, key in patterns.items() if self._scalars.matches(key, name)]
            allowed = self._allows(keys, name)
            properties[name] = (
                self._value(parts, name, matched) if allowed else self._slot_of_false()
            )
        others = [] if closed else list(self._others(parts, patterns, keys, names))
        if most is not None and most >= len(names) and not others:
            most = None
        for part, keyword, count in stated(parts, "minProperties", "maxProperties"):
            is_least = keyword == "minProperties"
            if count > len(names) and not others if is_least else count < len(required):
                raise Conflict(part, keyword)
            binds = count > len(required) if is_least else count == most
            if binds and names and (len(names) > PROPERTY_BITS or count > MOST_COUNTED):
                self._reader.pass_over(part, keyword, "There are too many properties to count")
                least, most = (0, most) if is_least else (least, None)
        return ObjectShape(properties, frozenset(required), others, least, most)

    def _slot_of_false(self) -> ValueSlot:
        return self._slot([self._reader.read(False)])

    def _key_patterns(self, parts: Parts) -> tuple[Parts, dict[str, Text]]:
        """Beside a pattern that is passed over, nobody can tell which keys are additional."""
        patterns, kept = {}, []
        for part in parts:
            kept.append(part)
            for pattern in part.keywords.get("patternProperties", ()):
                if key := self._scalars.matcher(part, "patternProperties", pattern):
                    patterns[pattern] = key
                else:
                    kept[-1] = part.without("additionalProperties")
        return kept, patterns

    def _keys(self, parts: Parts) -> ValueSlot:
        demands = [
            self._reader.inner(p, keyword) for p, keyword, _ in stated(parts, "propertyNames")
        ]
        if not demands:
            return ValueSlot([StringShape(self._terminals.characters)])
        self._fill(keys := ValueSlot(), [self._a_string, *demands], forgiving=False)
        return keys if keys.shapes or not keys.conflict or self._reader.strict else self._keys([])

    def _allows(self, keys: ValueSlot, name: str) -> bool:
        return any(
            shape.text == self._terminals.characters or self._scalars.matches(shape.text, name)
            if isinstance(shape, StringShape)
            else isinstance(shape, ListedShape) and json.dumps(name) in shape.values
            for shape in keys.shapes
        )

    def _value(self, parts: Parts, name: str | None, matched: Collection[str]) -> ValueSlot:
        inner, found = self._reader.inner, []
        for part in parts:
            own = [p for p in matched if p in part.keywords.get("patternProperties", ())]
            some = [inner(part, "patternProperties", pattern) for pattern in own]
            if name is not None and name in part.keywords.get("properties", ()):
                some.append(inner(part, "properties", name))
            if not some and "additionalProperties" in part.keywords:
                some.append(inner(part, "additionalProperties"))
            found += some
        return self._slot(found)

    def _others(
        self, parts: Parts, patterns: dict[str, Text], keys: ValueSlot, names: Collection[str]
    ) -> Iterator[tuple[Text, ValueSlot]]:
        """One kind of key for each set of patterns that it may match."""
        terminals = self._terminals
        ways = [shape.text for shape in keys.shapes if isinstance(shape, StringShape)]
        if not ways:
            return
        unlisted = [any_of(*ways)]
        if names:  # An escaped letter would be a second spelling of a listed key.
            listed = cache(lambda quote: terminals.name(spelling.exactly(names, quote)))
            unlisted += [other_than(listed), other_than(in_any_quotes(_ESCAPED_ASCII))]
        most = len(patterns) if len(patterns) <= _MOST_OVERLAPPING_PATTERNS else 1
        for matched in (some for n in range(most + 1) for some in combinations(patterns, n)):
            self._reader.spend(len(patterns) + len(parts))
            closed = any(value is False for _, _, value in stated(parts, "additionalProperties"))
            if closed and not matched:
                continue
            demands = [key if p in matched else other_than(key) for p, key in patterns.items()]
            key, is_free = (
                all_of(*unlisted, *demands),
                ways == [terminals.characters] and not demands,
            )
            if is_free or self._scalars.works(terminals.quoted(key)):
                yield ways[0] if is_free and not names else key, self._value(parts, None, matched)

    def _count_containers(self, count: int) -> None:
        self._containers += count
        if self._containers > MOST_CONTAINERS:
            raise TooComplex

    def _check_one_of(self) -> None:
        """`oneOf` is enforced as `anyOf`, which is the same if no value fits two branches."""
        for rivals in self._rivals:
            listed = [v for _, s in rivals if isinstance(s, ListedShape) for v in s.values]
            distinct = len(set(listed)) == len(listed)
            rivals.sort(key=lambda rival: isinstance(rival[1], ListedShape))
            for index, (taken, shape) in enumerate(rivals):
                if distinct and isinstance(shape, ListedShape):
                    break
                self._reader.spend((len(rivals) - index) // 16)
                for other_taken, other in rivals[index + 1 :]:
                    parted = [
                        p for p, branch in taken.items() if other_taken.get(p, branch) != branch
                    ]
                    if parted and not exclusive(shape, other):
                        reason = "A value may fit two of its branches. Use anyOf"
                        self._reader.pass_over(parted[0], "oneOf", reason)
