"""In every syntax, the grammar, the parser and the writer of history agree."""

import json
import random
import re
import tracemalloc
from functools import cache

import pytest
from jsonschema import Draft202012Validator
from tokenizers import AddedToken

from firstword.serving.text import calls
from firstword.serving.text.calls import GLM_4_7, HARMONY, MINICPM_5, PYTHONIC, QWEN_CODER, SYNTAXES
from firstword.serving.text.chat import ChatTemplate
from firstword.serving.text.constraints import GrammarCompiler
from firstword.serving.text.layout import (
    GRANITE_THINK,
    THINK,
    Layout,
    OutputConstraints,
    Schema,
    reasoning_markers,
)
from firstword.serving.text.parser import Kind, ReplyParser
from firstword.serving.text.vocabulary import Vocabulary
from tests.models.toy_tokenizers import END, byte_level
from tests.text import templates
from tests.text.test_constraints import allowed
from tests.text.test_parser import JSON_SYNTAXES, read
from tests.text.test_schemas import GENERATED, INTEGER, STRING, holding

NAMES = {value: name for name, value in vars(calls).items() if value in SYNTAXES}
FIELDS = [syntax for syntax in SYNTAXES if syntax.fields]
SEEDS = 12
ONE_OF_EACH = [QWEN_CODER, MINICPM_5, calls.GEMMA_4, PYTHONIC]
MARKERS = sorted(
    {m for s in SYNTAXES for m in re.findall("<[|\uff5c][^>]+>", " ".join(s.literals))}
)
RECORD = {"type": "object", "properties": {"n": INTEGER, "s": STRING, "no": {"type": "null"}}}
PARAMETERS = {
    "properties": {
        "text": STRING,
        "count": {"type": "integer", "minimum": -9},
        "share": {"type": "number", "minimum": 0, "maximum": 1},
        "on": {"type": "boolean"},
        "unit": {"enum": ["°C", "7", None]},
        "note": {"anyOf": [{"type": "string", "maxLength": 8}, {"type": "null"}]},
        "Code": {"type": "string", "pattern": "^[A-Z]'\"\\\\\\d$"},
        "paths": {"type": ["string", "array"], "items": STRING},
        "when": {"anyOf": [STRING, {"type": "integer", "minimum": 100}]},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/record"}},
        "a:b=c": RECORD,
    },
    "additionalProperties": {"type": "boolean"},
    "required": ["text"],
    "$defs": {"record": RECORD},
}
AWKWARD = [
    *("", "12", "true", " two\nlines\n", "<b>&amp;</b>", 'it\'s "so"', "it's", "C:\\new\\"),
    *(
        "日本 \U0001f9a9",
        '{"a": 1}',
        "</function>\n</tool_call>",
        "x=1), y(",
        "}<tool_call|>",
        "]]>",
    ),
]
ARGUMENTS = [
    *({"text": text, "rows": [{"s": text}], "a:b=c": {"s": text}} for text in AWKWARD),
    {"text": "", "count": -3, "share": 0.5, "on": False, "unit": "7", "note": None, "more": True},
    {"unit": None, "note": "5", "text": "", "Code": "A'\"\\1", "paths": ["a", "b"], "when": 100},
    {"text": "", "paths": "[draft] " * 20, "when": "2026-01-01", "rows": [{"no": None}, {}]},
]


def each(syntaxes):
    return pytest.mark.parametrize("syntax", syntaxes, ids=NAMES.get)


@cache
def words():
    tokenizer = byte_level()
    tokenizer.add_special_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    vocabulary = Vocabulary(tokenizer)
    shown = vocabulary.encode("".join(MARKERS))
    return vocabulary, GrammarCompiler(vocabulary, tokenizer.get_vocab_size(), {END}, shown)


def layout_of(syntax, parameters=PARAMETERS, strict=True, **constraints):
    functions = {"do": Schema(parameters, strict), "do_more": Schema({"properties": {}})}
    reasoning = reasoning_markers(syntax, "<think>")
    return Layout(OutputConstraints(functions=functions, **constraints), syntax, reasoning)


def accepts(layout, reply):
    vocabulary, compiler = words()
    held = compiler.compile(layout)
    held.advance(vocabulary.encode(reply))
    return bool(held.matchers) and END in allowed(held.masks([])[0])


def written(syntax, *arguments):
    return syntax.write_calls({"name": "do", "arguments": each} for each in arguments)


def made(layout, reply):
    """The calls' arguments, the same whether the reply comes whole or letter by letter."""
    parts = read(layout, reply)
    assert read(layout, reply, range(len(reply))) == parts
    return [json.loads(text) for kind, text in parts if not isinstance(kind, Kind)]


@each([syntax for syntax in SYNTAXES if syntax not in JSON_SYNTAXES[1:]])
def test_what_history_would_hold_is_allowed_and_read_back(syntax):
    layout = layout_of(syntax)
    for arguments in ARGUMENTS:
        several = [arguments, {"text": "a"}] if syntax.to_next_name else [arguments]
        reply = syntax.write_text("So." * syntax.after_text) + written(syntax, *several)
        assert accepts(layout, reply), reply
        assert made(layout, reply) == several


@each(FIELDS)
def test_arguments_that_do_not_fit_are_not_allowed(syntax):
    for wrong in (
        *({"count": -10}, {"count": "many"}, {"share": 2}, {"on": 1}, {"unit": "K"}),
        *({"note": "far too long"}, {"Code": "A"}, {"paths": [1]}, {"when": 99}, {"more": 1}),
        *({"rows": [{"n": "1"}]}, {"rows": [{"other": 1}]}, {"a:b=c": []}),
    ):
        assert not accepts(layout_of(syntax), written(syntax, {"text": "a", **wrong})), wrong
    assert not accepts(layout_of(syntax), written(syntax, {"count": 1}))


@each([*ONE_OF_EACH, GLM_4_7, HARMONY])
def test_even_random_tokens_make_calls_that_fit_their_schema(syntax):
    vocabulary, compiler = words()
    wishes = [
        *syntax.literals,
        *(q.closing for q in (syntax.fields.quotes if syntax.fields else ())),
    ]
    wishes += [*PARAMETERS["properties"], *"\"'[]{},1\\", "None", "]]>", "do" + syntax.to_arguments]
    for seed in range(SEEDS):
        parameters = PARAMETERS | [{"maxProperties": 3}, {"additionalProperties": False}][seed % 2]
        layout = Layout(layout_of(syntax, parameters, must_call=True).constraints, syntax)
        held, chance, tokens, wished = compiler.compile(layout), random.Random(seed), [], []
        while END not in (choices := allowed(held.masks([])[0]).tolist()):
            if not wished or wished[0] not in choices:
                wished = vocabulary.encode(chance.choice(wishes))
            tokens.append(
                wished.pop(0) if wished and wished[0] in choices else chance.choice(choices)
            )
            held.advance(tokens[-1:])
        parts = read(layout, vocabulary.spell(tokens).decode(), range(0, len(tokens), 3))
        assert parts and held.failure is None
        for name, text in parts:
            definition = layout.constraints.functions[name].definition
            Draft202012Validator(definition).validate(json.loads(text))


@each(ONE_OF_EACH)
def test_the_schemas_that_libraries_write_hold_too(syntax):
    for case in GENERATED[ONE_OF_EACH.index(syntax) :: len(ONE_OF_EACH)]:
        layout = layout_of(syntax, case["schema"], strict=False)
        reply = written(syntax, {"v": case["good"]})
        assert accepts(layout, reply), case["name"]
        ((value,),) = (arguments.values() for arguments in made(layout, reply))
        assert case["good"] in (value, str(value)), case["name"]  # A decimal may be either.


@each([*FIELDS, HARMONY])
def test_every_choice_of_tools_holds(syntax):
    call, two = written(syntax, {"text": "a"}), written(syntax, {"text": "a"}, {"text": "b"})
    header = syntax.channels.answer if syntax.channels else ""
    thought = "<think>a</think>"
    if channels := syntax.channels:
        thought = f"{channels.reasoning}a{channels.end}{channels.restart}"
    replies = [header + "No.", header + "[1]", call, two]
    for constraints, expected in (
        ({}, [True, True, True, not channels]),
        ({"must_call": True}, [False, False, True, not channels]),
        ({"one_call": True}, [True, True, True, False]),
        ({"answer": Schema({"type": "array"})}, [False, True, True, not channels]),
    ):
        for lead in ("", thought):
            layout = layout_of(syntax, **constraints)
            assert [accepts(layout, lead + reply) for reply in replies] == expected
    none = Layout(OutputConstraints(functions={}), syntax)
    assert [accepts(none, reply) for reply in replies] == [True, True, False, False]


@pytest.mark.parametrize(
    ("definition", "text", "value"),
    [
        (STRING, "null", "null"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": "number"}, "1e3", 1000),
        (INTEGER, "many", "many"),
        ({}, "true", True),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, '{"a": 1} and so on', '{"a": 1} and so on'),
        ({}, "[1, NaN]", "[1, NaN]"),
        ({"type": "array"}, r'["</arg_value>\u00e9\ud83e\udda9"]', ["</arg_value>é\U0001f9a9"]),
    ],
)
def test_a_bare_value_has_the_type_that_its_schema_allows(definition, text, value):
    reply = written(GLM_4_7, {"v": text})
    assert made(layout_of(GLM_4_7, holding(v=definition)), reply) == [{"v": value}]


@each([QWEN_CODER, GLM_4_7, MINICPM_5])
def test_an_untyped_list_may_start_with_a_constant(syntax):
    layout = layout_of(syntax, holding(v={}))
    for value in ([True], [None, 1], [False, "a"], "[true story]", "[None of it]"):
        reply = written(syntax, {"v": value})
        assert accepts(layout, reply) and made(layout, reply) == [{"v": value}]


@each([QWEN_CODER, MINICPM_5])
def test_an_untyped_text_that_only_resembles_a_list_stays_as_it_is(syntax):
    layout = layout_of(syntax, holding(v={}))
    for value in ("[1 2]", "[1, apple]", "[2024-01-01]", [1e-7, "it's \"a\\", {"b": None}]):
        assert made(layout, written(syntax, {"v": value})) == [{"v": value}]


@pytest.mark.parametrize("least", [0, 1])
def test_an_empty_value_on_no_line_of_its_own_does_not_swallow_the_next(least):
    properties = {"k": {"type": "string", "minLength": least}, "z": {"enum": ["e"]}}
    layout = layout_of(QWEN_CODER, {"properties": properties})
    reply = written(QWEN_CODER, {"k": "", "z": "e"}).replace("\n\n</", "\n</")
    assert accepts(layout, reply) == (least == 0)
    assert made(layout, reply) == [{"k": "", "z": "e"}]


def test_more_of_a_long_argument_does_not_copy_what_came_before():
    parser = ReplyParser(layout_of(QWEN_CODER))
    parser.add("<function=do>\n<parameter=text>\n" + "a" * 2**20)
    parser.add("b")
    tracemalloc.start()
    try:
        parser.add("c")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**19 and parser.parts[0].text.endswith("abc")


@each(FIELDS)
def test_a_long_string_is_given_as_it_comes_and_kept_if_it_is_cut_short(syntax):
    parser = ReplyParser(layout_of(syntax, holding(v={"type": ["string", "null"]})))
    parser.add(written(syntax, {"v": "a" * 200}).partition("a" * 200)[0] + "a" * 100)
    assert [piece.text for piece in parser.add("b", last=True)] == ["b"]
    assert parser.parts.text_of(Kind.CALL) == '{"v": "' + "a" * 100 + "b"


@each(ONE_OF_EACH)
def test_a_call_is_continued_wherever_it_was_left(syntax):
    (vocabulary, compiler), arguments = words(), {"rows": [{"n": 1}], "text": "a"}
    reply, constraints = written(syntax, arguments), layout_of(syntax).constraints
    for at in range(1, len(reply), 3):
        layout = Layout(constraints, syntax, written=reply[:at])
        held = compiler.compile(layout)
        held.advance(vocabulary.encode(reply[at:]))
        assert held.failure is None and made(layout, reply[at:]) == [arguments]


def test_a_marker_that_starts_like_another_can_be_its_own_token():
    (vocabulary, compiler), syntax = words(), calls.DEEPSEEK_V3_1
    for count in (1, 2):
        held = compiler.compile(layout_of(syntax))
        for token in vocabulary.encode(written(syntax, *[{"text": "a"}] * count)):
            assert token in allowed(held.masks([])[0])
            held.advance([token])


@each([calls.GRANITE, QWEN_CODER])
def test_a_call_may_start_with_any_of_its_openings(syntax):
    rest = written(syntax, {"text": "a"}).removeprefix(syntax.literals[0])
    for opening in syntax.openings:
        reply = f"So. {opening.trigger}{opening.to_name}{rest}"
        assert accepts(layout_of(syntax), reply) and made(layout_of(syntax), reply) == [
            {"text": "a"}
        ]
        assert not accepts(layout_of(syntax), reply.replace("text", "count"))


@pytest.mark.parametrize(
    "reply", ["[1, 2]", "[do]", "[a link](to)", "[see (1)]", "So [do()]", "[do"]
)
def test_an_answer_that_starts_like_a_list_of_calls_is_text(reply):
    layout = layout_of(calls.PYTHONIC_BARE)
    assert accepts(layout, reply) and read(layout, reply, range(20)) == [(Kind.TEXT, reply)]


@pytest.mark.parametrize(
    ("markers", "reply"),
    [
        (GRANITE_THINK, "<think>Hm</think>\n<response>So</response>"),
        (GRANITE_THINK, "<think>Hm</think>So"),
        (THINK, "\n<think>Hm</think>\nSo"),
    ],
)
def test_only_the_words_of_reasoning_and_answer_are_given(markers, reply):
    for cuts in ((), range(60)):
        parts = read(Layout(reasoning=markers), reply, cuts)
        assert parts == [(Kind.REASONING, "Hm"), (Kind.TEXT, "So")]


@pytest.mark.parametrize("lead", ["<response>", "<response>So ", "<response>So</response>"])
def test_a_call_is_one_even_inside_the_tags_of_an_answer(lead):
    layout = Layout(layout_of(calls.GRANITE).constraints, calls.GRANITE, GRANITE_THINK)
    reply = "<think>Hm</think>" + lead + written(calls.GRANITE, {"text": "a"})
    assert accepts(layout, reply) and made(layout, reply) == [{"text": "a"}]


def harmony(*messages):
    return "<|end|><|start|>assistant".join(f"{head}<|message|>{body}" for head, body in messages)


ANALYSIS, PREAMBLE, FINAL = (f"<|channel|>{n}" for n in ("analysis", "commentary", "final"))


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        (harmony((ANALYSIS, "Hm"), (FINAL, "So ")), [(Kind.REASONING, "Hm"), (Kind.TEXT, "So ")]),
        (harmony((ANALYSIS, "A"), (ANALYSIS, "B")), [(Kind.REASONING, "AB")]),
        (harmony((f"{FINAL} <|constrain|>json", "1")), [(Kind.TEXT, "1")]),
        (
            harmony(
                (PREAMBLE, "Wait"), (f"{PREAMBLE} to=functions.do_more <|constrain|>json", "{}")
            ),
            [(Kind.TEXT, "Wait"), ("do_more", "{}")],
        ),
        (harmony((f" to=functions.do{PREAMBLE} json", "{}")), [("do", "{}")]),
        (harmony((ANALYSIS, "Hm")) + "<|end|><|start|>", [(Kind.REASONING, "Hm")]),
        ("No header", [(Kind.TEXT, "No header")]),
        (" t", [(Kind.TEXT, " t")]),
    ],
)
def test_harmonys_channels_are_told_apart(reply, parts):
    for cuts in ((), range(200)):
        assert read(layout_of(HARMONY), reply, cuts) == parts


@pytest.mark.parametrize("listed", ["", "<|return|>", "<|end|>", "<|return|><|call|><|end|>"])
def test_harmony_ends_at_a_call_or_a_return_whatever_the_checkpoint_lists(listed):
    tokenizer = byte_level()
    tokenizer.add_special_tokens([*MARKERS, "<|call|>", "<|return|>"])
    vocabulary = Vocabulary(tokenizer)
    template = ChatTemplate(templates.HARMONY, {}, vocabulary)
    ends = template.end_tokens(frozenset(vocabulary.encode(listed)))
    assert ends == set(vocabulary.encode("<|call|><|return|>")) and len(ends) == 2
