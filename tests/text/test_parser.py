import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis.strategies import dictionaries, integers, lists, sampled_from, text

from firstword.serving.text.calls import HERMES, LLAMA_3, MISTRAL_MARKED, SYNTAXES
from firstword.serving.text.layout import THINK, Layout, OutputConstraints, Schema
from firstword.serving.text.parser import Kind, ReplyParser

JSON_SYNTAXES = [syntax for syntax in SYNTAXES if not syntax.fields and not syntax.channels]
TOOLS = OutputConstraints(functions={"f": Schema({})})
AWKWARD = text(sampled_from(list('{}"\\ é]\n')), max_size=6) | sampled_from(HERMES.literals)


def read(layout, reply, cuts=()):
    """Its parts, as the pieces told them."""
    parser, told = ReplyParser(layout), []
    borders = [0, *sorted(cut % (len(reply) + 1) for cut in cuts), len(reply)]
    pieces = [piece for start, end in pairwise(borders) for piece in parser.add(reply[start:end])]
    for piece in (*pieces, *parser.add("", last=True)):
        if piece.opens:
            told.append((piece.part.name or piece.part.kind, ""))
        told[-1] = told[-1][0], told[-1][1] + piece.text
    assert told == [(part.name or part.kind, part.text) for part in parser.parts]
    return told


@given(
    sampled_from(JSON_SYNTAXES),
    lists(dictionaries(AWKWARD, AWKWARD), min_size=1),
    lists(integers()),
)
def test_thought_text_and_calls_are_told_apart_however_the_text_is_cut(syntax, arguments, cuts):
    written = [json.dumps(each) for each in arguments[: None if syntax.to_next_name else 1]]
    calls = (syntax.to_next_name or "").join(f"f{syntax.to_arguments}{each}" for each in written)
    words = "I will look." if syntax.after_text else ""
    reply = f"<think>\nHm, <tool_call>?\n</think>\n\n{words}\n{syntax.literals[0]}{calls}"
    assert read(Layout(TOOLS, syntax, THINK), reply + syntax.closing, cuts) == [
        (Kind.REASONING, "Hm, <tool_call>?"),
        *([(Kind.TEXT, words)] if words else []),
        *(("f", each) for each in written),
    ]


@pytest.mark.parametrize("syntax", [HERMES, LLAMA_3, MISTRAL_MARKED])
@pytest.mark.parametrize("reply", [" a <tool \n", "<thi", "{", '{"nam', "[TOOL", "\n", "a <think>"])
def test_text_that_only_looked_like_more_is_given_whole(syntax, reply):
    assert read(Layout(TOOLS, syntax, THINK), reply, range(12)) == [(Kind.TEXT, reply)]


def test_plain_text_is_never_held_back():
    parser = ReplyParser(Layout())
    for piece in (" ", "<think>", "<tool_call>", "\n"):
        assert [found.text for found in parser.add(piece)] == [piece]


@pytest.mark.parametrize("opening", LLAMA_3.openings)
def test_llama_calls_only_at_the_start_of_a_reply(opening):
    call = opening.trigger + opening.to_name + 'f", "parameters": {}}'
    assert read(Layout(TOOLS, LLAMA_3), call) == [("f", "{}")]
    assert read(Layout(TOOLS, LLAMA_3), "Say " + call) == [(Kind.TEXT, "Say " + call)]


def test_a_trigger_inside_a_json_answer_is_text():
    layout = Layout(OutputConstraints(answer=Schema({}), functions=TOOLS.functions))
    assert read(layout, '["<tool_call>"]') == [(Kind.TEXT, '["<tool_call>"]')]


def test_a_reply_cut_short_keeps_what_it_has():
    assert read(Layout(reasoning=THINK, starts_in_reasoning=True), "So") == [(Kind.REASONING, "So")]
    assert read(Layout(TOOLS), HERMES.write("f", '{"a": 1}')[:-17]) == [("f", '{"a":')]
    assert read(Layout(TOOLS), HERMES.literals[0]) == []


def spaced(text, space):
    """With that white space around every piece of JSON's punctuation."""
    return re.sub(r"\s*([{}:,])\s*", lambda found: space + found[1] + space, text).strip()


@pytest.mark.parametrize("syntax", JSON_SYNTAXES)
@pytest.mark.parametrize("space", ["", " ", "\n    ", "\r\n\t"])
def test_a_call_is_read_with_any_white_space(syntax, space):
    for opening in syntax.openings:
        for way in syntax.ways_to_arguments:
            call = spaced(f"{opening.trigger}{opening.to_name}f{way}{{}}{syntax.closing}", space)
            for cuts in ((), range(200)):
                ((name, arguments),) = read(Layout(TOOLS, syntax), space + call, cuts)
                assert (name, json.loads(arguments)) == ("f", {})


LIKE_LLAMA_CALLS = [
    '{"name": "Ann", "age": 3}',
    '\n{\n  "name": "f",\n  "age": 3\n}',
    '{"name": "f", "parameters": 7000000}',
    '{"name": "f"}',
    '{"name": null}',
    '{"name": "f", "param',
]


@pytest.mark.parametrize("reply", LIKE_LLAMA_CALLS)
def test_an_answer_that_starts_like_a_llama_call_is_text(reply):
    for cuts in ((), range(50)):
        assert read(Layout(TOOLS, LLAMA_3), reply, cuts) == [(Kind.TEXT, reply)]


def test_such_an_answer_is_held_back_only_while_it_may_be_a_call():
    parser = ReplyParser(Layout(TOOLS, LLAMA_3))
    assert parser.add('{"name": "') == []
    assert [piece.text for piece in parser.add("A")] == ['{"name": "A']


@pytest.mark.parametrize("syntax", JSON_SYNTAXES)
def test_a_continued_call_comes_whole_wherever_it_was_left(syntax):
    words = "I will look.\n" if syntax.after_text else ""
    reply = words + syntax.write("f", arguments := r'{"a": "\"}"}')
    for at in range(len(reply) + 1):
        rest = words[at:].rstrip()
        assert read(Layout(TOOLS, syntax, THINK, written=reply[:at]), reply[at:]) == [
            *([(Kind.TEXT, rest)] if rest else []),
            ("f", arguments),
        ]


@pytest.mark.parametrize("syntax", [HERMES, LLAMA_3])
@pytest.mark.parametrize("reply", ["So \n <tool it is", '{"name": "Ann"}', "<tool_call>? No"])
def test_written_text_is_not_given_again(syntax, reply):
    for at in range(1, len(reply)):
        told = read(Layout(TOOLS, syntax, THINK, written=reply[:at]), reply[at:])
        assert told == [(Kind.TEXT, reply[at:])]
