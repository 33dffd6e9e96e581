"""Two turns with a tool, in the shapes that real clients send. Only `tool_choice` is forced."""

from tests.server.wire import CITY, RESPONSES, answered, ask, open_socket, user

WEATHER = {"type": "function", "name": "weather", "description": "Today's.", "parameters": CITY}
CALL = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
SPEAK = {"max_output_tokens": 2, "temperature": 0, "logit_bias": {"30": 100}}  # A full stop.


def typed(text):
    return [{"type": "input_text", "text": text}]


def result_of(call):
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Snow"}


def continues(later, earlier):
    cached = later["usage"]["input_tokens_details"]["cached_tokens"]
    return later["usage"]["input_tokens"] > cached >= earlier["usage"]["input_tokens"]


def test_codex_warms_up_with_nothing_and_offers_its_tools_as_an_item(server):
    usual = {
        "stream": True,
        "store": False,
        "reasoning": {"effort": "low", "context": "all_turns"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "prompt_cache_key": "a thread",
        "client_metadata": {"turn_id": ""},
    }
    script = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [{"type": "custom", "name": "exec", "format": script}, WEATHER]
    offer = {"type": "namespace", "name": "functions", "description": "", "tools": tools}
    opening = [
        {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": [offer]},
        {"type": "message", "id": "msg_1", "role": "developer", "content": typed("Be brief.")},
        {"type": "message", "id": "msg_2", "role": "user", "content": typed("Oslo?")},
    ]
    forced = CALL | {"tool_choice": {"type": "function", "name": "weather"}}
    with open_socket(server) as socket:
        warm = answered(socket, **usual, input=[], generate=False)
        first = answered(socket, **usual, **forced, input=opening, previous_response_id=warm["id"])
        (call,) = first["output"]
        second = answered(
            socket, **usual, **SPEAK, input=[result_of(call)], previous_response_id=first["id"]
        )
    assert (call["namespace"], call["name"]) == ("functions", "weather")
    assert continues(second, first)


def test_the_ai_sdk_refers_to_earlier_items(server):
    history = user(typed("Is there snow in Köln?"))
    first = ask(server, RESPONSES, {"input": history, "tools": [WEATHER], **CALL})
    (call,) = first["output"]
    history += [{"type": "item_reference", "id": call["id"]}, result_of(call)]
    second = ask(server, RESPONSES, {"input": history, "tools": [WEATHER], **SPEAK})
    history += [{"type": "item_reference", "id": second["output"][0]["id"]}, *user(typed("Thanks"))]
    third = ask(server, RESPONSES, {"input": history, "tools": [WEATHER], **SPEAK})
    assert continues(second, first) and continues(third, second)


def test_livekit_repeats_the_output_that_it_continues_and_the_model_reads_it_once(server):
    tools = [WEATHER | {"strict": True}]
    with open_socket(server) as socket:

        def both_ways(previous, repeated, new):
            asked = {"tools": tools, "previous_response_id": previous["id"], **SPEAK}
            replies = [answered(socket, input=i, **asked) for i in ([new], [repeated, new])]
            assert len({reply["usage"]["input_tokens"] for reply in replies}) == 1
            return replies[1]

        first = answered(socket, input=user("Oslo?"), tools=tools, **CALL)
        call = {name: first["output"][0][name] for name in ("type", "call_id", "name", "arguments")}
        second = both_ways(first, call, result_of(call))
        said = {"role": "assistant", "content": second["output"][0]["content"][0]["text"]}
        assert continues(both_ways(second, said, *user("Thanks")), second)


def test_pipecat_continues_an_unstored_response_on_another_lane(server):
    usual = {"store": False, "tools": [WEATHER | {"strict": None}]}
    with open_socket(server) as socket:
        first = answered(socket, **usual, **CALL, stream_id="lane-0", input=user("Snow?"))
        more = {"input": [result_of(first["output"][0])], "previous_response_id": first["id"]}
        assert continues(answered(socket, **usual, **SPEAK, stream_id="lane-1", **more), first)
