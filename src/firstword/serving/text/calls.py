"""How each family of models writes a tool call. The grammar and the parser both follow this."""

import re
from dataclasses import dataclass

_WORD = re.compile(r'"[a-z]+"|<[^>]+>|\[[A-Z_]+\]|\S')


def words_of(literal: str) -> list[str]:
    """Its markers, keys and punctuation. White space between them changes nothing."""
    return _WORD.findall(literal)


@dataclass(frozen=True, slots=True)
class Opening:
    trigger: str  # Once a reply has this, it is making a call.
    to_name: str
    tentative: bool = False  # An answer can start so too: it is a call only once arguments begin.


@dataclass(frozen=True, slots=True, kw_only=True)
class CallSyntax:
    """opening NAME to_arguments {...} [to_next_name NAME to_arguments {...}]... closing"""

    openings: tuple[Opening, ...]  # The first is the one that templates write.
    to_arguments: str
    also_to_arguments: tuple[str, ...] = ()  # What models write in its place.
    to_next_name: str | None  # None if a reply holds one call at most.
    closing: str
    after_text: bool = True  # If not, a reply is either text or calls.
    short_ids: bool = False  # The template insists on ids of nine letters and digits.

    @property
    def literals(self) -> list[str]:
        openings = [opening.trigger + opening.to_name for opening in self.openings]
        return [*openings, self.to_arguments, self.to_next_name or "", self.closing]

    @property
    def ways_to_arguments(self) -> tuple[str, ...]:
        return self.to_arguments, *self.also_to_arguments

    def write(self, name: str, arguments: str) -> str:
        return self.literals[0] + name + self.to_arguments + arguments + self.closing


HERMES = CallSyntax(
    openings=(Opening("<tool_call>", '\n{"name": "'),),
    to_arguments='", "arguments": ',
    to_next_name='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
)
LLAMA_3 = CallSyntax(
    openings=(
        Opening('{"name"', ': "', tentative=True),
        Opening('{"type": "function"', ', "name": "'),
        Opening("<|python_tag|>", '{"name": "'),
    ),
    to_arguments='", "parameters": ',
    also_to_arguments=('", "arguments": ',),
    to_next_name=None,
    closing="}",
    after_text=False,
)
MISTRAL_LIST, MISTRAL_SPACED_LIST = (
    CallSyntax(
        openings=(Opening("[TOOL_CALLS]", space + '[{"name": "'),),
        to_arguments='", "arguments": ',
        to_next_name='}, {"name": "',
        closing="}]",
        short_ids=True,
    )
    for space in ("", " ")
)
MISTRAL_MARKED = CallSyntax(
    openings=(Opening("[TOOL_CALLS]", ""),),
    to_arguments="[ARGS]",
    to_next_name="[TOOL_CALLS]",
    closing="",
    short_ids=True,
)

SYNTAXES = (HERMES, LLAMA_3, MISTRAL_LIST, MISTRAL_SPACED_LIST, MISTRAL_MARKED)
GENERIC = HERMES  # Taught in the prompt to a model whose template knows none of these.
