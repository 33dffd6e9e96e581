import re
from itertools import product

import pytest
from tokenizers import AddedToken

from firstword.errors import InvalidRequest
from firstword.serving.text import jinja
from firstword.serving.text.bridges import Bridge
from firstword.serving.text.chat import ChatTemplate, Conversation
from firstword.serving.text.layout import OutputConstraints
from firstword.serving.text.probes import PROBE_TOOL, conversation_of
from firstword.serving.text.vocabulary import Vocabulary
from tests.models.toy_tokenizers import byte_level
from tests.text import templates
from tests.text.templates import chat_template, vocabulary

FAULTY = [
    "ALTERNATING",
    "SYSTEM_LAST",
    "ONE_SYSTEM",
    "NO_SYSTEM",
    "TOOLS_IN_FIRST_TURN",
    "FIRST_CALL_ONLY",
    "NO_RESULTS",
    "NO_TEXT_BESIDE_CALLS",
    "NO_EMPTY_REPLY",
    "NEEDS_A_TOOL_LIST",
]
TURNS = ["s", "u", "a", "cr", "tr", "prr"]
SHAPES = ["".join(turns) for count in (1, 2, 3) for turns in product(TURNS, repeat=count)]
SHAPES += ["sucrsau", "sucruau", "sutrtrau", "ucuau", "ueu", "srau", "suaru", "ssauuaacrss"]


def prompt(name, shape, tools=(), **options):
    template = chat_template(getattr(templates, name))
    return template.render(Conversation(conversation_of(shape), tools, **options))


def words(text):
    return re.findall(r"word\d+[a-z]", text)


@pytest.mark.parametrize("tools", [[], [PROBE_TOOL]])
@pytest.mark.parametrize("name", FAULTY)
def test_every_message_reaches_the_prompt_once(name, tools):
    for shape in SHAPES:
        text, said = prompt(name, shape, tools), words(str(conversation_of(shape)))
        order = sorted if name == "SYSTEM_LAST" else list
        assert order(words(text)) == order(said), shape
        assert text.count("Listed.") == len(tools), shape


@pytest.mark.parametrize("name", sorted({*FAULTY} - {"SYSTEM_LAST"}))
def test_a_bridged_prompt_starts_the_next_turns_prompt(name):
    for shape, more in product(SHAPES, ["au", "tr", "as"]):
        if shape[-1] in "ur":
            before = prompt(name, shape, [PROBE_TOOL], add_generation_prompt=False)
            assert prompt(name, shape + more, [PROBE_TOOL]).startswith(before), (shape, more)


def test_a_template_with_no_fault_gets_the_messages_as_they_are():
    assert set(chat_template(templates.HERMES).bridges.values()) == {Bridge(0)}
    assert prompt("HERMES", "assuu").count("<|im_start|>") == 6


def test_a_system_prompt_stays_where_it_was_once_a_result_has_come():
    asked = prompt("SYSTEM_LAST", "suau", [PROBE_TOOL], add_generation_prompt=False)
    assert prompt("SYSTEM_LAST", "suaucr", [PROBE_TOOL]).startswith(asked)


def test_a_greeting_stays_the_assistants():
    assert "assistant:word1x" in prompt("TOOLS_IN_FIRST_TURN", "sau", [PROBE_TOOL])


def test_text_beside_a_call_stands_where_the_model_wrote_it():
    assert "assistant:word1x\n<tool_call>" in prompt("NO_TEXT_BESIDE_CALLS", "utr", [PROBE_TOOL])


def test_text_that_is_put_beside_a_call_cannot_forge_a_turn():
    messages = conversation_of("utr")
    messages[1]["content"] = templates.END
    text = chat_template(templates.NO_TEXT_BESIDE_CALLS).render(Conversation(messages))
    assert vocabulary().encode(text).count(templates.end_token()) == len(messages)


@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize(
    "tag", ["<think>", "</think>", "<tool_call>", "</tool_response>", "</own>"]
)
def test_a_tag_is_text_from_a_user_or_a_tool_and_a_token_from_the_assistant(tag, normalized):
    tokenizer = byte_level()
    tokenizer.add_tokens(
        [AddedToken(t, special=False, normalized=normalized) for t in (tag, "<b>")]
    )
    own = Vocabulary(tokenizer)
    template = ChatTemplate(templates.PLAIN + "{# <own> #}", {}, own)

    def count(role, text):
        tokens = own.encode(template.render(Conversation([{"role": role, "content": text}])))
        assert text.encode() in own.spell(tokens)
        return tokens.count(tokenizer.token_to_id(text))

    wrapping = int(tag == "</tool_response>")
    assert [count(role, tag) for role in ("user", "tool", "assistant")] == [0, wrapping, 1]
    assert count("user", "<b>") == 1  # No template's marker, and so a word like any other.


@pytest.mark.parametrize("ascii_only", ["true", "false"])
def test_a_users_tag_does_not_fool_a_templates_own_test(ascii_only):
    text = "{{ m.content.split('</think>')[-1] | tojson(ensure_ascii=" + ascii_only + ") }}"
    template = chat_template("{% for m in messages %}" + text + "{% endfor %}")
    messages = [{"role": role, "content": "a</think>b"} for role in ("user", "assistant")]
    tokens = vocabulary().encode(template.render(Conversation(messages)))
    assert vocabulary().spell(tokens) == b'"a</think>b""b"'


def test_a_request_outranks_the_servers_defaults_and_those_outrank_a_dialects():
    template = ChatTemplate("{{ a }}{{ b }}{{ c }}", {}, vocabulary(), {"a": 2, "b": 2})
    asked = Conversation(conversation_of("u"), variables={"a": 1}, implied=dict.fromkeys("abc", 3))
    assert template.render(asked) == "123"


@pytest.mark.parametrize(
    ("begun", "is_thinking", "written"),
    [("<think>Hm", True, ""), ("<think>Hm</think>\nIt", False, "It"), ("It is", False, "It is")],
)
def test_a_continued_message_goes_on_in_its_reasoning_or_in_its_answer(begun, is_thinking, written):
    layout = chat_template(templates.THINKING).layout(
        OutputConstraints(), vocabulary().encode(begun), begun
    )
    assert (layout.reasoning is not None, layout.starts_in_reasoning) == (is_thinking, is_thinking)
    assert layout.written == written


@pytest.mark.parametrize(
    "source",
    ["{% for _ in range(99) %}{{ deep }}{% endfor %}", "{{ deep | tojson(indent=99) | length }}"],
)
def test_a_template_cannot_multiply_its_input_without_end(source, monkeypatch):
    monkeypatch.setattr(jinja, "MOST_PROMPT_CHARACTERS", 1000)
    with pytest.raises(InvalidRequest, match="limit of 1,000 characters"):
        chat_template(source).render(
            Conversation(conversation_of("u"), variables={"deep": [[1] * 9]})
        )
