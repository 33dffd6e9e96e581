"""Shortens a prompt and loses none of what it says: blanks, JSON layout and exact repeats."""

import re
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum

from firstword.tools.explain.audit.markup import (
    Masker,
    holds_block,
    is_sentence,
    join_without,
    sentences,
)
from firstword.tools.explain.audit.parts import Block, PromptPart

_JSON_BLANKS = re.compile(r'("(?:[^"\\]|\\.)*+")|\s+')
_INNER_SPACES = re.compile(r"""("[^"\n]*"|(?<!\w)'[^'\n]*')|(?<=\S )[ ]+""")
_TRAILING_SPACES = re.compile(r"(?<! ) ++(?=\r?\n)")
_SPARE_LINES = re.compile(r"(\n\r?\n)(?:[\t\r]*+\n)+")
_LEAST_REPEAT_CHARACTERS = 40  # Shorter paragraphs recur by chance, and as headings.


class Waste(StrEnum):
    WHITESPACE = "whitespace"
    JSON_LAYOUT = "JSON layout"
    REPEATS = "exact repeats"


def tidy(
    messages: Sequence[Sequence[Block]], kinds: Collection[Waste] = tuple(Waste)
) -> list[list[Block]]:
    """A block's result depends only on earlier blocks, so shared prefixes stay shared."""
    masker = Masker(_compact_json if Waste.JSON_LAYOUT in kinds else str)
    seen: set[str] = set()
    tidied = []
    for message in messages:
        blocks = [Block(part, masker.hide(text)) for part, text in message]
        if Waste.WHITESPACE in kinds:
            blocks = [Block(part, _without_spare_blanks(text)) for part, text in blocks]
        if Waste.REPEATS in kinds:
            blocks = list(_without_repeats(blocks, seen)) or blocks
        tidied.append([Block(part, masker.reveal(text)) for part, text in blocks])
    return tidied


def _compact_json(text: str) -> str:
    """Not by parsing and writing it again, which would respell its numbers and escapes."""
    return _JSON_BLANKS.sub(lambda found: found[1] or "", text)


def _without_spare_blanks(text: str) -> str:
    """Tabs, indentation and quoted text can all mean something, and stay."""
    text = _TRAILING_SPACES.sub("", text)
    return _SPARE_LINES.sub(r"\1", _INNER_SPACES.sub(lambda found: found[1] or "", text))


def _without_repeats(blocks: Sequence[Block], seen: set[str]) -> Iterator[Block]:
    """Drops paragraphs repeated in a request, and sentences repeated in a system message.

    Repeated lines within data stay: a log can hold the same error twice.
    """
    instructions: set[str] = set()
    for part, text in blocks:
        if part not in (PromptPart.SYSTEM, PromptPart.CONTEXT) or holds_block(text):
            yield Block(part, text)
            continue
        pieces, bare = sentences(text), text.strip()
        if bare in seen and is_sentence(bare[-_LEAST_REPEAT_CHARACTERS:]):
            continue
        if len(bare) >= _LEAST_REPEAT_CHARACTERS:
            seen.add(bare)
        dropped = set()
        for index, piece in enumerate(pieces if part is PromptPart.SYSTEM else ()):
            if piece.strip() in instructions and is_sentence(piece):
                dropped.add(index)
            instructions.add(piece.strip())
        if rest := join_without(pieces, dropped):
            yield Block(part, rest)
