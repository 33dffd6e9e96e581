"""What a reply may consist of: a thought, then text or JSON, then tool calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from firstword.serving.text.calls import GENERIC, CallSyntax, Opening


@dataclass(frozen=True, slots=True)
class Schema:
    definition: Mapping[str, Any]
    strict: bool = True  # A keyword that cannot be enforced is an error, and not passed over.


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputConstraints:
    """What the caller asks for."""

    answer: Schema | None = None  # None for free text.
    functions: Mapping[str, Schema] | None = None  # Those it may call. None if it was shown none.
    must_call: bool = False
    one_call: bool = False


@dataclass(frozen=True, slots=True)
class ReasoningMarkers:
    opening: str
    closing: str

    def is_in(self, text: str) -> bool:
        return self.opening in text or self.closing in text


THOUGHT_MARKERS = (ReasoningMarkers("<think>", "</think>"), ReasoningMarkers("[THINK]", "[/THINK]"))


@dataclass(frozen=True, slots=True)
class Layout:
    """The caller's demands, in one model's notation."""

    demands: OutputConstraints = OutputConstraints()
    syntax: CallSyntax = GENERIC
    thought: ReasoningMarkers | None = None  # None if the reply cannot think.
    starts_in_thought: bool = False

    @property
    def needs_grammar(self) -> bool:
        return self.demands.answer is not None or self.demands.functions is not None

    @property
    def openings(self) -> Sequence[Opening]:
        """Beside an answer in JSON, an opening that looks like one would be ambiguous."""
        if self.demands.answer is None or self.demands.must_call:
            return self.syntax.openings
        return [opening for opening in self.syntax.openings if opening.trigger[0] != "{"]

    @property
    def calls_after_text(self) -> bool:
        return self.syntax.after_text and self.demands.answer is None
