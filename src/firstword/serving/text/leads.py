"""Puts back what led up to a call, where a template drops or misplaces it.

A reply that calls comes back at once, with its results. If it comes back as it was generated, all
of it is still cached. A label, on the text or on the first call's name, shows where in the rendered
prompt its lead belongs.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from firstword.serving.text.bridges import Bridge
from firstword.serving.text.calls import CallSyntax
from firstword.serving.text.layout import ReasoningMarkers
from firstword.serving.text.messages import Message

_TAIL_CHARACTERS = 64  # Enough for both markers of reasoning, and their blanks.


class Leads:
    """For one rendering."""

    def __init__(
        self,
        syntax: CallSyntax,
        markers: ReasoningMarkers | None,
        bridges: Bridge,
        prompt_for: Callable[[str], str],
    ) -> None:
        """`prompt_for` gives the prompt of a conversation with one of the probes' shapes."""
        self._syntax, self._markers, self._bridges = syntax, markers, bridges
        self._prompt_for, self._label = cache(prompt_for), secrets.token_hex(8)
        self._leads: list[tuple[str, str, str]] = []  # Reasoning, text, and what they precede.

    def labelled(self, messages: Iterable[Message]) -> Iterator[Message]:
        previous = ""
        for message in messages:
            is_call = bool(message.get("tool_calls"))
            yield self._with_label(message, previous == "tool") if is_call else message
            previous = message["role"]

    def put_in(self, prompt: str) -> str:
        if not self._leads:
            return prompt
        first, *rest = re.split(rf"{self._label}(\d+)_", prompt)
        pieces = [first]
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            reasoning, text, opening = self._leads[int(number)]
            if pieces[-1].endswith(opening):  # A result may have the call's name too.
                before = pieces[-1].removesuffix(opening)
                if self._markers and before.rstrip().endswith(self._markers.closing):
                    reasoning = ""
                pieces[-1] = before + reasoning + text + opening
            pieces.append(following)
        return "".join(pieces)

    def _with_label(self, message: Message, after_result: bool) -> Message:
        reasoning, content = self._reasoning(message, after_result), message["content"]
        label = f"{self._label}{len(self._leads)}_"
        if content.strip() and Bridge.TEXT_BEFORE_CALLS not in self._bridges:
            self._leads += [(reasoning, "", "")] * bool(reasoning)
            return {**message, "content": label + content} if reasoning else message
        if not (text := self._syntax.write_text(content)) and not reasoning:
            return {**message, "content": ""} if self._syntax.channels else message
        self._leads.append((reasoning, text, self._syntax.literals[0]))
        first, *others = message["tool_calls"]
        first = {
            **first,
            "function": {**first["function"], "name": label + first["function"]["name"]},
        }
        return {**message, "content": "", "tool_calls": [first, *others]}

    def _reasoning(self, message: Message, after_result: bool) -> str:
        """Its own, or the empty one with which a template that has thinking off starts a reply."""
        markers = self._markers
        if not markers or markers.closing in message["content"]:
            return ""
        if not (reasoning := message.get("reasoning_content")):
            tail = self._prompt_for("ucr" if after_result else "u")[-_TAIL_CHARACTERS:]
            empty = rf"{re.escape(markers.opening)}\s*{re.escape(markers.closing)}\s*\Z"
            return found[0] if (found := re.search(empty, tail)) else ""
        is_lost = Bridge.REASONING_BEFORE_CALLS in self._bridges
        return markers.write(reasoning) if is_lost else ""
