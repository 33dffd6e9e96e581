"""Follows a reply in and out of its reasoning, ahead of the parser, for stops and budgets."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

from firstword.serving.text.calls import Channels
from firstword.serving.text.layout import Layout, ReasoningMarkers
from firstword.serving.text.stops import start_of_possible

BLANKS = " \t\r\n"
_LONGEST_HEADER = 400  # Characters. A function's name may have 256.


class Stage(Enum):
    BEFORE = auto()  # The reply may yet open its reasoning.
    INSIDE = auto()
    AFTER = auto()  # Only blanks, or the start of a header, have followed the closing marker.
    ANSWER = auto()


@dataclass(frozen=True, slots=True)
class ReasoningState:
    """A value, so that one can look past drafts without having to go back."""

    markers: ReasoningMarkers | None = None
    stage: Stage = Stage.ANSWER
    held: str = ""  # The end of the text, which may be the start of a marker.
    channels: Channels | None = None

    @classmethod
    def at_start(cls, layout: Layout) -> Self:
        if layout.reasoning is None:
            return cls()
        stage = Stage.INSIDE if layout.starts_in_reasoning else Stage.BEFORE
        return cls(layout.reasoning, stage, channels=layout.syntax.channels)

    def after(self, text: str) -> tuple[Self, str, str]:
        """The next state, and the text that is now certain: before the answer, and of it."""
        if self.markers is None or self.stage is Stage.ANSWER:
            return self, "", text
        opening, closing, text = self.markers.opening, self.markers.closing, self.held + text
        if self.channels and self.stage is not Stage.INSIDE:
            if (length := header_length(text, self.channels)) is None:
                return replace(self, held=text), "", ""
            end, stage = length, Stage.INSIDE if text[:length].endswith(opening) else Stage.ANSWER
        elif self.stage is Stage.AFTER:
            end = len(text) - len(text.lstrip(BLANKS))
            stage = Stage.AFTER if end == len(text) else Stage.ANSWER
        elif self.stage is Stage.BEFORE:
            if (length := self.markers.opening_length(text)) is None:
                return replace(self, held=text), "", ""
            end, stage = length, Stage.INSIDE if length else Stage.ANSWER
        elif closing in text:
            end, stage = text.index(closing) + len(closing), Stage.AFTER
        else:
            end = start_of_possible(closing, text)
            return replace(self, held=text[end:]), text[:end], ""
        state = replace(self, stage=stage, held="")
        state, before, answer = state.after(text[end:]) if text[end:] else (state, "", "")
        return state, text[:end] + before, answer


def header_length(text: str, channels: Channels) -> int | None:
    """Of the header that a message starts with. Zero if it has none, and None if that is open."""
    if not text.startswith(channels.header_starts):
        return None if any(start.startswith(text) for start in channels.header_starts) else 0
    if (at := text.find(channels.to_body, 0, _LONGEST_HEADER)) >= 0:
        return at + len(channels.to_body)
    return None if len(text) < _LONGEST_HEADER else 0
