"""The small model's template knows no tools, so these go through the generic prompt."""

import json

import pytest

from tests.server.watching import newly_read, wait_until_idle
from tests.server.wire import CHAT, CITIES, CITY, ask, call, user

WEATHER = {"name": "weather", "description": "Looks outside.", "parameters": CITY, "strict": True}
TOOLS = [{"type": "function", "function": f} for f in (WEATHER, {"name": "clock", "strict": True})]
ASKED = {"model": "", "messages": user("Weather in Oslo?"), "tools": TOOLS, "temperature": 0}


def named(name):
    return {"type": "function", "function": {"name": name}}


def answer(server, **options):
    return ask(server, CHAT, ASKED | {"max_tokens": 100} | options)["choices"][0]


def calls_of(choice):
    functions = [each["function"] for each in choice["message"].get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def bias(server, text, strength):
    return dict.fromkeys(map(str, ask(server, "/tokenize", {"prompt": text})["tokens"]), strength)


def test_a_required_call_is_made_with_arguments_that_fit(server):
    choice = answer(server, tool_choice="required", parallel_tool_calls=False)
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert calls_of(choice) in ([("clock", {})], *([("weather", city)] for city in CITIES))


@pytest.mark.parametrize(
    "choice",
    [
        named("clock"),
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("clock")]}},
    ],
)
def test_the_chosen_tool_is_called_though_another_fits_better(server, choice):
    assert calls_of(answer(server, tool_choice=choice, parallel_tool_calls=False)) == [
        ("clock", {})
    ]


@pytest.mark.parametrize(("choice", "is_call"), [("auto", True), ("none", False)])
def test_a_model_that_starts_a_call_may_finish_it_only_if_allowed(server, choice, is_call):
    example = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    turn = [*user("Time?"), {"role": "assistant", "content": None, "tool_calls": [example]}]
    options = {"tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 30}
    found = answer(server, messages=[*turn, *turn, *user("Time?")], **options)
    assert bool(calls_of(found)) == is_call
    assert "<tool_call>" not in (found["message"]["content"] or "")


def test_parallel_calls_come_only_if_allowed_and_each_delta_has_its_index(server):
    eager = {"tool_choice": "required", "logit_bias": bias(server, "<|im_end|>", -100)}
    assert len(calls_of(answer(server, parallel_tool_calls=False, **eager))) == 1
    chunks = call(server, CHAT, ASKED | eager | {"stream": True, "max_tokens": 64}).events
    assert chunks[0]["choices"][0]["delta"]["tool_calls"][0]["function"]["name"]
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    deltas = [d for chunk in chunks for d in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert all(isinstance(delta["function"]["arguments"], str) for delta in deltas)
    ids = {delta["index"]: delta["id"] for delta in deltas if "id" in delta}
    assert {delta["index"] for delta in deltas} == ids.keys() >= {0, 1}
    assert len(set(ids.values())) == len(ids)


def test_the_streaming_helper_parses_a_call_and_its_result_can_follow(server, client):
    with client.chat.completions.stream(**ASKED, tool_choice=named("weather")) as stream:
        message = stream.get_final_completion().choices[0].message
    (made,) = message.tool_calls
    assert made.function.parsed_arguments in CITIES
    wait_until_idle(server)
    result = {"role": "tool", "tool_call_id": made.id, "content": "Snow"}
    messages = [*ASKED["messages"], message.model_dump(), result]
    tokens = ask(server, "/tokenize", {"messages": messages, "tools": TOOLS})["tokens"]
    prompt = ask(server, "/detokenize", {"tokens": tokens})["prompt"]
    assert made.function.arguments in prompt and "Snow" in prompt
    assert newly_read(ask(server, CHAT, ASKED | {"messages": messages, "max_tokens": 1})) < 16


def test_an_optional_argument_may_follow_one_that_is_listed_after_it(server):
    def read(name, start, end):
        arguments = json.dumps({"path": name, "start_line": start, "end_line": end})
        made = {
            "id": name,
            "type": "function",
            "function": {"name": "read", "arguments": arguments},
        }
        return [
            *user(f"Read {name} from line {start} to line {end}."),
            {"role": "assistant", "content": None, "tool_calls": [made]},
            {"role": "tool", "content": "ok", "tool_call_id": name},
            {"role": "assistant", "content": "Done."},
        ]

    line, path = {"type": "integer"}, {"type": "string"}
    schema = {"properties": {"end_line": line, "path": path, "start_line": line}}
    function = {"name": "read", "parameters": {"type": "object", **schema, "required": ["path"]}}
    found = answer(
        server,
        messages=[*read("b.txt", 1, 5), *read("c.txt", 3, 8), read("a.txt", 10, 20)[0]],
        tools=[{"type": "function", "function": function}],
        tool_choice=named("read"),
    )
    assert calls_of(found)[0] == ("read", {"path": "a.txt", "start_line": 10, "end_line": 20})
