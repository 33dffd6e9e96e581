"""Rearranges a conversation for a template that would refuse, drop or misattribute a part of it.

A bridge changes only the messages that need it, by what comes before them. So a conversation's
prompt starts as it did a turn ago, and stays cached.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import Flag, auto
from itertools import groupby
from operator import itemgetter

from firstword.serving.text.calls import CallSyntax
from firstword.serving.text.messages import (
    Message,
    merged,
    results_in_words,
    with_calls_in_words,
    with_one_call_each,
    with_result_after_each_call,
    with_text_apart_from_calls,
)


class Bridge(Flag):
    EMPTY_TOOL_LIST = auto()  # The template loops over the tools, even if there are none.
    TOOLS_IN_WORDS = auto()  # It does not list them.
    CALLS_IN_CONTENT = auto()
    CALLS_IN_WORDS = auto()  # Likewise, and their results are the user's.
    ONE_CALL_EACH = auto()
    RESULT_AFTER_EACH_CALL = auto()  # The template names a result after the latest call.
    REASONING_BEFORE_CALLS = auto()  # It is put there once the template has run, as is the next.
    TEXT_BEFORE_CALLS = auto()  # In their turn.
    TEXT_APART_FROM_CALLS = auto()  # In a turn of its own.
    STRAY_RESULTS_AS_USER = auto()  # Those that follow no call.
    MERGE_SYSTEMS = auto()
    MERGE_USERS = auto()
    MERGE_ASSISTANTS = auto()
    MERGE_TEXT_INTO_CALLS = auto()
    SYSTEM_AS_USER = auto()
    LONE_SYSTEM_AS_USER = auto()
    LATE_SYSTEM_AS_USER = auto()
    SYSTEM_IN_LAST_USER = auto()  # The template puts it there, but only if the user spoke last.
    USER_BEFORE_GREETING = auto()  # An empty turn, as are the next three.
    USER_BEFORE_FIRST_CALL = auto()
    ASSISTANT_AFTER_RESULT = auto()
    ASSISTANT_AFTER_CALL = auto()
    SPACE_FOR_EMPTY_REPLY = auto()


_RECAST = "recast"  # The role of a system message, until it has joined the user's words beside it.
_TAKING_TURNS = (
    Bridge.MERGE_SYSTEMS
    | Bridge.MERGE_USERS
    | Bridge.MERGE_ASSISTANTS
    | Bridge.MERGE_TEXT_INTO_CALLS
    | Bridge.LATE_SYSTEM_AS_USER
    | Bridge.USER_BEFORE_GREETING
    | Bridge.USER_BEFORE_FIRST_CALL
)
STRICTEST = (
    _TAKING_TURNS,
    Bridge.TOOLS_IN_WORDS | Bridge.EMPTY_TOOL_LIST,  # It may fail on a schema that is new to it.
    _TAKING_TURNS | Bridge.SYSTEM_AS_USER,
    _TAKING_TURNS | Bridge.SYSTEM_AS_USER | Bridge.CALLS_IN_WORDS,
)
# By the kinds of two neighbours: the bridge that makes one message of them.
_MERGES = {
    ("system", "system"): Bridge.MERGE_SYSTEMS,
    ("user", "user"): Bridge.MERGE_USERS,
    **dict.fromkeys([("user", _RECAST), (_RECAST, "user"), (_RECAST, _RECAST)], ~Bridge(0)),
    ("assistant", "assistant"): Bridge.MERGE_ASSISTANTS,
    ("assistant", "call"): Bridge.MERGE_TEXT_INTO_CALLS,
}
# Likewise: the bridge that puts an empty turn between them, and whose that is.
_EMPTY_TURNS = {
    ("start", "assistant"): (Bridge.USER_BEFORE_GREETING, "user"),
    ("start", "call"): (Bridge.USER_BEFORE_FIRST_CALL, "user"),
    ("tool", "user"): (Bridge.ASSISTANT_AFTER_RESULT, "assistant"),
    ("call", "user"): (Bridge.ASSISTANT_AFTER_CALL, "assistant"),
}


def bridged(messages: Iterable[Message], bridges: Bridge, syntax: CallSyntax) -> list[Message]:
    if Bridge.CALLS_IN_WORDS in bridges:
        messages = with_calls_in_words(messages, syntax)
    messages = _with_empty_turns(_merged(_recast(list(messages), bridges), bridges), bridges)
    if Bridge.ONE_CALL_EACH in bridges:
        messages = with_one_call_each(messages)
    if Bridge.RESULT_AFTER_EACH_CALL in bridges:
        messages = with_result_after_each_call(messages)
    if Bridge.TEXT_APART_FROM_CALLS in bridges:
        messages = with_text_apart_from_calls(messages)
    if Bridge.SPACE_FOR_EMPTY_REPLY in bridges:
        messages = (
            {**m, "content": m["content"] or " "} if _kind(m) == "assistant" else m
            for m in messages
        )
    turns = list(messages)
    return _with_system_in_last_user(turns) if Bridge.SYSTEM_IN_LAST_USER in bridges else turns


def _kind(message: Message) -> str:
    return "call" if message.get("tool_calls") else str(message["role"])


def _recast(messages: Sequence[Message], bridges: Bridge) -> Iterator[Message]:
    """Gives the user what no other role can say at its place."""
    previous: Message | None = None
    for role, group in groupby(messages, itemgetter("role")):
        run = list(group)
        if role == "system":
            bridge = Bridge.LATE_SYSTEM_AS_USER if previous else Bridge.SYSTEM_AS_USER
            if len(run) == len(messages):
                bridge |= Bridge.LONE_SYSTEM_AS_USER
            if bridge & bridges:
                run = [{**message, "role": _RECAST} for message in run]
        elif role == "tool" and Bridge.STRAY_RESULTS_AS_USER in bridges:
            run = run if previous and _kind(previous) == "call" else [results_in_words(run)]
        yield from run
        previous = run[-1]


def _merged(messages: Iterable[Message], bridges: Bridge) -> Iterator[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        if runs and _MERGES.get((_kind(runs[-1][-1]), _kind(message)), Bridge(0)) & bridges:
            runs[-1].append(message)
        else:
            runs.append([message])
    for run in runs:
        whole = merged(run) if run[1:] else run[0]
        yield {**whole, "role": "user"} if whole["role"] == _RECAST else whole


def _with_empty_turns(messages: Iterable[Message], bridges: Bridge) -> Iterator[Message]:
    previous = "start"
    for message in messages:
        bridge, role = _EMPTY_TURNS.get((previous, kind := _kind(message)), (Bridge(0), ""))
        if bridge & bridges:
            yield {"role": role, "content": ""}
        yield message
        if (previous, kind) != ("start", "system"):
            previous = kind


def _with_system_in_last_user(turns: list[Message]) -> list[Message]:
    users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not users or turns[0]["role"] != "system" or turns[-1]["role"] == "user":
        return turns
    last = users[-1]
    return [*turns[1:last], merged([turns[0], turns[last]]), *turns[last + 1 :]]
