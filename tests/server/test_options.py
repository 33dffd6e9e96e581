"""An option is obeyed or refused, and what real clients put in a conversation is read."""

import json

import pytest

from firstword.errors import InvalidRequest
from firstword.serving.server.anthropic.request import MessagesRequest
from firstword.serving.server.bodies import parse_body
from firstword.serving.server.openai.chat import ChatRequest
from firstword.serving.server.openai.completions import CompletionRequest
from tests.server.wire import CHAT, CITIES, CITY, MESSAGES, TEXT, ask, body_for, call, user

KINDS = {CHAT: ChatRequest, TEXT: CompletionRequest, MESSAGES: MessagesRequest}
NEUTRAL_AND_NOT = {
    "typical_p": (1.0, 0),
    "mirostat": (0, 2),
    "top_n_sigma": (-1, 1.5),
    "adaptive_target": (-0.01, 0.5),
    "truncate_prompt_tokens": (-1, 100),
    "skip_special_tokens": (True, False),
    "include_stop_str_in_output": (False, True),
    "prompt_logprobs": (None, 0),
    "options": ({"num_ctx": 8192, "mirostat": 0}, {"num_predict": 5}),
    "extra_body": ({"user": "Ada"}, {"temperature": 0}),
    "format": ("", "json"),
    "json_schema": (None, {}),
    "regex": ("", "a+"),
    "chat_template": (None, "{{ messages }}"),
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


def parsed(path, **options):
    return parse_body(json.dumps(body_for(path, max_tokens=None) | options).encode(), KINDS[path])


def said(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("path", KINDS)
@pytest.mark.parametrize("name", NEUTRAL_AND_NOT)
def test_another_servers_option_passes_only_while_it_changes_nothing(path, name):
    neutral, other = NEUTRAL_AND_NOT[name]
    assert parsed(path, **{name: neutral}, user="Ada", keep_alive="5m") == parsed(path)
    with pytest.raises(InvalidRequest, match=f"{name} is not supported"):
        parsed(path, **{name: other})


@pytest.mark.parametrize(
    ("path", "sent", "meant"),
    [
        (CHAT, {"verbosity": "low", "add_special_tokens": True, "length_penalty": 2}, {}),
        (CHAT, {"n": 2, "best_of": 2}, {"n": 2}),
        (CHAT, {"do_sample": False}, {"temperature": 0}),
        (CHAT, {"thinking": False}, {"enable_thinking": False}),
        (CHAT, {"reasoning": True}, {"enable_thinking": True}),
        (CHAT, {"max_tokens": 5, "n_predict": -1}, {"max_tokens": 5}),
        (CHAT, {"stop": ".", "stop_sequences": []}, {"stop": "."}),
        (CHAT, {"max_tokens": -1, "n_predict": 5}, {"max_tokens": 5}),
        (CHAT, {"top_k": 5, "extra_body": {"top_k": 5}}, {"top_k": 5}),
        (TEXT, {"raw": True, "truncate": True, "add_special_tokens": True}, {}),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, {}),
    ],
)
def test_what_clients_send_by_habit_is_understood(path, sent, meant):
    assert parsed(path, **sent).model_dump() == parsed(path, **meant).model_dump()


@pytest.mark.parametrize(
    ("path", "option"),
    [(CHAT, {"echo": True}), (TEXT, {"tools": [WEATHER]}), (MESSAGES, {"n": 2})],
)
def test_another_routes_option_is_refused(path, option):
    with pytest.raises(InvalidRequest, match="is not supported"):
        parsed(path, **option)


@pytest.mark.parametrize("path", KINDS)
def test_an_option_is_obeyed_under_its_other_names(path):
    body = parsed(path, n_predict=7, repeat_penalty=1.2, random_seed=3, min_new_tokens=2)
    assert (body.max_tokens, body.repetition_penalty, body.seed, body.min_tokens) == (7, 1.2, 3, 2)
    assert parsed(path, stop=["."]) == parsed(path, stop_sequences=["."]) != parsed(path)
    with pytest.raises(InvalidRequest, match="n_predict and max_tokens differ"):
        parsed(path, n_predict=7, max_tokens=8)


@pytest.mark.parametrize(
    "form",
    [
        {"type": "json_object", "schema": CITY},
        {"type": "json_schema", "schema": CITY},
        {"type": "json_schema", "json_schema": CITY},
        {"type": "json_schema", "json_schema": {"name": "city"}, "schema": CITY},
        {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}},
    ],
)
def test_a_schema_is_found_wherever_clients_put_it(form):
    assert parsed(CHAT, response_format=form).answer().definition == CITY


def test_refusals_and_custom_calls_in_history_are_read():
    made = {"id": "1", "type": "custom", "custom": {"name": "shell", "input": "ls"}}
    messages = [
        said([{"type": "refusal", "refusal": "No."}]),
        said(None) | {"refusal": "Never."},
        said(None) | {"tool_calls": [made]},
    ]
    first, second, third = parsed(CHAT, messages=messages).conversation().messages
    assert (first["content"], second["content"]) == ("No.", "Never.")
    assert third["tool_calls"][0]["function"] == {"name": "shell", "arguments": {"input": "ls"}}


def test_documents_results_and_references_are_text():
    text = [{"type": "text", "text": "Nine."}]
    blocks = [
        {"type": "document", "title": "Hours", "source": {"type": "text", "data": "Eight."}},
        {"type": "document", "source": {"type": "content", "content": text}},
        {"type": "search_result", "title": "Shop", "source": "shop.md", "content": text},
        {"type": "tool_reference", "tool_name": "weather"},
    ]
    hosted = [
        {"type": "server_tool_use", "name": "web_search", "input": {"query": "shop"}},
        {
            "type": "web_search_tool_result",
            "content": [{"title": "Shop", "encrypted_content": "x"}],
        },
    ]
    messages = [said(hosted), *user([{"type": "tool_result", "content": blocks}, *blocks])]
    searched, result, asked = parsed(MESSAGES, messages=messages).conversation().messages
    expected = "Hours\nEight.\nNine.\nShop\nshop.md\nNine.\nThe tool weather is available."
    assert result["content"] == asked["content"] == expected
    assert searched["content"] == 'web_search: {"query": "shop"}\n[{"title": "Shop"}]'


def test_a_hosted_tool_is_left_out_and_named(server):
    plain = body_for(MESSAGES)
    offered = plain | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    assert "ignored_tools" not in ask(server, MESSAGES, plain)
    assert call(server, MESSAGES, offered).json["ignored_tools"] == ["web_search_20250305"]
    start = call(server, MESSAGES, offered | {"stream": True}).events[0]
    assert start["message"]["ignored_tools"] == ["web_search_20250305"]
    counts = [ask(server, f"{MESSAGES}/count_tokens", body) for body in (plain, offered)]
    assert counts[0] == counts[1]


def test_minus_one_is_a_random_seed_and_no_limit(server):
    asked = body_for(TEXT, max_tokens=6, seed=-1, temperature=50, top_p=1, ignore_eos=True)
    assert ask(server, TEXT, asked)["choices"] != ask(server, TEXT, asked)["choices"]
    for path in KINDS:
        asked = body_for(path, max_tokens=-1, min_tokens=17, logit_bias={"2": 100})
        usage = ask(server, path, asked)["usage"]
        assert usage.get("completion_tokens", usage.get("output_tokens")) == 18


def test_with_no_generation_prompt_the_assistants_message_is_continued(server):
    messages = [*user("What is the capital of Norway?"), said("The capital of Norway is")]
    asked = {"messages": messages, "max_tokens": 1, "temperature": 0}
    reply = ask(server, CHAT, asked | {"add_generation_prompt": False})
    assert reply["choices"][0]["message"]["content"] == " Oslo"


def test_a_continued_call_or_answer_is_finished_under_its_schema(server):
    asked = {"max_tokens": 30, "temperature": 0, "continue_final_message": True}
    begun = [*user("Weather?"), said('<tool_call>\n{"name": "weather", "arguments": {"city": "Kö')]
    one = {"tools": [WEATHER], "parallel_tool_calls": False}
    (choice,) = ask(server, CHAT, asked | one | {"messages": begun})["choices"]
    (made,) = choice["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"city": "Köln"}
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    shaped = {"output_config": {"format": {"type": "json_schema", "schema": CITY}}}
    reply = ask(server, MESSAGES, asked | shaped | {"messages": [*user("A city?"), said("{")]})
    assert json.loads("{" + reply["content"][0]["text"]) in CITIES


def test_a_custom_tool_gets_its_text_unwrapped(server, client):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": 'say "[a-c]"'}}
    asked = body_for(CHAT, max_tokens=60, temperature=0, model="") | {
        "tools": [WEATHER, {"type": "custom", "custom": {"name": "shell", "format": grammar}}],
        "tool_choice": {"type": "custom", "custom": {"name": "shell"}},
    }
    (made,) = client.chat.completions.create(**asked).choices[0].message.tool_calls
    assert (made.type, made.custom.name, made.custom.input[:5]) == ("custom", "shell", 'say "')
    events = call(server, CHAT, asked | {"stream": True}).events
    deltas = [each for e in events for each in e["choices"][0]["delta"].get("tool_calls", ())]
    assert (deltas[0]["type"], deltas[0]["custom"]["name"]) == ("custom", "shell")
    assert "".join(delta["custom"]["input"] for delta in deltas) == made.custom.input
