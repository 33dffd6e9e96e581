"""Finds where a prompt parted from a recent one that it nearly repeats, and the likely cause.

A hint gives a place in the caller's own prompt and a cause. It quotes neither prompt.
"""

import json
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from enum import StrEnum

from firstword.serving.engine.job import ReplySummary
from firstword.serving.text.chat import Conversation

_REMEMBERED_PROMPTS = 128
_REMEMBERED_CHARACTERS = 4_000_000
_LEAST_UNCACHED_TOKENS = 24
_LEAST_LOST_CHARACTERS = 100

_PHRASE = re.compile(r"[^\n.,;{}]{12,}")
_CLOCK = re.compile(
    r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?|\d{4}-\d\d-\d\d|\d{1,2}[./]\d{1,2}[./]\d{2,4}|\b1\d{9}(?:\d{3})?\b"
    r"|\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b"
    r"|(?:\d{1,2} )?\b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.? \d{1,4}"
)
_ID = re.compile(r"(?=[\w-]*\d)[\w-]{4,}")


class Cause(StrEnum):
    CLOCK = "clock"
    ID = "id"
    REORDERED_TOOLS = "reordered_tools"
    CHANGED_TOOLS = "changed_tools"
    TRIMMED_HISTORY = "trimmed_history"
    EVICTION = "eviction"
    EDIT = "edit"


_ADVICE = {
    Cause.CLOCK: "A date or time differs here. Move it after the text that stays the same.",
    Cause.ID: "An id or number differs here. Move it after the text that stays the same.",
    Cause.REORDERED_TOOLS: "The same tools came in another order. Send them in a fixed one.",
    Cause.CHANGED_TOOLS: "The tools differ, and all after them is read again. Keep them fixed.",
    Cause.TRIMMED_HISTORY: "Earlier messages were dropped. Trim seldom, and many at a time.",
    Cause.EVICTION: "This was read before, and evicted since. Raise --cache-memory.",
    Cause.EDIT: "The text differs here. Put what changes after what stays the same.",
}


@dataclass(frozen=True, slots=True)
class Miss:
    cause: Cause
    message: int | None  # Its index. None if the match broke in the tools.
    character: int
    advice: str


@dataclass(frozen=True, slots=True)
class _Seen:
    scope: Hashable
    parts: list[str]  # The tools, then each message.
    roles: list[str]
    tools: list[str]  # In a canonical form and order.
    phrases: frozenset[int]
    characters: int
    read_s: float


class MissFinder:
    def __init__(self) -> None:
        self._recent: deque[_Seen] = deque(maxlen=_REMEMBERED_PROMPTS)

    def explain(
        self, scope: Hashable, conversation: Conversation, summary: ReplySummary, arrival_s: float
    ) -> Miss | None:
        """Compares it with the prompts of its scope that were read before it came. Keeps it."""
        new = _see(scope, conversation, arrival_s + (summary.timings.ttft_ms or 0) / 1000)
        earlier = [old for old in self._recent if old.scope == scope and old.read_s <= arrival_s]
        self._recent.appendleft(new)
        while sum(seen.characters for seen in self._recent) > _REMEMBERED_CHARACTERS:
            self._recent.pop()
        if not earlier or summary.prompt_tokens - summary.cached_tokens < _LEAST_UNCACHED_TOKENS:
            return None
        old = max(earlier, key=lambda old: len(old.phrases & new.phrases))
        return _eviction(old, new, summary) or _difference(old, new)


def _see(scope: Hashable, conversation: Conversation, read_s: float) -> _Seen:
    messages = conversation.without_billing_line().messages
    parts = [json.dumps(conversation.tools) if conversation.tools else ""]
    for message in messages:
        calls = message.get("tool_calls")
        parts.append(str(message.get("content") or "") + (json.dumps(calls) if calls else ""))
    return _Seen(
        scope,
        parts,
        ["tools", *(message["role"] for message in messages)],
        sorted(json.dumps(tool, sort_keys=True) for tool in conversation.tools),
        frozenset(hash(phrase) for part in parts for phrase in _PHRASE.findall(part)),
        sum(map(len, parts)),
        read_s,
    )


def _break(old: _Seen, new: _Seen) -> tuple[int, int]:
    """The first part and character of `new` that `old` lacks."""
    for index, (before, now) in enumerate(zip(old.parts, new.parts, strict=False)):
        if old.roles[index] != new.roles[index]:
            return index, 0
        if before != now:
            ends = range(1, min(len(before), len(now)) + 1)
            return index, bisect_left(ends, True, key=lambda end: before[:end] != now[:end])
    return min(len(old.parts), len(new.parts)), 0


def _eviction(old: _Seen, new: _Seen, summary: ReplySummary) -> Miss | None:
    """The place is an estimate: it takes tokens to be of equal length, which they are not."""
    index, character = _break(old, new)
    matching = sum(map(len, new.parts[:index])) + character
    cached = new.characters * summary.cached_tokens // summary.prompt_tokens
    if matching < 2 * cached + _LEAST_LOST_CHARACTERS:
        return None
    for index, part in enumerate(new.parts):
        if cached < len(part):
            return _miss(Cause.EVICTION, index, cached)
        cached -= len(part)
    return None


def _difference(old: _Seen, new: _Seen) -> Miss | None:
    index, character = _break(old, new)
    if index >= min(len(old.parts), len(new.parts)):
        return None
    rest = [new.parts[index][character:], *new.parts[index + 1 :]]
    lost = sum(len(p) for part in rest for p in _PHRASE.findall(part) if hash(p) in old.phrases)
    if lost < _LEAST_LOST_CHARACTERS:
        return None
    return _miss(_cause(old, new, index, character), index, character)


def _cause(old: _Seen, new: _Seen, index: int, character: int) -> Cause:
    if index == 0:
        return Cause.REORDERED_TOOLS if old.tools == new.tools else Cause.CHANGED_TOOLS
    if new.parts[index] in old.parts[index + 1 :]:
        return Cause.TRIMMED_HISTORY
    near = max(0, character - 40), character + 40
    for cause, pattern in ((Cause.CLOCK, _CLOCK), (Cause.ID, _ID)):
        found = [m for seen in (old, new) for m in pattern.finditer(seen.parts[index], *near)]
        if any(match.start() <= character < match.end() for match in found):
            return cause
    return Cause.EDIT


def _miss(cause: Cause, index: int, character: int) -> Miss:
    return Miss(cause, index - 1 if index else None, character, _ADVICE[cause])
