import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis.strategies import dictionaries, integers, lists, sampled_from, text

from firstword.serving.text.calls import HERMES, LLAMA_3, MISTRAL_MARKED, SYNTAXES
from firstword.serving.text.layout import REASONING_MARKERS, Layout, OutputConstraints, Schema
from firstword.serving.text.parser import Kind, ReplyParser

TOOLS = OutputConstraints(functions={"f": Schema({})})
THINK = REASONING_MARKERS[0]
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


@given(sampled_from(SYNTAXES), lists(dictionaries(AWKWARD, AWKWARD), min_size=1), lists(integers()))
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
