"""What a request in the Responses dialect comes to, with no server."""

import base64
import json

import pytest

from firstword.errors import InvalidRequest
from firstword.serving.server.bodies import parse_body
from firstword.serving.server.openai.responses.request import ResponsesRequest
from tests.server.wire import user

PATCH = {"type": "custom", "name": "patch"}
FIND = {"type": "function", "name": "find"}
NOTES = {"type": "namespace", "name": "notes", "description": "A diary.", "tools": [FIND, PATCH]}


def parsed(**body):
    return parse_body(json.dumps({"input": "Hi"} | body).encode(), ResponsesRequest)


def messages(*items):
    return parsed(input=items).conversation().messages


def callable_names(choice, tools=(NOTES, {"type": "web_search"})):
    body = parsed(tools=tools, tool_choice=choice)
    return list(body.toolset.constraints(body.tool_choice, parallel=True, answer=None).functions)


def file(data):
    return user([{"type": "input_file", "filename": "a.txt", "file_data": data}])[0]


@pytest.mark.parametrize("kind", ["function_call_output", "custom_tool_call_output"])
@pytest.mark.parametrize(
    ("status", "text"),
    [
        ("completed", "No."),
        (None, "No."),
        ("failed", "Error: No."),
        ("incomplete", "Incomplete: No."),
    ],
)
def test_the_model_is_told_how_a_tool_ended(kind, status, text):
    (result,) = messages({"type": kind, "call_id": "c", "output": "No.", "status": status})
    assert (result["role"], result["content"]) == ("tool", text)


@pytest.mark.parametrize(
    "data", ["S8O2bG4=", "data:text/plain;base64,S8O2bG4=", "data:text/plain,K%C3%B6ln"]
)
def test_a_text_file_is_text(data):
    assert messages(file(data))[0]["content"] == "a.txt\nKöln"


def test_refusals_and_the_calls_of_built_in_tools_are_text():
    said, failed = messages(
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]},
        {"type": "web_search_call", "id": "ws_1", "action": {"query": "fjords"}},
        {"type": "apply_patch_call_output", "status": "failed"},
    )
    assert said["content"].startswith("I cannot.\n") and "fjords" in said["content"]
    assert (said["role"], failed["role"], "failed" in failed["content"]) == (
        "assistant",
        "user",
        True,
    )


def test_past_calls_have_the_names_under_which_their_tools_are_shown():
    call = {"type": "custom_tool_call", "namespace": "notes", "name": "patch", "input": "+a"}
    conversation = parsed(input=[call], tools=[NOTES, FIND]).conversation()
    shown = [tool["function"] for tool in conversation.tools]
    assert [function["name"] for function in shown] == ["notes.find", "notes.patch", "find"]
    assert shown[0]["description"] == "A diary."
    (made,) = conversation.messages[0]["tool_calls"]
    assert made["function"] == {"name": "notes.patch", "arguments": {"input": "+a"}}


def test_tools_that_a_search_found_are_named_and_can_be_called():
    body = parsed(input=[{"type": "tool_search_output", "tools": [NOTES]}])
    assert body.conversation().messages == user("Tools found: notes.find, notes.patch")
    assert list(body.toolset.callees) == ["notes.find", "notes.patch"]


def test_items_add_tools_and_change_options():
    def offer(description):
        return {"type": "additional_tools", "tools": [FIND | {"description": description}]}

    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    body = parsed(
        input=[offer("Old"), *user("Hi"), offer("New"), update], reasoning={"effort": "low"}
    )
    conversation = body.conversation()
    assert [tool["function"]["description"] for tool in conversation.tools] == ["New"]
    assert (conversation.messages, conversation.variables["enable_thinking"]) == (user("Hi"), False)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", ["notes.find", "notes.patch"]),
        (PATCH, ["notes.patch"]),
        (FIND | {"namespace": "notes"}, ["notes.find"]),
        ({"type": "allowed_tools", "tools": [FIND, {"type": "web_search"}]}, ["notes.find"]),
    ],
)
def test_a_choice_finds_tools_in_a_namespace(choice, names):
    assert callable_names(choice) == names


@pytest.mark.parametrize(
    ("choice", "tools"),
    [
        ({"type": "web_search"}, [FIND, {"type": "web_search"}]),
        ("required", [{"type": "web_search"}]),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "mcp"}]}, [FIND]),
    ],
)
def test_a_built_in_tool_cannot_be_forced(choice, tools):
    with pytest.raises(InvalidRequest, match="Built-in tools are not supported"):
        callable_names(choice, tools)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"input": [file(base64.b64encode(b"%PDF-1.4").decode())]}, "input_file"),
        ({"input": [file("/9j/4AAQ")]}, "input_file"),
        ({"input": user([{"type": "input_file", "file_id": "f"}])}, "file_id"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
        ({"input": [{"type": "computer_call_output"}]}, "computer_call_output"),
        ({"input": []}, "empty"),
        ({"tools": [{"name": "find"}]}, "type"),
        ({"tools": [{"type": ["function"]}]}, "type"),
        ({"tools": [NOTES, NOTES]}, "Two tools"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"n": 2}, "n is not supported"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(body, named):
    with pytest.raises(InvalidRequest, match=named):
        parsed(**body).conversation()
