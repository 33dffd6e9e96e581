"""Sorts a reply's text, as it comes, into reasoning, answer and tool calls."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from firstword.serving.text.layout import Layout
from firstword.serving.text.stops import start_of_possible

BLANKS = " \n"
_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(slots=True)
class Part:
    kind: Kind
    index: int  # Its place in the reply.
    name: str = ""  # Of the function, in a call.
    text: str = ""  # So far. In a call it is the arguments, as JSON.
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def call_id(self) -> str:
        return f"call_{self.id}"


class Parts(list[Part]):
    def text_of(self, kind: Kind) -> str:
        return "".join(part.text for part in self if part.kind is kind)

    @property
    def calls(self) -> list[Part]:
        return [part for part in self if part.kind is Kind.CALL]


@dataclass(slots=True)
class Piece:
    """More text for a part. Only the one that opens a call may be empty."""

    part: Part
    text: str
    opens: bool


class ReplyParser:
    """Its parts are the same however the text was cut. It trusts the grammar to keep calls whole.

    Each state takes what it can from the pending text, and either waits for more or moves on.
    """

    def __init__(self, layout: Layout) -> None:
        self.parts = Parts()
        self.layout, self._syntax = layout, layout.syntax
        self._openings = layout.openings if layout.constraints.functions else ()
        self._pending, self._ended = "", False
        self._pieces: list[Piece] = []
        self._before_name = ""
        self._depth, self._in_string = 0, False
        self._state: Callable[[], None] = self._start
        if layout.starts_in_reasoning:
            self._state = self._reasoning

    @property
    def thinking(self) -> bool:
        return self._state == self._reasoning

    def add(self, text: str, *, last: bool = False) -> list[Piece]:
        self._pending += text
        self._ended, self._pieces, state = last, [], None
        while state != self._state:
            state = self._state
            state()
        return self._pieces

    def _start(self) -> None:
        markers = self.layout.reasoning
        if markers and self._pending.startswith(markers.opening):
            self._take(len(markers.opening))
            self._state = self._reasoning
        elif not markers or self._ended or not markers.opening.startswith(self._pending):
            self._state = self._answer

    def _reasoning(self) -> None:
        assert self.layout.reasoning
        closing = self.layout.reasoning.closing
        if not self.parts:
            self._pending = self._pending.lstrip(BLANKS)
        if self._give_until(Kind.REASONING, closing):
            self._take(len(closing))
            self._state = self._after_reasoning

    def _after_reasoning(self) -> None:
        self._pending = self._pending.lstrip(BLANKS)
        if self._pending:
            self._state = self._answer

    def _answer(self) -> None:
        begun = self._pending.lstrip(BLANKS)
        for opening in self._openings:
            if begun.startswith(opening.trigger):
                self._before_name, self._state = opening.trigger + opening.to_name, self._to_name
                return
        if not any(opening.trigger.startswith(begun) for opening in self._openings):
            may_call = self._openings and self.layout.calls_after_text
            self._state = self._text_or_call if may_call else self._text
        elif self._ended and not self.layout.constraints.must_call:
            self._state = self._text

    def _text(self) -> None:
        self._give(Kind.TEXT, self._take(len(self._pending)))

    def _text_or_call(self) -> None:
        if self._give_until(Kind.TEXT, self._openings[0].trigger):
            self._state = self._answer

    def _to_name(self) -> None:
        if self._before_name and self._before_name in self._pending:
            self._pending = self._pending.partition(self._before_name)[2]
            self._state = self._name

    def _name(self) -> None:
        name, found, rest = self._pending.partition(self._syntax.to_arguments)
        if found:
            self.parts.append(Part(Kind.CALL, len(self.parts), name))
            self._pieces.append(Piece(self.parts[-1], "", opens=True))
            self._pending, self._state = rest, self._arguments

    def _arguments(self) -> None:
        end = len(self._pending)
        for found in _STRUCTURE.finditer(self._pending):
            if found[0] == "\\" and not self._ended:  # What it escapes is still to come.
                end = found.start()
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    end, self._state = found.end(), self._to_name
                    self._before_name = self._syntax.to_next_name or ""
                    break
        self._give(Kind.CALL, self._take(end))

    def _give_until(self, kind: Kind, marker: str) -> bool:
        """Says whether the marker has come. Blanks before it are left out, so they must wait."""
        if (at := self._pending.find(marker)) >= 0:
            self._give(kind, self._take(at).rstrip(BLANKS))
            return True
        certain = self._pending[: start_of_possible(marker, self._pending)].rstrip(BLANKS)
        self._give(kind, self._take(len(self._pending if self._ended else certain)))
        return False

    def _take(self, count: int) -> str:
        taken, self._pending = self._pending[:count], self._pending[count:]
        return taken

    def _give(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if opens := not self.parts or self.parts[-1].kind is not kind:
            self.parts.append(Part(kind, len(self.parts)))
        self.parts[-1].text += text
        self._pieces.append(Piece(self.parts[-1], text, opens))
