"""A request's prompt as a sequence of sentences, each with its tokens."""

import bisect
import functools
import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from firstword.tools.explain.audit.markup import sentences
from firstword.tools.explain.audit.parts import Block, PromptPart

_TOKEN_BYTES = array("I").itemsize


class Unit(NamedTuple):
    part: PromptPart
    text: str
    ids: bytes

    @property
    def tokens(self) -> int:
        return len(self.ids) // _TOKEN_BYTES


class Splitter:
    """Most messages come again and again in a file, so each is tokenized once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._message = functools.lru_cache(maxsize=1 << 16)(self._split)

    def units(self, tools: Sequence[str], messages: Sequence[Sequence[Block]]) -> list[Unit]:
        """Tools come first, and each is one unit."""
        everything = [*([Block(PromptPart.TOOLS, tool)] for tool in tools), *messages]
        return [unit for message in everything for unit in self._message(tuple(message))]

    def _split(self, message: tuple[Block, ...]) -> list[Unit]:
        pieces = [
            Block(part, piece)
            for part, text in message
            for piece in ([text] if part is PromptPart.TOOLS else sentences(text))
        ]
        whole = "".join(text for _, text in pieces).encode(errors="replace").decode()
        encoding = self._tokenizer.encode(whole, add_special_tokens=False)
        ids, ends = encoding.ids, [end for _, end in encoding.offsets]
        borders = itertools.accumulate((len(text) for _, text in pieces), initial=0)
        spans = itertools.pairwise(bisect.bisect_right(ends, border) for border in borders)
        return [
            Unit(part, text, array("I", ids[start:end]).tobytes())
            for (part, text), (start, end) in zip(pieces, spans, strict=True)
        ]


def cached_tokens(requests: Sequence[Sequence[Unit]]) -> Iterator[int]:
    """For each request, its prefix hit in an unbounded cache of all the requests before it."""
    earlier: list[bytes] = []
    for units in requests:
        ids = b"".join(unit.ids for unit in units)
        place = bisect.bisect(earlier, ids)  # In sorted order, the longest match is a neighbour.
        neighbours = earlier[max(0, place - 1) : place + 1]
        yield max((shared_length(ids, other) for other in neighbours), default=0) // _TOKEN_BYTES
        earlier.insert(place, ids)


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of their common prefix."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])
