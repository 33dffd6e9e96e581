import json
from typing import Literal

from pydantic import BaseModel

from tests.server.wire import CHAT, CITIES, CITY, RESPONSES, ask, body_for, kinds, user

TOOL = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
ASKED = {"model": "", "input": "Weather in Oslo?", "temperature": 0}


def test_it_says_what_chat_says(server, client):
    reply = client.responses.create(**ASKED, instructions="Be brief.", max_output_tokens=5)
    messages = [{"role": "system", "content": "Be brief."}, *user(ASKED["input"])]
    chat = ask(server, CHAT, {"messages": messages, "max_tokens": 5, "temperature": 0})
    assert reply.output_text == chat["choices"][0]["message"]["content"]
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.usage.total_tokens == chat["usage"]["total_tokens"]


def test_the_streaming_helper_follows_a_reply_in_a_schema(client):
    class Place(BaseModel):
        city: Literal["Oslo", "Köln"]

    with client.responses.stream(**ASKED, text_format=Place) as stream:
        events, reply = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert kinds(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == reply.output_text
    assert reply.output_parsed.model_dump() in CITIES


def test_a_stream_that_is_cut_short_says_so(client):
    *_, last = client.responses.create(**ASKED, max_output_tokens=2, stream=True)
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")


def test_a_streamed_call_can_be_sent_back_with_its_result(server, client):
    chosen = {"tools": [TOOL], "tool_choice": {"type": "function", "name": "weather"}}
    with client.responses.stream(**ASKED, **chosen) as stream:
        events, (made,) = list(stream), stream.get_final_response().output
    assert kinds(events)[2:] == [
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    assert events[-4].snapshot == made.arguments and json.loads(made.arguments) in CITIES
    assert ask(server, RESPONSES, ASKED | chosen)["output"][0]["arguments"] == made.arguments

    said = {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]}
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "Snow"}
    items = [*user([{"type": "input_text", "text": "Oslo?"}]), said, made.model_dump(), result]
    count = ask(server, RESPONSES, body_for(RESPONSES, items, 0, tools=[TOOL]))["usage"][
        "input_tokens"
    ]
    messages = [
        *user("Oslo?"),
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"function": made.model_dump()}]},
        {"role": "tool", "content": "Snow"},
    ]
    chat = ask(server, CHAT, {"messages": messages, "tools": [{"function": TOOL}], "max_tokens": 1})
    assert chat["usage"]["prompt_tokens_details"]["cached_tokens"] == count - 1


def test_prewarming_reads_the_prompt_and_says_nothing(client):
    asked = {"model": "", "input": "A prompt for later.", "max_output_tokens": 1}
    warmed = client.responses.create(**asked, prompt_cache_options={"prewarm": True})
    assert (warmed.status, warmed.output) == ("completed", [])
    usage = client.responses.create(**asked).usage
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1


def test_a_custom_call_in_a_namespace_streams_its_text_and_is_continued(client):
    text = {"type": "grammar", "syntax": "regex", "definition": 'say "(yes|no)"'}
    tool = {"type": "custom", "name": "speak", "format": text}
    tools = [{"type": "namespace", "name": "voice", "description": "", "tools": [tool]}]
    with client.responses.stream(
        **ASKED, tools=tools, tool_choice={"type": "custom", "name": "speak"}
    ) as stream:
        events, reply = list(stream), stream.get_final_response()
    assert kinds(events)[2:] == [
        *("output_item.added", "custom_tool_call_input.delta", "custom_tool_call_input.done"),
        *("output_item.done", "completed"),
    ]
    (made,) = reply.output
    assert (made.type, made.namespace, made.name) == ("custom_tool_call", "voice", "speak")
    assert made.input in ('say "yes"', 'say "no"')
    assert "".join(e.delta for e in events if e.type.endswith("delta")) == made.input
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "Done"}
    usage = client.responses.create(
        model="", input=[result], tools=tools, previous_response_id=reply.id, max_output_tokens=1
    ).usage
    assert usage.input_tokens_details.cached_tokens >= reply.usage.input_tokens


def test_a_hosted_tool_is_left_out_and_named(server):
    plain = ask(server, RESPONSES, body_for(RESPONSES, tools=[TOOL]))
    reply = ask(server, RESPONSES, body_for(RESPONSES, tools=[TOOL, {"type": "web_search"}]))
    assert (reply["ignored_tools"], "ignored_tools" in plain) == (["web_search"], False)
    assert reply["usage"]["input_tokens"] == plain["usage"]["input_tokens"]


def test_a_stop_is_obeyed(client):
    whole = client.responses.create(**ASKED, max_output_tokens=8).output_text
    stopped = client.responses.create(**ASKED, max_output_tokens=8, extra_body={"stop": " "})
    assert stopped.output_text == whole.partition(" ")[0] != whole
