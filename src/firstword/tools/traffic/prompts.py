"""The user's own prompts: OpenAI requests, ShareGPT, a table, or one prompt to a line."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from firstword.errors import FirstwordError
from firstword.records.codec import ShapeError
from firstword.textfile import read_text
from firstword.tools.traffic.cells import read_count, read_setting
from firstword.tools.traffic.rows import (
    NoHeaderError,
    Row,
    RowReader,
    first_of,
    plain_keys,
    plain_name,
)
from firstword.tools.traffic.workload import (
    Passage,
    PlannedConversation,
    PlannedMessage,
    Turn,
    Workload,
    system,
    user,
)

DEFAULT_OUTPUT_TOKENS = 256

PROMPT_NAMES = ("prompt", "prompts", "question", "instruction", "input", "text", "query", "message")
SYSTEM_NAMES = ("system", "systemprompt", "instructions")
_LIMIT_NAMES = ("maxcompletiontokens", "maxtokens", "maxoutputtokens", "outputtokens")
DIALOGUE_NAMES = ("conversations", "conversation", "turns")
_SETTINGS = ("temperature", "top_p", "frequency_penalty", "presence_penalty")
_JSON_OPTIONS = (
    "tools tool_choice parallel_tool_calls response_format stop seed reasoning_effort "
    "chat_template_kwargs"
)
_MESSAGE_FIELDS = ("name", "tool_calls", "tool_call_id")
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    "tool": "tool",
}


def read_prompts(path: Path, *, skip_bad_rows: bool = False, salted: bool = True) -> Workload:
    is_table = bool({".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes})
    reader = RowReader(
        path,
        lambda row: is_table and first_of(row, PROMPT_NAMES) is not None,
        f"a column named {', '.join(PROMPT_NAMES)}. Name a file .txt for one prompt to a line",
        skip_bad_rows,
    )
    try:
        found = list(reader.map(lambda row: _conversation(row, reader.delimiter is None)))
    except NoHeaderError:
        if is_table:
            raise
        if path.suffix.lower() in (".json", ".jsonl"):
            raise FirstwordError(f"{path}, line 1: this is not JSON.") from None
        lines = filter(None, map(str.strip, read_text(path).split("\n")))
        found = [PlannedConversation.of(user(line), output=DEFAULT_OUTPUT_TOKENS) for line in lines]
    if not found:
        raise FirstwordError(f"{path} holds no prompts.")

    def conversations() -> Iterator[PlannedConversation]:
        for lap in itertools.count():
            yield from (_salted(each, lap) if salted else each for each in found)

    return Workload(
        name=path.name,
        conversations=conversations,
        sized=False,
        forces_output=False,
        requests=sum(len(conversation.turns) for conversation in found),
        notes=reader.notes,
    )


def _salted(conversation: PlannedConversation, lap: int) -> PlannedConversation:
    """Salts the prompt, so that only its system prompt hits the cache when the file repeats."""
    first, *later = conversation.turns
    messages = list(first.messages)
    for index, message in enumerate(messages):
        if index == 0 or message.role != "system":
            tag = Passage("system" if message.role == "system" else f"lap {lap}")
            messages[index] = replace(message, parts=(tag, *message.parts))
        if message.role != "system":
            break
    return replace(conversation, turns=(replace(first, messages=tuple(messages)), *later))


def _conversation(row: Row, from_json: bool) -> PlannedConversation:
    if isinstance(row.get("body"), dict):  # A line of OpenAI's batch format.
        row = plain_keys(row["body"])
    row = {name: value for name, value in row.items() if value not in (None, "", [])}
    limit = first_of(row, _LIMIT_NAMES)
    output_tokens = max(1, read_count("max_tokens", row[limit])) if limit else DEFAULT_OUTPUT_TOKENS
    opening = [system(_text(row[name]))] if (name := first_of(row, SYSTEM_NAMES)) else []
    if name := first_of(row, DIALOGUE_NAMES):
        given = _messages(name, row[name])
        opening += [message for message in given if message.role == "system"]
        turns = [[message] for message in given if message.role == "user"]
    elif name := first_of(row, ("messages", *PROMPT_NAMES)):
        is_list = name == "messages" or isinstance(row[name], list)
        given = _messages(name, row[name]) if is_list else [user(_text(row[name]))]
        if name == "instruction" and "input" in row:
            given.append(user(*given.pop().parts, "\n\n" + _text(row["input"])))
        while given and given[-1].role == "assistant":  # The server will generate these.
            given.pop()
        turns = [given] if given else []
    else:
        raise ShapeError(
            'it has no "messages", "conversations" or "prompt"' if from_json else "it has no prompt"
        )
    if not (turns and all(any(any(each.parts) for each in turn) for turn in turns)):
        raise ShapeError("a user's message is missing or empty")
    turns[0][:0] = opening
    planned = tuple(Turn(tuple(messages), output_tokens) for messages in turns)
    return PlannedConversation("", planned, _options(row, from_json))


def _options(row: Row, from_json: bool) -> dict[str, Any]:
    names = (*_SETTINGS, *(_JSON_OPTIONS.split() if from_json else ()))
    options = {name: row[key] for name in names if (key := plain_name(name)) in row}
    _check_functions("tools", options.get("tools", []))
    settings = {name: read_setting(name, options[name]) for name in _SETTINGS if name in options}
    return options | settings


def _messages(name: str, items: object) -> list[PlannedMessage]:
    if not isinstance(items, list):
        raise ShapeError(f'"{name}" is {items!r:.40}, not a list')
    return [user(item) if isinstance(item, str) else _message(item) for item in items]


def _message(item: object) -> PlannedMessage:
    if not isinstance(item, dict):
        raise ShapeError(f"the message {item!r:.40} is not an object")
    row = plain_keys(item)
    role = row.get("role", row.get("from"))
    if (known := ROLES.get(str(role).strip().lower())) is None:
        raise ShapeError(f"a message's role is {role!r:.40}, not system, user, assistant or tool")
    fields = {name: item[name] for name in _MESSAGE_FIELDS if item.get(name)}
    _check_functions("tool_calls", fields.get("tool_calls", []))
    content = first_of(row, ("content", "value", "text"))
    if content is None and "tool_calls" not in fields:
        raise ShapeError('a message has no "content"')
    return PlannedMessage(known, (_text(row[content] or "" if content else ""),), fields)


def _check_functions(name: str, items: Any) -> None:
    try:
        named = all(isinstance(item["function"]["name"], str) for item in items)
    except (TypeError, KeyError):
        named = False
    if not named:
        raise ShapeError(f'"{name}" is not a list of functions in the shape of a chat request')


def _text(content: Any) -> str:
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise ShapeError("a message has a part that is not text")
        return "".join(_text(part["text"]) for part in content)
    if not isinstance(content, str):
        raise ShapeError(f"{content!r:.40} is not text")
    return content.encode(errors="replace").decode()  # JSON can spell half a surrogate pair.
