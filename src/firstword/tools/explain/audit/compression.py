"""Rewrites the rows of a prompt file, and says what changed."""

import copy
import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from firstword.tools.explain.audit.markup import sentences
from firstword.tools.explain.audit.parts import Block, Labeller
from firstword.tools.explain.audit.pruning import Pruner, Surprise
from firstword.tools.explain.audit.requests import Json, slots
from firstword.tools.explain.audit.tidying import tidy


@dataclass(frozen=True, slots=True)
class Compressed:
    rows: list[Json]
    diff: str  # Unified. A change that many requests share is in it once.


def compress(
    rows: Sequence[Json],
    keep: float = 1.0,
    surprise: Surprise | None = None,
    advance: Callable[[], None] = lambda: None,
) -> Compressed:
    """Only messages change, and never a reply. `advance` is called as each row is done."""
    rewritten = copy.deepcopy(list(rows))
    places = [list(slots(row)) for row in rewritten]
    conversations = [[slot.message for slot in row] for row in places]
    labeller = Labeller(conversations)
    tidied = [tidy(labeller.blocks(messages)) for messages in conversations]
    pruner = Pruner(tidied, keep, surprise) if surprise and keep < 1 else None
    changes: dict[tuple[str, str], list[str]] = {}
    for number, (row, request) in enumerate(zip(places, tidied, strict=True), 1):
        shorter = pruner.prune(request) if pruner else request
        for index, (slot, blocks) in enumerate(zip(row, shorter, strict=True), 1):
            before, after = slot.message.text, _text(blocks)
            if slot.role != "assistant" and after != before:
                slot.owner[slot.key] = after
                where = f"request {number}, message {index} ({slot.role})"
                changes.setdefault((before, after), []).append(where)
        advance()
    lines = (line for texts, where in changes.items() for line in _diff(*texts, where))
    return Compressed(rewritten, "".join(f"{line}\n" for line in lines))


def _text(blocks: Sequence[Block]) -> str:
    return "".join(block.text for block in blocks)


def _diff(before: str, after: str, where: Sequence[str]) -> Iterator[str]:
    name = where[0] + (f", and {len(where) - 1:,} more" if len(where) > 1 else "")
    return difflib.unified_diff(_lines(before), _lines(after), name, name, n=1, lineterm="")


def _lines(text: str) -> list[str]:
    """A sentence to a line, so that one which was dropped stands out from its paragraph."""
    return [piece for line in text.split("\n") for piece in sentences(line) or [""]]
