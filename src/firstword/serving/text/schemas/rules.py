"""Writes shapes as rules in Lark.

Properties come in any order through llguidance's parametric rules: a rule carries 64 bits, and one
is set for each property that has been written. An object with more properties than that is split
into groups. Each group is tracked by a copy of the grammar, and a token must be allowed by all.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from operator import eq

from firstword.serving.text.notations import JSON, Notation, bare_key
from firstword.serving.text.schemas import spelling
from firstword.serving.text.schemas.shapes import (
    ArrayShape,
    ListedShape,
    NumberShape,
    ObjectShape,
    StringShape,
    ValueShape,
    ValueSlot,
)
from firstword.serving.text.schemas.shaping import PROPERTY_BITS
from firstword.serving.text.schemas.terminals import (
    Terminals,
    Text,
    all_of,
    in_any_quotes,
    other_than,
    repeated,
)

MOST_TRACKED_PROPERTIES = 400
_COUNTER = f"[{PROPERTY_BITS}:64]"


@dataclass(frozen=True, slots=True, kw_only=True)
class JsonStyle:
    space: str | None  # A pattern for white space. None for just what chat templates write.
    keeps_order: bool
    strict: bool
    notation: Notation = JSON


class RuleWriter:
    def __init__(self, name: str, terminals: Terminals, style: JsonStyle, copy: int) -> None:
        """`copy` is which of the grammar's copies this is for."""
        self.copies = 1  # That the rules so far need.
        self._name, self._terminals, self._style, self._copy = name, terminals, style, copy
        self._names: dict[ValueSlot, str] = {}
        self._unwritten: list[ValueSlot] = []
        self._rules: list[str] = []
        space = f"/{style.space}/?" if style.space else ""
        after = space or spelling.literal(style.notation.space)
        self._comma, self._colon = (terminals.name(f'{space} "{c}" {after}') for c in ",:")
        self._open = {c: terminals.name(f'"{c}" {space}') for c in "[{"}
        self._close = {c: terminals.name(f'{space} "{c}"') for c in "]}"}

    def write(self, root: ValueSlot) -> list[str]:
        self._rule(self._name, [self.slot(root)])
        return self.finish()

    def slot(self, slot: ValueSlot) -> str:
        """The name of its rule, which `finish` will write."""
        if slot not in self._names:
            self._names[slot] = f"{self._name}_{len(self._names)}"
            self._unwritten.append(slot)
        return self._names[slot]

    def finish(self) -> list[str]:
        while self._unwritten:
            name = self._names[slot := self._unwritten.pop()]
            ways = [self._shape(f"{name}_{n}", shape) for n, shape in enumerate(slot.shapes)]
            self._rule(name, list(dict.fromkeys(ways)))
        return self._rules

    def _rule(self, name: str, ways: Sequence[str]) -> str:
        self._rules.append(f"{name}: {' | '.join(ways)}")
        return name

    def _shape(self, name: str, shape: ValueShape) -> str:
        match shape:
            case ListedShape(values):
                return self._one_of(values)
            case StringShape(text):
                return self._string(text)
            case NumberShape(expression):
                return expression
            case ArrayShape():
                return self._array(name, shape)
        return self._object(name, shape)

    def _string(self, text: Text) -> str:
        quotes = self._style.notation.quotes
        return self._terminals.name(" | ".join(self._terminals.quoted(text, q) for q in quotes))

    def _one_of(self, values: Sequence[str]) -> str:
        ways = [spelling.literal(self._style.notation.constant(v)) for v in values if v[0] != '"']
        if strings := [json.loads(value) for value in values if value[0] == '"']:
            ways.append(self._string(partial(spelling.exactly, strings)))
        return self._terminals.name(" | ".join(ways))

    def _key(self, key: str | Text, following: str) -> str:
        """One that is listed, or any of a kind. It is bare if it can be, given a `following`."""
        if isinstance(key, str) and following:
            return spelling.literal(self._style.notation.write_key(key, following))
        if isinstance(key, str):
            return self._string(partial(spelling.exactly, [key]))
        if not following:
            return self._string(key)
        bare = in_any_quotes(f"/{bare_key(following)}/")
        return f"(({all_of(key, bare)('')}) | {self._string(all_of(key, other_than(bare)))})"

    def _member(self, key: str | Text, slot: ValueSlot) -> str:
        if not self._style.notation.bare_keys:
            return f"{self._key(key, '')} {self._colon} {self.slot(slot)}"
        head = self._terminals.name(f"{self._key(key, ':')} {self._colon}")
        return f"{head} {self.slot(slot)}"

    def _array(self, name: str, shape: ArrayShape) -> str:
        slots, least, most = [*shape.first, shape.rest], shape.least, shape.most
        if (end := next((n for n, slot in enumerate(slots) if not slot.shapes), None)) is not None:
            most = end if most is None else min(most, end)
        values = shape.rest.values if shape.unique and not shape.first else None
        if most == 0:
            items = ""
        elif values and least <= len(values) <= 64:
            items = self._unique_items(name, values, least, min(most or 64, len(values)))
        else:
            items = f"{self._items(name, slots[:most], least, most)} {self._close[']']}"
        return self._enclosed("[]", items, may_be_empty=not least)

    def _items(self, name: str, slots: list[ValueSlot], least: int, most: int | None) -> str:
        """At least one. The last slot repeats."""
        *first, last = map(self.slot, slots)
        items = self._several(last, least - len(first), most and most - len(first))
        for index, item in reversed(list(enumerate(first))):
            more = f"({self._comma} {items})" + "?" * (index + 1 >= least)
            items = self._rule(f"{name}_from_{index}", [f"{item} {more}"])
        return items

    def _unique_items(self, name: str, values: list[str], least: int, most: int) -> str:
        items = [
            f"{self._one_of([value])} {name}_next::set_bit({bit}) %if bit_clear({bit})"
            for bit, value in enumerate(values)
        ]
        ends = f"bit_count_lt(_, {most})", f"bit_count_ge(_, {least})"
        return self._in_any_order(name, items, "]", *ends)

    def _object(self, name: str, shape: ObjectShape) -> str:
        notation = self._style.notation
        members = {
            key: self._member(key, shape.properties[key])
            for key in notation.in_order(shape.properties)
            if shape.properties[key].shapes
        }
        others = [self._member(key, slot) for key, slot in shape.others if slot.shapes]
        other = self._rule(f"{name}_other", others) if others else None
        least = shape.least if other else min(shape.least, len(members))
        counts = least > len(shape.required) or shape.most is not None
        too_wide = len(members if self._style.strict else shape.required) > MOST_TRACKED_PROPERTIES
        keeps_order = self._style.keeps_order or (notation.sorted_keys and not other)
        if shape.most == 0 or not (members or other):
            inside = ""
        elif other and not members:
            inside = f"{self._several(other, least, shape.most)} {self._close['}']}"
        elif too_wide or (keeps_order and not counts):
            inside = self._members_in_order(name, members, shape.required, other)
        elif len(members) > PROPERTY_BITS:
            inside = self._many_members(name, members, shape.required, other)
        else:
            inside = self._members(name, members, shape, other, least)
        return self._enclosed("{}", inside, may_be_empty=not shape.required and not least)

    def _members_in_order(
        self, name: str, members: dict[str, str], required: frozenset[str], other: str | None
    ) -> str:
        """The ways to begin are listed from the last, so that llguidance recurses through none."""
        later = [f"({self._comma} {m})" + "?" * (key not in required) for key, m in members.items()]
        later += [f"({self._comma} {other})*"] if other else []
        starts = [*members.values(), *([other] if other else ())]
        last = next((n for n, key in enumerate(members) if key in required), len(starts) - 1)
        after_last = later[min(last + 1, len(members)) :]
        rest, ways = " ".join([*after_last, self._close["}"]]), []
        for index in range(last, -1, -1):
            rest = self._rule(f"{name}_after_{index}", [rest])
            ways.append(f"{starts[index]} {rest}")
            rest = f"{later[index]} {rest}" if index < len(members) else rest
        return self._rule(f"{name}_first", ways)

    def _members(
        self, name: str, members: dict[str, str], shape: ObjectShape, other: str | None, least: int
    ) -> str:
        """The required have the lowest bits. The counter, where needed, is of all the others."""
        required = len(shape.required)
        counts = least > required or shape.most is not None
        room = "true" if shape.most is None else f"lt({_COUNTER}, {shape.most - required})"
        counted, ways = f"{name}_counted" if counts else f"{name}_next", []
        for bit, key in enumerate(sorted(members, key=lambda key: key not in shape.required)):
            then, fits = (f"{name}_next", "true") if bit < required else (counted, room)
            ways.append(f"{members[key]} {then}::set_bit({bit}) %if and(bit_clear({bit}), {fits})")
        if other:
            ways.append(f"{other} {counted}::_ %if {room}")
        self._count(name)
        unused = "true" if other else f"not({_all_set(len(members))})"
        goes_on = f"or(not({_all_set(required)}), and({unused}, {room}))"
        ends = f"and({_all_set(required)}, ge({_COUNTER}, {max(0, least - required)}))"
        return self._in_any_order(name, ways, "}", goes_on, ends)

    def _many_members(
        self, name: str, members: dict[str, str], required: frozenset[str], other: str | None
    ) -> str:
        """This copy tracks one group. The counter is of all, so that no comma follows the last."""
        tracks_all = len(members) <= MOST_TRACKED_PROPERTIES
        groups = list(_groups(sorted(members if tracks_all else required))) or [[]]
        self.copies = max(self.copies, len(groups))
        group = sorted(groups[self._copy % len(groups)], key=lambda key: key not in required)
        untracked = [members[key] for key in members if key not in group] + [other or ""]
        ways = [
            f"{self._rule(f'{name}_untracked', list(filter(None, untracked)))} {name}_counted::_"
        ]
        for bit, key in enumerate(group):
            ways.append(f"{members[key]} {name}_counted::set_bit({bit}) %if bit_clear({bit})")
        self._count(name)
        goes_on = f"lt({_COUNTER}, {len(members)})" if tracks_all and not other else "true"
        ends = _all_set(len(required.intersection(group)))
        return self._in_any_order(name, ways, "}", goes_on, ends)

    def _count(self, name: str) -> None:
        """llguidance would inline a rule with one way, and lose the bit that its caller sets."""
        full, then = f"is_ones({_COUNTER})", f"{name}_next"
        ways = f"{then}::incr({_COUNTER}) %if not({full})", f"{then}::_ %if {full}"
        self._rule(f"{name}_counted::_", ways)

    def _in_any_order(
        self, name: str, ways: list[str], bracket: str, goes_on: str, ends: str
    ) -> str:
        """Each of the ways leads to `{name}_next`. `goes_on` and `ends` are conditions."""
        self._rule(f"{name}_one::_", ways)
        more, end = f"{self._comma} {name}_one::_", self._close[bracket]
        self._rule(f"{name}_next::_", [f"{more} %if {goes_on}", f"{end} %if {ends}"])
        return f"{name}_one::0"

    def _several(self, item: str, least: int, most: int | None) -> str:
        """At least one."""
        return f"{item} " + repeated(f"{self._comma} {item}", max(0, least - 1), most and most - 1)

    def _enclosed(self, brackets: str, inside: str, *, may_be_empty: bool) -> str:
        """`inside` ends with the closing bracket."""
        ways = [inside] * bool(inside) + [f'"{brackets[1]}"'] * may_be_empty
        return " | ".join(f"{self._open[brackets[0]]} {way}" for way in ways)


def _all_set(bits: int) -> str:
    return f"is_ones([0:{bits}])" if bits else "true"


def _groups(keys: list[str]) -> Iterator[list[str]]:
    """Cuts sorted keys where neighbours share least.

    No copy sees that the keys with a prefix are used up, if they are in two groups.
    """
    while len(keys) > PROPERTY_BITS:
        cuts = range(PROPERTY_BITS, PROPERTY_BITS // 2, -1)
        shared = {cut: sum(takewhile(bool, map(eq, keys[cut - 1], keys[cut]))) for cut in cuts}
        cut = min(shared, key=shared.__getitem__)
        yield keys[:cut]
        keys = keys[cut:]
    if keys:
        yield keys
