"""Finds the changing text that keeps unchanging text after it out of the prefix cache."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from firstword.serving.server.cache_misses import Cause
from firstword.tools.explain.audit.parts import PromptPart
from firstword.tools.explain.audit.units import Unit, shared_length

_LEAST_STRANDED_TOKENS = 16
_TIME = re.compile(
    r"\d:\d\d|\d{4}-\d\d-\d\d|\d[./]\d\d?[./]\d\d|\b1\d{9}(?:\d{3})?\b"
    r"|\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b"
    r"|\b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.? \d"
)
_ID = re.compile(r"(?=[\w-]*\d)[\w-]{4,}")
_NEAR = 24  # Characters around the first difference, which say what kind it is.


@dataclass(frozen=True, slots=True)
class Break:
    cause: Cause
    part: PromptPart
    follows: str  # The unchanged text before it, which identifies one break across requests.
    text: str
    start: int  # From here to `end`, the tokens that would be cached without it.
    end: int


def find_breaks(requests: Sequence[Sequence[Unit]], cached: Sequence[int]) -> Iterator[Break]:
    """Each request is compared with the earlier one that has the most text in common with it."""
    latest: dict[str, int] = {}
    for number, units in enumerate(requests):
        votes: Counter[int] = Counter()
        for unit in units:
            if unit.text in latest:
                votes[latest[unit.text]] += unit.tokens
        latest |= dict.fromkeys((unit.text for unit in units), number)
        for nearest, _ in votes.most_common(1):
            yield from _breaks(requests[nearest], units, cached[number])


def _breaks(old: Sequence[Unit], new: Sequence[Unit], cached: int) -> Iterator[Break]:
    old_tools, tools = (
        [unit for unit in side if unit.part is PromptPart.TOOLS] for side in (old, new)
    )
    reordered = old_tools != tools and sorted(old_tools) == sorted(tools)
    if reordered:
        old = [*tools, *old[len(tools) :]]
    starts = list(itertools.accumulate((unit.tokens for unit in new), initial=0))
    old_end = new_end = 0
    for old_start, new_start, size in _matches(old, new):
        start, end = starts[new_start], starts[new_start + size]
        if end - start < _LEAST_STRANDED_TOKENS and (old_start or new_start):
            continue
        gone, come = old[old_end:old_start], new[new_end:new_start]
        if end - (start := max(start, cached)) >= _LEAST_STRANDED_TOKENS:
            if gone or come:
                first, follows = (come or gone)[0], new[new_end - 1].text if new_end else ""
                yield Break(_cause(gone, come), first.part, follows, first.text, start, end)
            elif reordered:
                yield Break(Cause.REORDERED_TOOLS, PromptPart.TOOLS, "", "", start, end)
        old_end, new_end = old_start + size, new_start + size


def _matches(old: Sequence[Unit], new: Sequence[Unit]) -> Iterator[tuple[int, int, int]]:
    """Runs of equal text: where each starts in both, and its length."""
    before, now = ([unit.text for unit in side] for side in (old, new))
    shared = shared_length(before, now)
    yield 0, 0, shared
    for match in SequenceMatcher(None, before[shared:], now[shared:]).get_matching_blocks():
        yield shared + match.a, shared + match.b, match.size


def _cause(gone: Sequence[Unit], come: Sequence[Unit]) -> Cause:
    if (come or gone)[0].part is PromptPart.TOOLS:
        return Cause.CHANGED_TOOLS
    if not come and any(unit.part is PromptPart.HISTORY for unit in gone):
        return Cause.TRIMMED_HISTORY
    if gone and come:
        at = shared_length(gone[0].text, come[0].text)
        for cause, pattern in ((Cause.CLOCK, _TIME), (Cause.ID, _ID)):
            found = pattern.finditer(come[0].text, max(0, at - _NEAR), at + _NEAR)
            if at and any(each.start() - 4 <= at <= each.end() + 4 for each in found):
                return cause
    return Cause.EDIT
