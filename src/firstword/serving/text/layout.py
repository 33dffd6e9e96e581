"""What a reply may consist of: reasoning, then text or JSON, then tool calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from firstword.serving.text.calls import GENERIC, CallSyntax, Opening


@dataclass(frozen=True, slots=True)
class Schema:
    definition: Mapping[str, Any]
    strict: bool = True  # A keyword that cannot be enforced is an error, and not passed over.

    def loosened(self) -> "Schema":
        """What is left of one that is too much to compile: any JSON of its type."""
        kind = self.definition.get("type")
        return Schema({"type": kind} if kind in ("object", "array", "string") else {}, strict=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputConstraints:
    """What the caller asks for."""

    answer: Schema | None = None  # None for free text.
    functions: Mapping[str, Schema] | None = None  # Those it may call. None if it was shown none.
    must_call: bool = False
    one_call: bool = False

    @property
    def is_free(self) -> bool:
        """Whether the reply may be plain text."""
        return self.answer is None and not self.must_call

    @property
    def schemas(self) -> list[Schema]:
        return [*([self.answer] if self.answer else ()), *(self.functions or {}).values()]


@dataclass(frozen=True, slots=True)
class ReasoningMarkers:
    opening: str
    closing: str
    line: str = ""  # What models write after each of the two, and before the closing.
    answer_tags: tuple[str, str] | None = None  # Around the answer that follows reasoning.

    def opening_length(self, text: str) -> int | None:
        """At the start of a reply, or after one new line. Zero if there is none, None if open."""
        rest = text.removeprefix("\n")
        if rest.startswith(self.opening):
            return len(text) - len(rest) + len(self.opening)
        return None if self.opening.startswith(rest) else 0

    def write(self, reasoning: str) -> str:
        return self.line.join((self.opening, reasoning, self.closing, ""))


THINK = ReasoningMarkers("<think>", "</think>", "\n")
MISTRAL_THINK = ReasoningMarkers("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ReasoningMarkers("<|channel>thought", "<channel|>", "\n")
GRANITE_THINK = ReasoningMarkers("<think>", "</think>", answer_tags=("<response>", "</response>"))
_SIGNS = {
    GRANITE_THINK: ["<response></response>"],
    **{each: [each.opening, each.closing] for each in (THINK, MISTRAL_THINK, GEMMA_THOUGHT)},
}


def reasoning_markers(syntax: CallSyntax, source: str = "") -> ReasoningMarkers | None:
    """Those of a model with this syntax, and with a template of this source."""
    if syntax.channels:
        return ReasoningMarkers(syntax.channels.reasoning, syntax.channels.end)
    return next((m for m, signs in _SIGNS.items() if any(s in source for s in signs)), None)


@dataclass(frozen=True, slots=True)
class Layout:
    """The caller's constraints, in one model's notation."""

    constraints: OutputConstraints = OutputConstraints()
    syntax: CallSyntax = GENERIC
    reasoning: ReasoningMarkers | None = None  # None if the reply cannot think.
    starts_in_reasoning: bool = False
    written: str = ""  # The start of the answer, if the reply continues a message.

    @property
    def needs_grammar(self) -> bool:
        return self.constraints.answer is not None or self.constraints.functions is not None

    @property
    def any_spacing(self) -> bool:
        """Whether JSON can have begun before the grammar had a say in its white space."""
        unforced = not self.constraints.must_call and any(o.tentative for o in self.openings)
        return (unforced or bool(self.written)) and self.syntax.fields is None

    @property
    def openings(self) -> Sequence[Opening]:
        """Beside an answer in JSON, an opening that looks like one would be ambiguous."""
        if self.constraints.answer is None or self.constraints.must_call:
            return self.syntax.openings
        return [opening for opening in self.syntax.openings if opening.trigger[0] != "{"]

    @property
    def calls_after_text(self) -> bool:
        return self.syntax.after_text and self.constraints.answer is None
