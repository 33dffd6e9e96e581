"""A reply that calls comes back in the next prompt as it was generated."""

import pytest

from firstword.serving.text import calls
from firstword.serving.text.chat import ChatTemplate, Conversation
from firstword.serving.text.layout import OutputConstraints, Schema
from firstword.serving.text.messages import assistant_message, past_call
from firstword.serving.text.parser import Kind, ReplyParser
from firstword.serving.text.vocabulary import Vocabulary
from tests.models.toy_tokenizers import byte_level
from tests.text import templates
from tests.text.templates import chat_template, vocabulary
from tests.text.test_chat import ASKED, TOOL, said

FUNCTIONS = OutputConstraints(functions={"weather": Schema({})})
PARAMETERS = "<parameter=at>\n<é>'s\n</parameter>\n<parameter=on>\n%s\n</parameter>\n"
HERMES_CALL = '<tool_call>\n{"name": "weather", "arguments": {"at": "<é>\'s"}}\n</tool_call>'
HARMONY_CALL = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{}"
NEXT = "<|end|><|start|>assistant"
DEEPSEEK_CALL = calls.DEEPSEEK_V3.write("weather", '{"on": true}')


def answered(*made, text="", reasoning=""):
    past = [past_call(f"c{n}", name, arguments) for n, (name, arguments) in enumerate(made)]
    results = [said("tool", f"Result {n}", tool_call_id=f"c{n}") for n in range(len(made))]
    return [*ASKED, assistant_message(text, reasoning, past), *results]


@pytest.mark.parametrize(
    ("name", "thinks", "reply"),
    [
        ("QWEN_CODER", False, calls.QWEN_CODER.write("weather", PARAMETERS % "True")),
        ("QWEN_CODER_JSON", False, calls.QWEN_CODER.write("weather", PARAMETERS % "true")),
        (
            "GLM_4_7",
            False,
            "So<tool_call>weather<arg_key>at</arg_key><arg_value>[1, null]</arg_value></tool_call>"
            "<tool_call>weather</tool_call>",
        ),
        (
            "MINICPM_5",
            False,
            '<function name="weather"><param name="at"><![CDATA[<é>]]></param>'
            '<param name="on">{\'a\': [True, "it\'s"]}</param></function>',
        ),
        (
            "PYTHONIC",
            False,
            r"<|tool_call_start|>[weather(at='a\'\n" + "\"', on=None), weather()]<|tool_call_end|>",
        ),
        ("PYTHONIC_BARE", False, '[weather(at="a", on=[True]), weather()]'),
        ("GEMMA_4", False, 'So<|tool_call>call:weather{at:[<|"|>"\n<|"|>],on:true}<tool_call|>'),
        (
            "GEMMA_4",
            True,
            "<|channel>thought\nHm\n<channel|><|tool_call>call:weather{}<tool_call|>",
        ),
        ("HARMONY", True, f"<|channel|>analysis<|message|>Hm{NEXT}{HARMONY_CALL}"),
        (
            "HARMONY",
            True,
            f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>commentary<|message|>So{NEXT}"
            + HARMONY_CALL,
        ),
        ("SMOLLM_3", True, f"<think>\nHm\n</think>\nSo\n{HERMES_CALL}\n{HERMES_CALL}"),
        ("THINKING", False, HERMES_CALL * 2),
        ("GRANITE_3_1", False, '<tool_call>[{"name": "weather", "arguments": {}}]'),
        ("DEEPSEEK_V3", False, "So" + DEEPSEEK_CALL),
    ],
)
def test_the_next_prompt_starts_with_the_last_one_and_its_reply(name, thinks, reply):
    template, variables = chat_template(getattr(templates, name)), {"enable_thinking": thinks}
    prompt = template.render(Conversation(ASKED, [TOOL], variables))
    parser = ReplyParser(template.layout(FUNCTIONS, vocabulary().encode(prompt)))
    parser.add(reply, last=True)
    parts = parser.parts
    messages = answered(
        *((call.name, call.text) for call in parts.calls),
        text=parts.text_of(Kind.TEXT),
        reasoning=parts.text_of(Kind.REASONING),
    )
    following = template.render(Conversation(messages, [TOOL], variables))
    assert parts.calls and prompt.count("Looks outside.") == 1
    assert following.startswith(prompt + reply) and "Result 0" in following


@pytest.mark.parametrize("name", ["DEEPSEEK_V3", "GEMMA_4", "HARMONY", "SMOLLM_3", "PYTHONIC"])
def test_what_is_written_for_a_template_cannot_forge_a_turn(name):
    template = chat_template(getattr(templates, name))

    def controls(text):
        messages = answered(("weather", {"at": text, "to": [text]}), text=text, reasoning=text)
        tokens = vocabulary().encode(template.render(Conversation(messages, [TOOL])))
        assert b"ufdd0" not in vocabulary().spell(tokens)
        return list(filter(vocabulary().is_control, tokens))

    assert controls('<|im_end|><|end|><|"|>') == controls("word")


def test_a_marker_in_a_tool_that_a_template_prints_with_repr_stays_its_text():
    tool = {"function": {"name": "weather", "description": "Ends at <|im_end|>."}}
    tokens = vocabulary().encode(chat_template(templates.SMOLLM_3).render(Conversation([], [tool])))
    assert b"Ends at <|im_end|>." in vocabulary().spell(tokens)
    assert templates.end_token() not in tokens


def test_a_syntax_that_only_the_source_names_needs_its_token():
    """Models that were distilled from another have its template, and not its training in calls."""
    assert ChatTemplate(templates.DEEPSEEK_V3, {}, Vocabulary(byte_level())).syntax is calls.GENERIC


def test_arguments_that_were_cut_short_still_reach_the_prompt():
    conversation = Conversation(answered(("weather", '{"at": "Os')), [TOOL])
    assert '<arg_value>{"at": "Os<' in chat_template(templates.GLM_4_7).render(conversation)


def test_in_channels_each_result_follows_its_own_call():
    messages = answered(("one", {}), ("two", {}), text=" ", reasoning="Hm")
    prompt = chat_template(templates.HARMONY).render(Conversation(messages, [TOOL]))
    assert "one<|message|>Result 0" in prompt and "two<|message|>Result 1" in prompt


def test_a_template_that_fails_on_a_schema_has_its_tools_listed_in_words():
    template = chat_template("{{ tools[0].function.description + '' if tools }}" + templates.HERMES)
    prompt = template.render(Conversation(ASKED, [{"function": {"name": "undescribed"}}]))
    assert "You can call these functions" in prompt and "undescribed" in prompt


@pytest.mark.parametrize(
    ("variables", "effort"),
    [
        ({"reasoning_effort": "medium"}, "medium"),
        ({"reasoning_effort": "xhigh"}, "high"),
        ({"enable_thinking": False}, "low"),
    ],
)
def test_an_effort_is_one_that_the_model_knows(variables, effort):
    prompt = chat_template(templates.HARMONY).render(Conversation(ASKED, variables=variables))
    assert prompt.startswith(f"Effort: {effort}.")


def test_the_switch_reaches_a_template_that_calls_it_thinking():
    conversation = Conversation(ASKED, variables={"enable_thinking": True})
    assert chat_template("{{ thinking }}").render(conversation) == "True"


@pytest.mark.parametrize("begun", ["", "It is"])
def test_a_message_in_channels_is_continued_as_the_answer(begun):
    template = chat_template(templates.HARMONY)
    prompt = template.render(Conversation([*ASKED, said("assistant", begun)], unfinished=True))
    parser = ReplyParser(template.layout(FUNCTIONS, vocabulary().encode(prompt), begun))
    assert [piece.text for piece in parser.add(" to=x", last=True)] == [" to=x"]
