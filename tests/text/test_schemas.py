"""What a schema allows, what gives way where it is not strict, and what a strict one is refused."""

import json
import random
import re
import threading
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis.strategies import integers, none

from firstword.errors import InvalidRequest
from firstword.serving.text import grammar
from firstword.serving.text.calls import HERMES
from firstword.serving.text.layout import Layout, OutputConstraints, Schema
from firstword.serving.text.schemas import spelling
from tests.text.templates import end_token, vocabulary
from tests.text.test_constraints import accepts, babble, constraint

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
CODE = {"type": "string", "pattern": "^[A-Z]{3}$"}
READ = {"type": "object", "properties": dict.fromkeys("abc", INTEGER), "required": ["b"]}
GENERATED = [
    json.loads(line)
    for line in Path(__file__).with_name("generated_schemas.jsonl").read_text("utf-8").splitlines()
]


def fits(definition, value, strict=False, **writing):
    return accepts(json.dumps(value, **writing), answer=Schema(definition, strict))


def calls(definition, arguments, strict=False, **others):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return accepts(HERMES.write("f", text), functions={"f": Schema(definition, strict), **others})


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("outer", "wrapped"),
    [
        (READ, "%s"),
        (holding(v={"type": "array", "items": READ}), '{"v": [%s]}'),
        (holding(v={"$ref": "#/$defs/r"}) | {"$defs": {"r": READ}}, '{"v": %s}'),
        (holding(v={"anyOf": [STRING, READ]}), '{"v": %s}'),
        (holding(v={"additionalProperties": READ}), '{"v": {"any": %s}}'),
        (READ | {"properties": READ["properties"] | {"v": {"$ref": "#"}}}, '{"v": %s, "b": 1}'),
    ],
)
def test_arguments_come_in_any_order_once_each_with_all_that_are_required(outer, wrapped, strict):
    for names in (*permutations("abc"), "b", "cb"):
        assert calls(outer, wrapped % json.dumps(dict.fromkeys(names, 1)), strict)
    for wrong in ("{}", '{"c": 1, "a": 1}', '{"b": 1, "b": 1}', '{"b": 1, "d": 1}', '{"b":1}'):
        assert not calls(outer, wrapped % wrong, strict)


def test_only_a_strict_answer_keeps_its_order():
    for names in ("abc", "b", "bc", "ab"):
        assert fits(READ, dict.fromkeys(names, 1), strict=True)
    assert not fits(READ, {"a": 1, "c": 1}, strict=True)
    assert not fits(READ, {"b": 1, "a": 1}, strict=True)
    assert fits(READ, {"b": 1, "a": 1})


def test_additional_properties_come_anywhere_and_never_under_a_listed_name():
    definition = READ | {"additionalProperties": STRING}
    assert calls(definition, {"x": "", "c": 1, "y": "", "b": 1, "\x7f": ""})
    for wrong in ('{"x": ""}', '{"b": 1, "a": ""}', r'{"b": 1, "\u0061": ""}', '{"b": 1, "x": 1}'):
        assert not calls(definition, wrong)


@pytest.mark.parametrize("count", [52, 53, 150])
def test_so_it_is_with_very_many_properties(count):
    names = [f"p{n}" for n in range(count)]
    definition = {"properties": dict.fromkeys(names, INTEGER), "required": names[::2]}
    random.Random(count).shuffle(names)
    assert calls(definition, dict.fromkeys(names, 1), strict=True)
    for name in ("p0", "p50", "p8"):
        assert not calls(definition, {n: 1 for n in names if n != name})
        twice = json.dumps(dict.fromkeys(definition["required"], 1))[:-1] + f', "{name}": 1}}'
        assert not calls(definition, twice)


def test_past_that_a_lenient_object_still_takes_any_order_and_needs_what_is_required():
    definition = {"properties": {f"p{n}": INTEGER for n in range(1000)}, "required": ["p7"]}
    assert calls(definition, {"p999": 1, "p7": 1, "p0": 1})
    assert not calls(definition, {"p999": 1})


@pytest.mark.parametrize("extra", [False, INTEGER])
def test_properties_are_counted(extra):
    definition = READ | {"minProperties": 2, "maxProperties": 2, "additionalProperties": extra}
    assert calls(definition, {"c": 1, "b": 1}, strict=True)
    for names in ("b", "abc", "ac"):
        assert not calls(definition, dict.fromkeys(names, 1), strict=True)
    layout = Layout(OutputConstraints(answer=Schema(definition | {"additionalProperties": False})))
    assert len(json.loads(babble(constraint(layout), vocabulary(), end_token(), seed=0))) == 2


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize(
    "definition",
    [
        {},
        {"additionalProperties": {"minLength": 8, "maxLength": 8}},
        holding(über={"pattern": "^Z.+$"}),
        holding(über={"pattern": r"^[\p{L}\s😀-😎]+$"}),
        holding(über={"enum": ["Zug", "Zürich 😀"]}),
        {"const": {"über": "Zürich 😀"}},
        {"patternProperties": {"^[^a]b": STRING}, "additionalProperties": False},
    ],
)
def test_characters_may_be_escaped_under_any_schema(definition, escaped):
    assert fits(definition, {"über": "Zürich 😀"}, strict=True, ensure_ascii=escaped)


def test_an_escape_is_no_way_past_a_pattern_and_half_a_pair_is_no_character():
    schema = Schema({"type": "string", "pattern": r"^(?!\.)[^ü]+$"})
    assert accepts(r'"a\u002e\/\u00FD"', answer=schema)
    for wrong in (r'"\u002ea"', r'"\u00fc"', r'"\u00FC"', r'"\ud83d"', r'"\ude00"'):
        assert not accepts(wrong, answer=schema)


@pytest.mark.parametrize(
    "pattern",
    [
        "b",
        "^a|b$",
        "^(?=.*b)(?!.*aa)[ab]{2,3}$",
        r"(^|/)a\"?$",
        "(?i)^AB",
        "^(a(?=b)b)?$",
        "^a{0}b",
    ],
)
def test_a_pattern_allows_what_it_would_find(pattern):
    for text in ("", "a", "b", "ab", "ba", "aab", "abb", "b/a", 'a"', "abab"):
        assert fits({"pattern": pattern}, text, strict=True) == bool(re.search(pattern, text))


@given(none() | integers(), none() | integers(), integers(), integers(-2, 2))
def test_a_range_of_integers_is_exact(least, most, number, offset):
    if None not in (least, most):
        least, most = sorted((least, most))
    for n in (number, (least or 0) + offset, (most or 0) + offset):
        inside = (least is None or least <= n) and (most is None or n <= most)
        assert bool(re.fullmatch(spelling.integer(least, most), str(n))) == inside


# A faulty schema, the keyword that a strict refusal names, and a value that fits what is left of
# it and one that does not.
FAULTS = [
    (STRING | {"$ref": "#/definitions/Tags"}, "$ref", "a", 1),
    (STRING | {"$ref": "https://example.com/a.json"}, "$ref", "a", 1),
    (STRING | {"enum": []}, "enum", "a", 1),
    (STRING | {"enum": "a"}, "enum", "b", 1),
    (STRING | {"enum": [1, 2]}, "type", 1, 3),
    ({"type": "str"}, "type", "a", 1),
    ({"type": ["dict", "None"]}, "type", {"a": 1}, 1),
    ({"type": "List[str]", "maxItems": 1}, "type", ["a"], ["a", "b"]),
    (READ | {"required": True}, "required", {}, {"a": ""}),
    (READ | {"required": ["b", 1]}, "required", {"b": 1}, {}),
    (READ | {"properties": []}, "properties", {"b": ""}, {}),
    (CODE | {"maxLength": "3"}, "maxLength", "ABC", "a"),
    (CODE | {"maxLength": 2}, "pattern", "a", "abc"),
    (CODE | {"minLength": 10**12}, "minLength", "ABC", "a"),
    (STRING | {"minLength": 2, "maxLength": 1}, "maxLength", "ab", "a"),
    (STRING | {"format": "colour", "maxLength": 1}, "format", "a", "ab"),
    *(
        (STRING | {"pattern": pattern, "maxLength": 1}, "pattern", "a", "ab")
        for pattern in (
            "(?<!a)b",
            "(?!a?^b)",
            r"(a)\1",
            "(",
            "[b-a]",
            r"\p{Nope}",
            "(" * 99 + ")" * 99,
        )
    ),
    (INTEGER | {"minimum": 5, "maximum": 1}, "maximum", 7, 4),
    (INTEGER | {"minimum": 5, "multipleOf": 0}, "multipleOf", 7, 4),
    (INTEGER | {"maximum": 3, "multipleOf": 999_999}, "multipleOf", 2, 4),
    ({"type": "number", "minimum": 5, "maximum": float("nan")}, "maximum", 7.5, 4),
    ({"type": "array", "items": INTEGER, "minItems": 10**9}, "minItems", [1], [""]),
    ({"type": "array", "items": INTEGER, "contains": {"const": 2}}, "contains", [1], [""]),
    (READ | {"if": {"required": ["a"]}, "then": {"required": ["d"]}}, "if", {"b": 1, "d": 1}, {}),
    (READ | {"dependentRequired": {"b": ["a"]}}, "dependentRequired", {"b": 1}, {}),
    (READ | {"patternProperties": {r"\bx": {}}}, "patternProperties", {"b": 1, "x": 1}, {}),
    (INTEGER | {"not": {"const": 1}}, "not", 1, ""),
    ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1, ""),
    (INTEGER | {"anyOf": []}, "anyOf", 1, ""),
]


@pytest.mark.parametrize(("faulty", "keyword", "right", "wrong"), FAULTS)
def test_only_the_keyword_at_fault_gives_way(faulty, keyword, right, wrong):
    definition, other = holding(v=faulty, code=CODE), Schema(holding(code=CODE))
    assert calls(definition, {"v": right, "code": "ABC"}, g=other)
    assert not calls(definition, {"v": wrong, "code": "ABC"}, g=other)
    assert not calls(definition, {"v": right, "code": "abc"}, g=other)
    assert not calls(other.definition, {"code": "abc"}, g=Schema(definition, strict=False))
    with pytest.raises(InvalidRequest) as refused:
        calls(definition, {}, strict=True, g=other)
    assert f'"{keyword}" at #/properties/v of the tool f.' in str(refused.value)


@pytest.mark.parametrize(
    ("impossible", "right", "wrong"),
    [
        (holding(a=INTEGER, b=False), {"a": 1, "b": 1}, {"a": "", "b": 1}),
        (holding(a=INTEGER, b={"$ref": "#"}), {"a": 1, "b": None}, {"a": "", "b": None}),
        (READ | {"required": ["d"], "additionalProperties": False}, {"d": 1}, {"d": 1, "e": 1}),
        ({"allOf": [STRING, INTEGER]}, "a", None),
        ({"type": "array", "items": False, "minItems": 1}, [1], []),
        (holding(a={"type": "array", "items": 3}), {"a": [1]}, {"a": 1}),
        ({"type": "object", "properties": {"a": False}, "minProperties": 1}, {}, {"a": 1}),
    ],
)
def test_a_schema_that_nothing_fits_keeps_what_it_can(impossible, right, wrong):
    assert fits(impossible, right) and not fits(impossible, wrong)
    with pytest.raises(InvalidRequest, match=r'"\S+" at #\S* of the response format'):
        fits(impossible, right, strict=True)


@pytest.mark.parametrize(
    ("definition", "right", "wrong"),
    [
        (INTEGER | {"format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**63), 2**63),
        (INTEGER | {"minimum": 0, "exclusiveMinimum": True, "exclusiveMaximum": False}, 1, 0),
        ({"type": "object", "properties": None, "required": None}, {"a": 1}, 1),
        (STRING | {"nullable": True, "enum": ["a"]}, None, "b"),
        (INTEGER | {"multipleOf": 3}, -6, -7),
        ({"type": "number", "exclusiveMinimum": 2, "maximum": 2.5}, 2.25, 2),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 0.001, 0),
        ({"type": "string", "pattern": "(?!^)"}, "a", ""),
        (STRING | {"maxLength": 2**63}, "a", 1),
        ({"type": "array", "maxItems": 2**63}, [1], 1),
        (
            {"$ref": "#/$defs/r", **holding(d=STRING), "$defs": {"r": READ}},
            {"b": 1, "d": ""},
            {"b": 1},
        ),
        ({"$ref": "#r", "definitions": {"a/b": READ | {"$anchor": "r"}}}, {"b": 1}, {}),
        ({"$ref": "#/definitions/a~1b%20", "definitions": {"a/b ": READ}}, {"b": 1}, {}),
        (STRING | {"format": "email", "pattern": r"^(?!.*\.\.).*\.no$"}, "a@b.no", "a b.no"),
        (
            {
                "oneOf": [
                    {"type": "object", "properties": {"kind": {"const": kind}}} for kind in "ab"
                ],
                "discriminator": {"propertyName": "kind"},
            },
            {"kind": "b"},
            {},
        ),
        ({"enum": [[1, {"a": None}], 2]}, [1, {"a": None}], [1, {}]),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_what_is_only_unusual_is_enforced(definition, right, wrong, strict):
    assert fits(definition, right, strict) and not fits(definition, wrong, strict)


def test_multiples_that_are_too_much_only_together_give_way_from_the_last():
    definition = INTEGER | {"allOf": [{"multipleOf": 999}, {"multipleOf": 1001}]}
    assert fits(definition, 999) and not fits(definition, 1001)


@pytest.mark.parametrize("case", GENERATED, ids=[case["name"] for case in GENERATED])
def test_strict_schemas_from_pydantic_and_zod_are_enforced(case):
    assert fits(case["schema"], {"v": case["good"]}, strict=True, ensure_ascii=False)
    assert not fits(case["schema"], {"v": case["bad"]}, strict=True)


def chain(link, length):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": STRING}}


@pytest.mark.parametrize(
    "definition",
    [
        chain(lambda inner: holding(a=inner), 998),
        chain(lambda inner: {"items": {"additionalProperties": {"prefixItems": [inner]}}}, 998),
        chain(lambda inner: {"allOf": [inner, dict(inner)]}, 499),
        chain(lambda inner: {"anyOf": [inner, dict(inner)]}, 499),
        {"allOf": [{"anyOf": [{"required": [f"{c}{n}"]} for c in "ab"]} for n in range(99)]},
        {"type": "string", "pattern": "(^|$|a)" * 1000},
    ],
)
def test_no_shape_overflows_even_a_small_stack_or_fails_a_lenient_schema(definition):
    layout, masks = Layout(OutputConstraints(answer=Schema(definition, strict=False))), []
    thread = threading.Thread(target=lambda: masks.extend(constraint(layout).masks([])))
    usual = threading.stack_size(256 * 1024)
    thread.start()
    threading.stack_size(usual)
    thread.join()
    assert any(masks[0])


def test_a_tool_that_is_too_much_for_the_compiler_costs_the_others_nothing(monkeypatch):
    monkeypatch.setattr(grammar, "MOST_GRAMMAR_BYTES", 20_000)
    huge = holding(**{f"p{n}": INTEGER for n in range(500)})
    assert calls(huge, {"any": "thing"}, g=Schema(holding(code=CODE), strict=False))
    assert not calls(holding(code=CODE), {"code": "abc"}, g=Schema(huge, strict=False))
    with pytest.raises(InvalidRequest, match="the tool g"):
        calls(holding(code=CODE), {}, g=Schema(huge))


def test_many_references_to_one_large_definition_share_its_rules():
    large = holding(**{f"p{n}": CODE for n in range(50)})
    definition = {"properties": {f"v{n}": {"$ref": "#/$defs/large"} for n in range(1000)}}
    value = {"v999": dict.fromkeys(large["required"], "ABC")}
    assert fits(definition | {"$defs": {"large": large}}, value, strict=True)
