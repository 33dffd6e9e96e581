"""Messages as chat templates take them, and rewrites for templates that are stricter."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from firstword.serving.text.calls import GENERIC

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


def with_tools_in_words(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Tools go in the system prompt, calls in the assistant's text and results in the user's."""
    rewritten: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous and previous["role"] == "tool":
                text = f"{rewritten.pop()['content']}\n{text}"
            message = {"role": "user", "content": text}
        elif calls := message.get("tool_calls"):
            functions = (call["function"] for call in calls)
            lines = [GENERIC.write(f["name"], _json(f["arguments"])) for f in functions]
            message = {"role": "assistant", "content": _joined(message["content"], *lines, by="\n")}
        rewritten.append(message)
    if not tools:
        return rewritten
    instructions = _TOOLS_PROMPT.format(
        functions="\n".join(_json(tool.get("function", tool)) for tool in tools),
        example=GENERIC.write("NAME", '{"PARAMETER": VALUE}'),
    )
    own = rewritten.pop(0)["content"] if rewritten and rewritten[0]["role"] == "system" else ""
    return [{"role": "system", "content": _joined(own, instructions)}, *rewritten]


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
            yield from ({**message, "tool_calls": [call]} for call in calls)
        else:
            yield message


def taking_turns(messages: Iterable[Message], *, system: bool) -> list[Message]:
    """The user speaks first, and nobody twice running. `system` is whether one such may lead."""
    turns: list[Message] = []
    for message in messages:
        role = message["role"]
        if role == "system" and not (system and all(turn["role"] == role for turn in turns)):
            role = "user"
        if role == "assistant" and all(turn["role"] == "system" for turn in turns):
            turns.append({"role": "user", "content": ""})
        if turns and turns[-1]["role"] == role != "tool" and "tool_calls" not in turns[-1]:
            message = {**message, "content": _joined(turns.pop()["content"], message["content"])}
        turns.append({**message, "role": role})
    return turns


def _joined(*texts: str, by: str = "\n\n") -> str:
    return by.join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
