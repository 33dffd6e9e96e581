"""Messages as chat templates take them, and other ways to write the same."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from pydantic_core import from_json

from firstword.serving.text.calls import CallSyntax

Message = Mapping[str, Any]  # As templates know it: a role, text content, perhaps tool calls.
Tool = Mapping[str, Any]

_TOOLS_PROMPT = """\
You can call these functions:
{functions}

To call one, write its name and its arguments like this, and wait for the result:
{example}
If you need none of them, just answer."""


def past_call(identifier: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Templates take arguments as an object. Those that are not JSON stay as they were written."""
    parsed: Any = arguments or {}
    if isinstance(parsed, str):
        try:
            parsed = from_json(parsed)
        except ValueError:
            parsed = arguments
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": parsed}}


def assistant_message(
    text: str, reasoning: str = "", calls: Sequence[dict[str, Any]] = ()
) -> dict[str, Any]:
    """Templates ask whether a key is there, so an empty one is left out."""
    extras = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": text} | {k: v for k, v in extras.items() if v}


def with_tools_in_words(
    messages: Sequence[Message], tools: Sequence[Tool], syntax: CallSyntax
) -> Sequence[Message]:
    """The system prompt lists the tools, and teaches how to call them."""
    if not tools:
        return messages
    fields = syntax.fields
    arguments = fields.write({"PARAMETER": "VALUE"}) if fields else '{"PARAMETER": VALUE}'
    instructions = _TOOLS_PROMPT.format(
        functions="\n".join(_json(tool.get("function", tool)) for tool in tools),
        example=syntax.write("NAME", arguments),
    )
    own = [message["content"] for message in messages[:1] if message["role"] == "system"]
    return [{"role": "system", "content": joined(*own, instructions)}, *messages[len(own) :]]


def with_calls_in_content(messages: Iterable[Message], syntax: CallSyntax) -> Iterator[Message]:
    for message in messages:
        if calls := message.get("tool_calls"):
            text = syntax.write_text(message["content"])
            text += syntax.write_calls(call["function"] for call in calls)
            message = assistant_message(text, message.get("reasoning_content", ""))
        yield message


def with_calls_in_words(messages: Iterable[Message], syntax: CallSyntax) -> Iterator[Message]:
    """Calls go in the assistant's text, and results in the user's."""
    for role, run in groupby(messages, itemgetter("role")):
        if role == "tool":
            yield results_in_words(run)
        else:
            yield from with_calls_in_content(run, syntax)


def with_arguments_as_objects(messages: Iterable[Message]) -> Iterator[Message]:
    """For a syntax that has no way to write any others, such as those that were cut short."""

    def as_object(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(arguments := call["function"]["arguments"], Mapping):
            return call
        return {**call, "function": {**call["function"], "arguments": {"arguments": arguments}}}

    for message in messages:
        calls = message.get("tool_calls")
        yield {**message, "tool_calls": list(map(as_object, calls))} if calls else message


def results_in_words(results: Iterable[Message]) -> Message:
    texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    return {"role": "user", "content": "\n".join(texts)}


def with_short_ids(messages: Iterable[Message]) -> Iterator[Message]:
    def short(identifier: str) -> str:
        return hashlib.sha256(identifier.encode()).hexdigest()[:9]

    for message in messages:
        if calls := message.get("tool_calls"):
            yield {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in calls]}
        elif "tool_call_id" in message:
            yield {**message, "tool_call_id": short(message["tool_call_id"])}
        else:
            yield message


def with_one_call_each(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if calls := message.get("tool_calls"):
            yield {**message, "tool_calls": calls[:1]}
            yield from (assistant_message("", calls=[call]) for call in calls[1:])
        else:
            yield message


def with_result_after_each_call(messages: Iterable[Message]) -> list[Message]:
    """For messages of one call each."""
    rows: list[list[Message]] = []
    unanswered: dict[str, list[Message]] = {}  # By the call's id.
    for message in messages:
        if message.get("tool_call_id") in unanswered:
            unanswered.pop(message["tool_call_id"]).append(message)
            continue
        rows.append([message])
        if calls := message.get("tool_calls"):
            unanswered[calls[0]["id"]] = rows[-1]
        else:
            unanswered.clear()
    return [message for row in rows for message in row]


def with_text_apart_from_calls(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            yield assistant_message(message["content"])
            message = {**message, "content": ""}
        yield message


def merged(messages: Sequence[Message]) -> Message:
    """One message, in the role of the last, with all that they hold."""
    whole = {**messages[-1], "content": joined(*(message["content"] for message in messages))}
    if whole["role"] == "assistant":
        reasoning = joined(*(message.get("reasoning_content", "") for message in messages))
        calls = [call for message in messages for call in message.get("tool_calls") or ()]
        whole |= assistant_message(whole["content"], reasoning, calls)
    return whole


def joined(*texts: str, by: str = "\n\n") -> str:
    return by.join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
