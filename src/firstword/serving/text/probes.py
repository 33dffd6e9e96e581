"""Finds a template's call syntax and the bridges that it needs, by rendering small conversations.

A conversation's shape is a letter for each message: `s`ystem, `u`ser, `a`ssistant, a `c`all, `t`ext
beside a call, two `p`arallel calls, a `r`esult, and an `e`mpty reply.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import product

from firstword.serving.text.bridges import Bridge
from firstword.serving.text.calls import SYNTAXES, CallSyntax, words_of
from firstword.serving.text.messages import Message, Tool, assistant_message, past_call

Render = Callable[[Sequence[Message]], str]

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}}
PROBE_TOOL: Tool = {
    "type": "function",
    "function": {"name": "listed_tool", "description": "Listed.", "parameters": _PARAMETERS},
}
_SAMPLE = {"key": "word", "list": [None, "word"], "on": True, "record": {"a": 1, "b": False}}
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_WORD = re.compile(r"word\d+[a-z]")

# In order: a later bridge is tried on top of those that were found before it.
_SHAPES = {
    Bridge.EMPTY_TOOL_LIST: "u",
    Bridge.SYSTEM_AS_USER: "su suau",
    Bridge.SPACE_FOR_EMPTY_REPLY: "ueu",
    Bridge.MERGE_USERS: "uu uauu",
    Bridge.MERGE_ASSISTANTS: "uaau",
    Bridge.CALLS_IN_WORDS: "ucr ucrau ucrcr",
    Bridge.SYSTEM_IN_LAST_USER: "sua sucr",
    Bridge.MERGE_SYSTEMS: "ssu",
    Bridge.LONE_SYSTEM_AS_USER: "s",
    Bridge.USER_BEFORE_GREETING: "au sau",
    Bridge.USER_BEFORE_FIRST_CALL: "crau scr",
    Bridge.ONE_CALL_EACH: "uprr",
    Bridge.TEXT_BEFORE_CALLS: "utr utrau",
    Bridge.TEXT_APART_FROM_CALLS: "utr utrau",
    Bridge.MERGE_TEXT_INTO_CALLS: "uacrau",
    Bridge.ASSISTANT_AFTER_RESULT: "ucru ucruau",
    Bridge.ASSISTANT_AFTER_CALL: "ucu ucuau",
    Bridge.STRAY_RESULTS_AS_USER: "ru srau urau uarau",
    Bridge.LATE_SYSTEM_AS_USER: "suas suasu susau uasu sucrs",
}


class RenderFault(IntEnum):
    NONE = 0
    WRONG_ROLE = 1
    LOST = 2  # The conversation is refused, or some of it is missing or out of order.


def find_syntax(render: Render, source: str) -> tuple[CallSyntax, Bridge] | None:
    """And whether calls must be written for it. `render` gives "" for what the template refuses."""

    def with_calls(count: int) -> str:
        asked, called, *answered = conversation_of("uprr")
        calls = [past_call(each["id"], "called_tool", _SAMPLE) for each in called["tool_calls"]]
        return render([asked, {**called, "tool_calls": calls[:count]}, *answered[:count]])

    def whole(syntax: CallSyntax) -> list[str]:
        return [syntax.write("called_tool", syntax.write_arguments(_SAMPLE))]

    def starts(syntax: CallSyntax) -> list[str]:
        """Some templates add an id, or differ in white space later on."""
        arguments = syntax.write_arguments({"key": "word"}).partition("word")[0]
        return [syntax.literals[0] + "called_tool", syntax.to_arguments + arguments + "word"]

    if "called_tool" not in (text := with_calls(1)):
        signed = (s for s in SYNTAXES if s.signs and all(sign in source for sign in s.signs))
        return next(((syntax, Bridge.CALLS_IN_CONTENT) for syntax in signed), None)
    for pieces, syntax in product((whole, starts), SYNTAXES):
        if all(piece in syntax.as_generated(text) for piece in pieces(syntax)):
            bridges = Bridge.CALLS_IN_CONTENT if syntax.in_content else Bridge(0)
            return _spaced_as_in(with_calls(2), syntax), bridges
    return None


def _spaced_as_in(text: str, syntax: CallSyntax) -> CallSyntax:
    """Templates of one syntax differ in the white space between two calls."""
    joint = text.partition(syntax.write_arguments(_SAMPLE))[2].partition("called_tool")[0]
    is_alike = syntax.to_next_name and words_of(joint) == words_of(syntax.to_next_name)
    return replace(syntax, to_next_name=joint) if is_alike else syntax


def drops_reasoning(render: Render) -> bool:
    """Whether a call comes back without its reasoning, in a prompt that is otherwise cached."""
    asked, called, answered = conversation_of("ucr")
    prompt = render([asked])
    history = render([asked, {**called, "reasoning_content": "probed_thought"}, answered])
    return bool(prompt) and history.startswith(prompt) and "probed_thought" not in history


def find_bridges(
    render: Callable[[Bridge, Sequence[Message]], str], given: Bridge, tools: Sequence[Tool]
) -> Bridge:
    """Adds to those `given` each bridge with which its shapes go less wrong."""

    def faults(bridges: Bridge, shapes: str) -> int:
        rendering = partial(render, bridges)
        return sum(fault_in(rendering, shape, tools) for shape in shapes.split())

    for bridge, shapes in _SHAPES.items():
        if bridge is Bridge.TEXT_BEFORE_CALLS and Bridge.ONE_CALL_EACH in given:
            continue  # Such a model's turn is one call, and nothing else.
        if (before := faults(given, shapes)) and faults(given | bridge, shapes) < before:
            given |= bridge
    return given


def fault_in(render: Render, shape: str, tools: Sequence[Tool]) -> RenderFault:
    messages = conversation_of(shape)
    with suppress(Exception):  # A template is a program, and can fail in any way.
        prompt = render(messages)
        words, expected = _WORD.findall(prompt), _WORD.findall(str(messages))
        # Some templates move the system prompt to the last turn, as their models were trained.
        movable = expected[: len(shape) - len(shape.lstrip("s"))]
        in_order = [w for w in dict.fromkeys(words) if w not in movable] == expected[len(movable) :]
        whole = {*movable} <= {*words} and all(t["function"]["name"] in prompt for t in tools)
        if whole and in_order:
            return (
                RenderFault.WRONG_ROLE
                if _greets_as_user(render, messages, prompt)
                else RenderFault.NONE
            )
    return RenderFault.LOST


def conversation_of(shape: str) -> list[Message]:
    """Each text, argument and result is a word that no other has."""
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, letter in enumerate(shape):
        word = f"word{index}"
        if letter in _ROLES:
            messages.append({"role": _ROLES[letter], "content": f"{word}x"})
        elif letter == "e":
            messages.append(assistant_message(""))
        elif letter == "r":
            identifier = unanswered.pop(0) if unanswered else "unknown00"
            messages.append({"role": "tool", "content": f"{word}x", "tool_call_id": identifier})
        else:
            keys = "ab" if letter == "p" else "a"
            calls = [
                past_call(f"call{index:04}{k}", "called_tool", {"key": word + k}) for k in keys
            ]
            unanswered = [call["id"] for call in calls]
            messages.append(assistant_message(f"{word}x" if letter == "t" else "", calls=calls))
    return messages


def _greets_as_user(render: Render, messages: Sequence[Message], prompt: str) -> bool:
    """Some templates take whatever follows the system prompt for the user's first words."""
    at = int(messages[0]["role"] == "system")
    if len(messages) <= at or messages[at]["role"] not in ("assistant", "system"):
        return False
    as_user = {"role": "user", "content": messages[at]["content"]}
    with suppress(Exception):
        same = render([*messages[:at], as_user, *messages[at + 1 :]]) == prompt
        # Where the system is the user anyway, a second system message may well be.
        first_as_user = [{**messages[0], "role": "user"}, *messages[1:]]
        return same and (messages[at]["role"] == "assistant" or render(first_as_user) != prompt)
    return False
