"""Follows a reply in and out of its reasoning, ahead of the parser, for stops and budgets."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

from firstword.serving.text.layout import Layout, ReasoningMarkers
from firstword.serving.text.parser import BLANKS
from firstword.serving.text.stops import start_of_possible


class Stage(Enum):
    BEFORE = auto()  # The reply may yet open its reasoning.
    INSIDE = auto()
    AFTER = auto()  # Only blanks have followed the closing marker.
    ANSWER = auto()


@dataclass(frozen=True, slots=True)
class ReasoningState:
    """A value, so that one can look past drafts without having to go back."""

    markers: ReasoningMarkers | None = None
    stage: Stage = Stage.ANSWER
    held: str = ""  # The end of the text, which may be the start of a marker.

    @classmethod
    def at_start(cls, layout: Layout) -> Self:
        if layout.reasoning is None:
            return cls()
        return cls(layout.reasoning, Stage.INSIDE if layout.starts_in_reasoning else Stage.BEFORE)

    def after(self, text: str) -> tuple[Self, str, str]:
        """The next state, and the text that is now certain: before the answer, and of it."""
        if self.markers is None or self.stage is Stage.ANSWER:
            return self, "", text
        opening, closing, text = self.markers.opening, self.markers.closing, self.held + text
        if self.stage is Stage.AFTER:
            end = len(text) - len(text.lstrip(BLANKS))
            stage = Stage.AFTER if end == len(text) else Stage.ANSWER
        elif self.stage is Stage.BEFORE:
            if opening.startswith(text) and opening != text:
                return replace(self, held=text), "", ""
            end, stage = (
                (len(opening), Stage.INSIDE) if text.startswith(opening) else (0, Stage.ANSWER)
            )
        elif closing in text:
            end, stage = text.index(closing) + len(closing), Stage.AFTER
        else:
            end = start_of_possible(closing, text)
            return replace(self, held=text[end:]), text[:end], ""
        state = replace(self, stage=stage, held="")
        state, before, answer = state.after(text[end:]) if text[end:] else (state, "", "")
        return state, text[:end] + before, answer
