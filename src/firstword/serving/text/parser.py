"""Sorts a reply's text, as it comes, into reasoning, answer and tool calls."""

import re
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from firstword.serving.text.arguments import ArgumentReader, FieldReader, JsonReader
from firstword.serving.text.calls import Opening, words_of
from firstword.serving.text.layout import Layout
from firstword.serving.text.reasoning import BLANKS, header_length
from firstword.serving.text.schemas.value_types import types_of_argument
from firstword.serving.text.stops import start_of_possible

_SPACE = f"[{BLANKS}]*"
_STRING_OR_SPACE = re.compile(f'("[^"]*"?)|[{BLANKS}]+')


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(slots=True)
class Part:
    kind: Kind
    index: int  # Its place in the reply.
    name: str = ""  # Of the function, in a call.
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    _texts: list[str] = field(default_factory=list, init=False)

    def add(self, text: str) -> None:
        self._texts.append(text)

    @property
    def text(self) -> str:
        """So far. In a call it is the arguments, as JSON."""
        return "".join(self._texts)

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
    """Its parts are the same however the text was cut.

    Each state takes what it can from the pending text, and either waits for more or moves on.
    What the caller has written is read first: its calls are given whole, and its text is not.
    """

    def __init__(self, layout: Layout) -> None:
        self.parts = Parts()
        self.layout, self._syntax = layout, layout.syntax
        self._functions = layout.constraints.functions or {}
        self._openings = layout.openings if self._functions else ()
        self._pending, self._ended = layout.written, False
        self._generated = 0  # Characters. Any pending before the last so many were written.
        self._pieces: list[Piece] = []
        self._opening = self._syntax.openings[0]  # Of the call that is being read.
        self._reader: ArgumentReader = JsonReader()  # Likewise.
        self._state: Callable[[], None] = self._header if self._syntax.channels else self._start
        if layout.starts_in_reasoning:
            self._state = self._before_reasoning
        if layout.written:
            self._run()

    def add(self, text: str, *, last: bool = False) -> list[Piece]:
        self._pending += text
        self._generated += len(text)
        self._ended = last
        self._run()
        pieces, self._pieces = self._pieces, []
        return pieces

    def _run(self) -> None:
        state = None
        while state != self._state:
            state = self._state
            state()

    def _start(self) -> None:
        markers = self.layout.reasoning
        if length := markers.opening_length(self._pending) if markers else 0:
            self._skip(length)
            self._state = self._before_reasoning
        elif length == 0 or self._ended:
            self._state = self._answer

    def _before_reasoning(self) -> None:
        self._skip_blanks(then=self._reasoning)

    def _reasoning(self) -> None:
        assert self.layout.reasoning
        closing = self.layout.reasoning.closing
        if self._give_until(Kind.REASONING, closing):
            self._skip(len(closing))
            self._state = self._header if self._syntax.channels else self._after_reasoning

    def _after_reasoning(self) -> None:
        assert self.layout.reasoning
        self._pending, tags = self._pending.lstrip(BLANKS), self.layout.reasoning.answer_tags
        if tags and self._pending.startswith(tags[0]):
            self._skip(len(tags[0]))
            self._state = partial(self._tagged_answer, tags[1])
        elif not tags or self._ended or not tags[0].startswith(self._pending):
            self._state = self._before_answer

    def _tagged_answer(self, end_tag: str) -> None:
        """The grammar lets a call start before the end tag."""
        if self._give_until(Kind.TEXT, end_tag, *(opening.trigger for opening in self._openings)):
            self._pending, self._state = self._pending.removeprefix(end_tag), self._before_answer

    def _header(self) -> None:
        """Says what a message is. Text that has none is the answer."""
        channels = self._syntax.channels
        assert channels
        if (length := header_length(self._pending, channels)) is None:
            if self._ended and not self._pending.startswith(channels.header_starts):
                self._state = self._text
            return
        header = self._pending[:length]
        self._skip(length)
        addressee = header.partition(channels.recipient)[2]
        names = [n for n in self._functions if addressee.startswith((f"{n} ", f"{n}<"))]
        if names:
            self._open_call(max(names, key=len))
        elif self.layout.reasoning and channels.reasoning.removesuffix(channels.to_body) in header:
            self._state = self._before_reasoning
        elif self.layout.constraints.answer:
            self._state = self._text
        else:
            self._state = partial(self._text_until, channels.end, self._header)

    def _text_until(self, marker: str, then: Callable[[], None]) -> None:
        if self._give_until(Kind.TEXT, marker):
            self._skip(len(marker))
            self._state = then

    def _before_answer(self) -> None:
        self._skip_blanks(then=self._answer)

    def _answer(self) -> None:
        for opening in self._openings:
            if self._match(opening.trigger):
                self._opening, self._state = opening, self._name
                return
        if not self._may_become(opening.trigger for opening in self._openings):
            may_call = self._openings and self.layout.calls_after_text
            self._state = self._text_or_call if may_call else self._text
        elif self._ended and not self.layout.constraints.must_call:
            self._state = self._text

    def _text(self) -> None:
        self._give(Kind.TEXT, len(self._pending))

    def _text_or_call(self) -> None:
        if self._give_until(Kind.TEXT, *(opening.trigger for opening in self._openings)):
            self._state = self._answer

    def _name(self) -> None:
        opening, syntax = self._opening, self._syntax
        before, ways = opening.trigger + opening.to_name, syntax.ways_to_arguments
        # What must follow, before the name is certain to be one and to be whole.
        sign = syntax.bracket * opening.tentative if ways[0].strip() else syntax.closing[0]
        after = "|".join(map(_spaced, ways))
        found = self._match(before, f'([^"]*?)(?:{after})(?={_SPACE}{re.escape(sign)})')
        names = (found[1], found[1].strip(BLANKS)) if found else ()
        if found and (name := next((n for n in names if n in self._functions), None)):
            self._skip(found.end())
            self._open_call(name)
            return
        heads = (before + name + way + sign for name in self._functions for way in ways)
        if not self._may_become(heads) or (self._ended and opening.tentative):
            self._state = self._text

    def _open_call(self, name: str) -> None:
        self.parts.append(Part(Kind.CALL, len(self.parts), name))
        self._pieces.append(Piece(self.parts[-1], "", opens=True))
        self._reader, self._state = JsonReader(), self._arguments
        if fields := self._syntax.fields:
            types_of = partial(types_of_argument, self._functions[name])
            self._reader = FieldReader(fields, self._syntax.closing, types_of)

    def _arguments(self) -> None:
        text, rest = self._reader.add(self._pending)
        self._pending = rest or ""
        self._append(Kind.CALL, text)
        if rest is not None:
            self._state = self._after_call

    def _after_call(self) -> None:
        to_next_name, closing = self._syntax.to_next_name, self._syntax.closing
        if to_next_name and self._match(to_next_name):
            self._opening, self._state = Opening(to_next_name, ""), self._name
        elif not self._may_become([to_next_name or closing, closing]):
            self._skip(found.end() if (found := self._match(closing)) else 0)
            self._state = self._before_answer

    def _match(self, literal: str, then: str = "") -> re.Match[str] | None:
        """At the start of the pending text, with any white space. `then` is a pattern."""
        return re.match(_SPACE + _spaced(literal) + then, self._pending)

    def _may_become(self, literals: Iterable[str]) -> bool:
        """Whether the pending text is the start of one of these, but for white space."""
        begun = _squeezed(self._pending)
        return any(_squeezed(literal).startswith(begun) for literal in literals)

    def _give_until(self, kind: Kind, *markers: str) -> bool:
        """Says whether a marker has come. Blanks before it are left out, so they must wait."""
        pending = self._pending
        at = min((at for marker in markers if (at := pending.find(marker)) >= 0), default=-1)
        end = at if at >= 0 else min(start_of_possible(marker, pending) for marker in markers)
        certain = pending if self._ended and at < 0 else pending[:end].rstrip(BLANKS)
        self._give(kind, len(certain))
        if at >= 0:
            self._skip(at - len(certain))
        return at >= 0

    def _skip(self, count: int) -> None:
        self._pending = self._pending[count:]

    def _skip_blanks(self, then: Callable[[], None]) -> None:
        self._pending = self._pending.lstrip(BLANKS)
        if self._pending:
            self._state = then

    def _give(self, kind: Kind, count: int) -> None:
        written = max(0, len(self._pending) - self._generated)
        self._append(kind, self._pending[written:count])
        self._skip(count)

    def _append(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if opens := not self.parts or self.parts[-1].kind is not kind:
            self.parts.append(Part(kind, len(self.parts)))
        self.parts[-1].add(text)
        self._pieces.append(Piece(self.parts[-1], text, opens))


def _spaced(literal: str) -> str:
    return _SPACE.join(map(re.escape, words_of(literal)))


def _squeezed(text: str) -> str:
    """Without the white space that is outside strings."""
    return _STRING_OR_SPACE.sub(r"\1", text)
