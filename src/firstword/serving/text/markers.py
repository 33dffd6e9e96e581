"""Keeps the markers that structure a prompt from being forged by somebody's words."""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise

from firstword.serving.text import cancellation

# Two of Unicode's noncharacters. Put inside a marker they hide it from a template's string tests,
# and from the tokenizer, which looks for markers first and then removes them as it normalizes.
ESCAPE = "\ufdd0\ufdd1"
_TAG = re.compile(r"</?([\w:|.\u2581-]{2,40})>|\[/?([A-Z_]{2,40})\]")
_STRIDE_CHARACTERS = 2**14  # A search holds the GIL.


class Escaper:
    def __init__(self, markers: Collection[str]) -> None:
        self._pattern = re.compile("|".join(map(re.escape, sorted(markers))) or "(?!)")
        self._longest = max(map(len, markers), default=0)

    def escape(self, text: str) -> str:
        if len(text) <= _STRIDE_CHARACTERS and not self._pattern.search(text):
            return text
        return "".join(self._strides(text))

    def _strides(self, text: str) -> Iterator[str]:
        for start in range(0, len(text), _STRIDE_CHARACTERS):
            cancellation.check()
            end = start + _STRIDE_CHARACTERS
            found = self._pattern.finditer(text, start, end + self._longest)
            cuts = [start, *(marker.start() + 1 for marker in found if marker.start() < end), end]
            yield ESCAPE.join(text[left:right] for left, right in pairwise(cuts))


def tags_in(text: str) -> set[str]:
    """Whatever is written like <think> or [INST], each in its opening and its closing form."""
    return {
        f"<{slash}{angled}>" if angled else f"[{slash}{square}]"
        for angled, square in _TAG.findall(text)
        for slash in ("", "/")
    }
