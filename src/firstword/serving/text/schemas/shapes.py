"""What a schema allows, once its keywords are combined: a graph, with cycles where it recurses."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from firstword.serving.text.schemas.subschemas import Conflict
from firstword.serving.text.schemas.terminals import Text


@dataclass(slots=True, eq=False)
class ValueSlot:
    """A place for a value, which may have any of these shapes."""

    shapes: list["ValueShape"] = field(default_factory=list)
    conflict: Conflict | None = None  # Why it has none.

    @property
    def values(self) -> list[str] | None:
        """None unless they are all listed."""
        listed = [shape for shape in self.shapes if isinstance(shape, ListedShape)]
        values = dict.fromkeys(value for shape in listed for value in shape.values)
        return list(values) if len(listed) == len(self.shapes) else None


@dataclass(slots=True, eq=False)
class ListedShape:
    values: list[str]  # Scalars, as JSON.


@dataclass(slots=True, eq=False)
class StringShape:
    text: Text


@dataclass(slots=True, eq=False)
class NumberShape:
    expression: str
    whole: bool = False


@dataclass(slots=True, eq=False)
class ArrayShape:
    first: list[ValueSlot]
    rest: ValueSlot
    least: int = 0
    most: int | None = None
    unique: bool = False


@dataclass(slots=True, eq=False)
class ObjectShape:
    properties: dict[str, ValueSlot]
    required: frozenset[str]
    others: list[tuple[Text, ValueSlot]]  # Keys that are not listed, and their values.
    least: int = 0
    most: int | None = None


ValueShape = ListedShape | StringShape | NumberShape | ArrayShape | ObjectShape


def needs(shape: ValueShape) -> list[ValueSlot]:
    """The slots that every value of this shape fills."""
    match shape:
        case ArrayShape(first, rest, least):
            return [*first, rest][:least]
        case ObjectShape(properties, required, others, least):
            extra = [others[0][1]] if least > len(properties) else []
            return [slot for name, slot in properties.items() if name in required] + extra
    return []


def drop_impossible(slots: Sequence[ValueSlot], filler: ValueSlot | None) -> None:
    """Leaves only shapes that a finite value has.

    Given a filler, a slot keeps its shapes, and the impossible slots that those need take the
    filler's place. That goes from the last slot back, so it happens as deep down as it can.
    """
    possible: set[ValueSlot] = set()
    lacking = {shape: set(needs(shape)) for slot in slots for shape in slot.shapes}
    users: defaultdict[ValueSlot, list[tuple[ValueSlot, ValueShape]]] = defaultdict(list)
    for slot in slots:
        for shape in slot.shapes:
            for needed in lacking[shape]:
                users[needed].append((slot, shape))

    def spread(found: list[ValueSlot]) -> None:
        while found:
            if (slot := found.pop()) not in possible:
                possible.add(slot)
                for user, shape in users[slot]:
                    lacking[shape].discard(slot)
                    found += [] if lacking[shape] else [user]

    spread([slot for slot in slots if any(not lacking[shape] for shape in slot.shapes)])
    for slot in reversed(slots):
        if filler and slot.shapes and slot not in possible:
            for shape in slot.shapes:
                _replace(shape, dict.fromkeys(lacking[shape], filler))
                lacking[shape].clear()
            spread([slot])
    for slot in slots:
        causes = (needed.conflict for shape in slot.shapes for needed in needs(shape))
        slot.conflict = slot.conflict or next(filter(None, causes), None)
        slot.shapes = [shape for shape in slot.shapes if not lacking[shape]]


def drop_undersized(slots: Sequence[ValueSlot]) -> bool:
    """Drops objects with too few possible properties for their minimum. Says whether any went."""

    def undersized(shape: ValueShape) -> bool:
        if not isinstance(shape, ObjectShape) or any(slot.shapes for _, slot in shape.others):
            return False
        return shape.least > sum(bool(slot.shapes) for slot in shape.properties.values())

    found = [slot for slot in slots if any(map(undersized, slot.shapes))]
    for slot in found:
        slot.shapes = [shape for shape in slot.shapes if not undersized(shape)]
    return bool(found)


def _replace(shape: ValueShape, fillers: dict[ValueSlot, ValueSlot]) -> None:
    def filled(slots: Iterable[ValueSlot]) -> list[ValueSlot]:
        return [fillers.get(slot, slot) for slot in slots]

    if isinstance(shape, ArrayShape):
        *shape.first, shape.rest = filled([*shape.first, shape.rest])
    elif isinstance(shape, ObjectShape):
        for name in shape.required:
            (shape.properties[name],) = filled([shape.properties[name]])
        if shape.least > len(shape.properties):
            shape.others = [(key, fillers.get(slot, slot)) for key, slot in shape.others]


def exclusive(a: ValueShape, b: ValueShape) -> bool:
    """Whether it is plain that a value that is written for either does not fit the other."""
    match a, b:
        case ListedShape(), ListedShape():
            return set(a.values).isdisjoint(b.values)
        case StringShape() | NumberShape(), ListedShape():
            starts = '"' if isinstance(a, StringShape) else "-0123456789"
            return not any(value[0] in starts for value in b.values)
        case ListedShape(), StringShape() | NumberShape():
            return exclusive(b, a)
        case ObjectShape(), ObjectShape():
            tags = (
                (a.properties[n].values, b.properties[n].values) for n in a.required & b.required
            )
            told_apart = any(x and y and set(x).isdisjoint(y) for x, y in tags)
            return told_apart or (_lacks_required(a, b) and _lacks_required(b, a))
    return type(a) is not type(b)


def _lacks_required(shape: ObjectShape, other: ObjectShape) -> bool:
    return not shape.others and not other.required <= shape.properties.keys()
