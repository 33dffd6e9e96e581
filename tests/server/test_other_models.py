"""Thinking, a template's own calls and fill-in-the-middle, on the small model in disguise.

The token with which it ends an answer is renamed to close a thought. So it thinks what it would
have answered, and goes on until it would start another turn.
"""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.server.wire import CHAT, CITIES, CITY, MESSAGES, RESPONSES, TEXT, ask, call, user

RENAMED = {
    "<|im_end|>": "</think>",
    "<issue_start>": "<think>",
    "<issue_comment>": "[TOOL_CALLS]",
    "<issue_closed>": "[ARGS]",
    "<jupyter_start>": "<|fim_prefix|>",
    "<jupyter_text>": "<|fim_suffix|>",
    "<jupyter_code>": "<|fim_middle|>",
}
TEMPLATE = """\
{% for tool in tools or [] %}TOOL {{ tool.function.name }}.{% endfor %}{{ motto }}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for call in m.tool_calls or [] %}\
[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}\
{% endfor %}</think>
{% endfor %}<|im_start|>assistant
<think>{% if enable_thinking is false %}</think>{% endif %}"""
QUESTION = "What is the capital of Norway?"
# The model is torn between a word and a new line, which would make an empty thought.
NEW_LINE, CLOSING, END = "198", "2", "1"
SHORT = {"temperature": 0, "logit_bias": {CLOSING: 5, NEW_LINE: -100}}
ASKED = {"model": "", "messages": user(QUESTION), "max_tokens": 200}
FORMAT = {"type": "json_schema", "name": "city", "schema": CITY}


@pytest.fixture(scope="module")
def thinker(start_server, small_model, tmp_path_factory):
    def original(name):
        return Path(hf_hub_download(small_model, name))

    folder = tmp_path_factory.mktemp("disguised") / Path(small_model).name  # Shares its packing.
    folder.mkdir()
    (folder / "model.safetensors").symlink_to(original("model.safetensors"))
    tokenizer = original("tokenizer.json").read_text()
    for old, new in RENAMED.items():
        tokenizer = tokenizer.replace(f'"{old}"', f'"{new}"')
    config = json.loads(original("config.json").read_text()) | {"eos_token_id": 1}
    (folder / "tokenizer.json").write_text(tokenizer)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    with start_server("--threads", 1, model=folder) as running:
        yield running


@pytest.fixture(scope="module")
def thought_out(thinker):
    asked = ASKED | SHORT | {"response_format": {"type": "json_schema", "json_schema": FORMAT}}
    return asked, ask(thinker, CHAT, asked)


def prompt_of(server, **body):
    tokens = ask(server, "/tokenize", body)["tokens"]
    return ask(server, "/detokenize", {"tokens": tokens})["prompt"]


def test_a_thought_is_free_and_apart_from_the_answer(thinker, thought_out):
    asked, reply = thought_out
    message, usage = reply["choices"][0]["message"], reply["usage"]
    assert message["reasoning_content"][0].isalpha() and "think>" not in json.dumps(message)
    assert json.loads(message["content"]) in CITIES
    assert 0 < usage["completion_tokens_details"]["reasoning_tokens"] < usage["completion_tokens"]
    deltas = [
        e["choices"][0]["delta"] for e in call(thinker, CHAT, asked | {"stream": True}).events
    ]
    for name in ("reasoning_content", "content"):
        assert "".join(delta.get(name, "") for delta in deltas) == message[name]


def test_the_other_dialects_carry_the_same_thought(thinker, thought_out):
    message = thought_out[1]["choices"][0]["message"]
    expected = (message["reasoning_content"], message["content"])
    asked = {"model": "", "input": QUESTION, "text": {"format": FORMAT}}
    ask(thinker, RESPONSES, asked | SHORT)
    with thinker.openai() as client, client.responses.stream(**asked, extra_body=SHORT) as stream:
        thought = "".join(e.delta for e in stream if e.type == "response.reasoning_text.delta")
        assert (thought, stream.get_final_response().output_text) == expected
    asked = ASKED | {"thinking": {"type": "adaptive"}, "output_config": {"format": FORMAT}}
    ask(thinker, MESSAGES, asked | SHORT)
    with thinker.anthropic() as client, client.messages.stream(**asked, extra_body=SHORT) as stream:
        thinking, text = stream.get_final_message().content
        assert (thinking.thinking, text.text) == expected


def test_variables_and_past_thoughts_reach_the_template(thinker):
    messages = [*user("?"), {"role": "assistant", "content": "!", "reasoning_content": "Hm."}]
    prompt = prompt_of(thinker, messages=messages, chat_template_kwargs={"motto": "Be quick."})
    assert prompt.startswith("Be quick.") and "<think>Hm.</think>!" in prompt


@pytest.mark.parametrize(
    "off",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"think": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_thinking_can_be_switched_off(thinker, off):
    reply = ask(thinker, CHAT, ASKED | off | {"max_tokens": 3, "min_tokens": 3, "temperature": 0})
    assert reply["choices"][0]["message"].keys() == {"role", "content"}


def test_anthropics_callers_get_no_thought_unless_they_ask(thinker):
    reply = ask(thinker, MESSAGES, ASKED | {"max_tokens": 3, "min_tokens": 3, "temperature": 0})
    assert [block["type"] for block in reply["content"]] == ["text"]


def test_a_call_is_made_in_the_templates_own_control_tokens(thinker):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    choice = ask(thinker, CHAT, ASKED | SHORT | forced | {"logprobs": True})["choices"][0]
    (made,) = choice["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"]) in CITIES
    written = "[TOOL_CALLS]weather[ARGS]" + made["function"]["arguments"]
    assert written in "".join(entry["token"] for entry in choice["logprobs"]["content"])
    prompt = prompt_of(thinker, messages=[*user(QUESTION), choice["message"]], tools=tools)
    assert prompt.startswith("TOOL weather.") and written in prompt


def test_a_suffix_goes_between_the_models_tokens_and_the_end_of_a_file_ends_the_middle(thinker):
    def complete(prompt, **options):
        body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 0, **options}
        return ask(thinker, TEXT, body)["choices"][0]

    spelled_out = complete("<|fim_prefix|>x = <|fim_suffix|>\nprint(x)<|fim_middle|>")
    assert complete("x = ", suffix="\nprint(x)") == spelled_out
    assert complete("x = ", suffix="", logit_bias={"0": 100})["finish_reason"] == "stop"


LONG_THOUGHT = {
    "temperature": 0,
    "logit_bias": dict.fromkeys((NEW_LINE, CLOSING, END), -100),
    "max_tokens": 30,
}


@pytest.mark.parametrize(
    "budget",
    [
        {"thinking_token_budget": 4},
        {"thinking": {"type": "enabled", "budget_tokens": 4}},
        {"reasoning": {"max_tokens": 4}},
    ],
)
def test_a_thought_ends_at_its_budget_and_an_answer_follows(thinker, budget):
    reply = ask(thinker, CHAT, ASKED | LONG_THOUGHT | budget | {"max_tokens": 8})
    message = reply["choices"][0]["message"]
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 4 + 1
    assert message["reasoning_content"] and message["content"]


def test_a_budget_holds_beside_a_schema_in_every_dialect(thinker):
    budgeted = LONG_THOUGHT | {"thinking_token_budget": 4}
    asked = ASKED | budgeted | {"response_format": FORMAT}
    message = ask(thinker, CHAT, asked)["choices"][0]["message"]
    assert json.loads(message["content"]) in CITIES
    deltas = [
        e["choices"][0]["delta"] for e in call(thinker, CHAT, asked | {"stream": True}).events
    ]
    assert "".join(d.get("reasoning_content", "") for d in deltas) == message["reasoning_content"]
    asked = {
        "thinking": {"type": "enabled", "budget_tokens": 4},
        "output_config": {"format": FORMAT},
    }
    thinking, text = ask(thinker, MESSAGES, ASKED | LONG_THOUGHT | asked)["content"]
    assert (thinking["thinking"], text["text"]) == (
        message["reasoning_content"],
        message["content"],
    )
    asked["thinking"]["display"] = "omitted"
    assert ask(thinker, MESSAGES, ASKED | LONG_THOUGHT | asked)["content"] == [
        thinking | {"thinking": ""},
        text,
    ]
    reply = ask(thinker, RESPONSES, budgeted | {"input": QUESTION, "text": {"format": FORMAT}})
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] == 4 + 1


def test_a_stop_in_the_thought_ends_nothing(thinker, thought_out):
    asked, reply = thought_out
    message = reply["choices"][0]["message"]
    stopped = ask(thinker, CHAT, asked | {"stop": message["reasoning_content"][:5]})
    assert stopped["choices"][0]["message"] == message


@pytest.mark.parametrize(
    "thought",
    [
        {"content": "!", "reasoning": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "!"}]},
    ],
)
def test_a_past_thought_is_understood_under_other_names(thinker, thought):
    messages = [*user("?"), {"role": "assistant", **thought}]
    assert "<think>Hm.</think>!" in prompt_of(thinker, messages=messages)
