"""Reads the prompts that `--warm` names."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from firstword.errors import FirstwordError
from firstword.serving.server.bodies import parse_body
from firstword.serving.server.openai.chat import ChatRequest
from firstword.serving.text.chat import Conversation
from firstword.textfile import read_text

_NOT_BLANK = re.compile(r"\S")


def read_warm_file(path: Path) -> list[Conversation]:
    """A .json or .jsonl file holds system prompts or chat requests. Any other is one prompt."""
    text = read_text(path).replace("\r\n", "\n")
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    entries = list(_json_entries(path, text)) if is_json else [text.strip()]
    if not any(entries):
        raise FirstwordError(f"{path} has no prompt in it.")
    conversations = []
    for number, entry in enumerate(entries, 1):
        try:
            body = parse_body(json.dumps(_as_request(entry)).encode(), ChatRequest)
            conversations.append(body.conversation())
        except FirstwordError as error:
            raise FirstwordError(f"{path}, prompt {number}: {error}") from None
    return conversations


def _json_entries(path: Path, text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while start := _NOT_BLANK.search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise FirstwordError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
        except RecursionError:
            raise FirstwordError(f"{path} is nested too deeply.") from None
        if isinstance(value, list) and not any(isinstance(v, dict) and "role" in v for v in value):
            yield from value
        else:
            yield value


def _as_request(entry: Any) -> dict[str, Any]:
    match entry:
        case str():
            return {"messages": [{"role": "system", "content": entry}]}
        case {"messages": _}:
            return dict(entry)
        case {"role": _}:
            return {"messages": [entry]}
        case list():
            return {"messages": entry}
    raise FirstwordError('give a string, or an object with "messages".')
