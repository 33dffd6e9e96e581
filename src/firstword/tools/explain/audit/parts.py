"""Says which part of a prompt each paragraph is."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from firstword.tools.explain.audit.markup import paragraphs, sentences
from firstword.tools.explain.audit.requests import MessageText

_LONGEST_QUESTION = 400  # In characters.


class PromptPart(StrEnum):
    SYSTEM = "system prompt"
    TOOLS = "tools"
    EXAMPLES = "examples"
    HISTORY = "history"
    CONTEXT = "context"
    QUESTION = "question"


class Block(NamedTuple):
    part: PromptPart
    text: str


_SECTION_NAMES = {
    PromptPart.EXAMPLES: r"examples?",
    PromptPart.CONTEXT: r"context|documents?|sources?|passages?|knowledge(?: base)?|search results",
}
_HEADINGS = {
    part: re.compile(rf"(?i)\s*(?:<(?:{names})\b|[#*\w ]{{0,30}}\b(?:{names})\b[ \d*]*(?::|\r?\n))")
    for part, names in _SECTION_NAMES.items()
}
_OTHER_HEADING = re.compile(r"\s*(?:#+ |[A-Z][\w ]{0,30}:[ \t\r]*\n)")
_CLOSING_TAG = re.compile(rf"(?i)</(?:{'|'.join(_SECTION_NAMES.values())})>\s*\Z")
_WORKED_PAIR = re.compile(
    r"(?im)\A(?:Q|Question|Input|User|Customer):(?s:.*)^(?:A|Answer|Output|Assistant|Agent): *\S"
)


class Labeller:
    """Opening turns that several requests share before they diverge count as few-shot examples."""

    def __init__(self, conversations: Iterable[Sequence[MessageText]]) -> None:
        self._followers: dict[int, set[int]] = defaultdict(set)
        for messages in conversations:
            for index, opening in _openings(messages):
                self._followers[opening].add(hash(messages[index]))

    def blocks(self, messages: Sequence[MessageText]) -> list[list[Block]]:
        """For each message. Its blocks join up to its text again."""
        shared = (at for at, opening in _openings(messages) if len(self._followers[opening]) > 1)
        examples_end = max(shared, default=0)
        last_asked = max((at for at, each in enumerate(messages) if each.role == "user"), default=0)
        found = []
        for index, message in enumerate(messages):
            blocks = _own_blocks(message)
            if message.role != "system" and index < examples_end:
                blocks = [Block(PromptPart.EXAMPLES, text) for _, text in blocks]
            elif message.role == "user" and index < last_asked:
                blocks = [_as_history(block) for block in blocks]
            found.append(blocks)
        return found


def _openings(messages: Sequence[MessageText]) -> Iterator[tuple[int, int]]:
    """Each user's message that follows a reply, and a hash of the turns before it."""
    opening, replied = 0, False
    for index, message in enumerate(messages):
        if message.role == "user" and replied:
            yield index, opening
        if message.role != "system":
            opening, replied = hash((opening, message)), message.role == "assistant"


def _as_history(block: Block) -> Block:
    return Block(PromptPart.HISTORY, block.text) if block.part is PromptPart.QUESTION else block


def _own_blocks(message: MessageText) -> list[Block]:
    pieces = paragraphs(message.text)
    if message.role == "system":
        return list(_sections(pieces, PromptPart.SYSTEM))
    if message.role != "user" or not pieces:
        return [
            Block(PromptPart.CONTEXT if message.role == "tool" else PromptPart.HISTORY, p)
            for p in pieces
        ]
    before, question, after = _around_question(pieces)
    return [
        *_sections(before, PromptPart.CONTEXT),
        Block(PromptPart.QUESTION, question),
        *_sections(after, PromptPart.CONTEXT),
    ]


def _around_question(pieces: list[str]) -> tuple[list[str], str, list[str]]:
    """(before, question, after). The question is a short last or first paragraph."""
    ends = (len(pieces) - 1, 0)
    short = [index for index in ends if len(pieces[index]) <= _LONGEST_QUESTION]
    if short:
        at = next((i for i in short if pieces[i].rstrip().endswith(("?", ":"))), short[0])
        return pieces[:at], pieces[at], pieces[at + 1 :]
    *earlier, last = sentences(pieces[-1])
    if earlier and last.rstrip().endswith("?") and "`" not in pieces[-1]:
        return [*pieces[:-1], "".join(earlier)], last, []
    return pieces[:-1], pieces[-1], []


def _sections(pieces: Iterable[str], usual: PromptPart) -> Iterator[Block]:
    current = usual
    for piece in pieces:
        named = next((part for part, heading in _HEADINGS.items() if heading.match(piece)), None)
        current = named or (usual if _OTHER_HEADING.match(piece) else current)
        yield Block(PromptPart.EXAMPLES if _WORKED_PAIR.match(piece) else current, piece)
        if _CLOSING_TAG.search(piece):
            current = usual
