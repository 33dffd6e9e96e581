"""Tells prose from code and data, and cuts prose into paragraphs and sentences."""

import itertools
import json
import re
from collections.abc import Callable

# Unicode's noncharacters stand in for what is hidden: a mark, a number and an end.
_BLOCK, _INLINE, _END = "\ufdd4", "\ufdd5", "\ufdd6"
_PLACEHOLDER = re.compile(rf"[{_BLOCK}{_INLINE}](\d+){_END}")
_VERBATIM = re.compile(
    rf"""
      (?P<fence>`{{3,}}+|~{{3,}}+) (?: .*?(?P=fence) | (?s:.*?) (?:(?P=fence)[`~]*+[ \t\r]*$|\Z) )
    | <(?P<tag>pre|code)\b (?s:.*?) (?:</(?P=tag)>|\Z)
    | (?P<indented> ^(?:[ ]{{2}}|\t)[ \t]*+\S.* (?:\n(?:[ \t\r]*+\n)*+[ \t]++\S.*)* )
    | (?P<json> (?:^|(?<=:[ ])|(?<=>)) [{{\[] (?=\s*["{{\[\d-]) )
    | (?P<inline> ``.+?`` | `[^`\n]+` | [{_BLOCK}{_INLINE}{_END}] )
    """,
    re.MULTILINE | re.VERBOSE,
)
_PARAGRAPH_END = re.compile(r"\n(?:[ \t\r]*+\n)+")
_SENTENCE_END = re.compile(
    r"""
      (?<!\b[A-Z]) (?<!^\d) (?<!^\d\d) (?<!\b(?:Mr|Ms|Dr|St|No|vs)) (?<!\bMrs) (?<!\.[ge])
      [.!?] ["')\u201d]* [ \t]++ (?![a-z\r\n])
    | [\u3002\uff01\uff1f] \s*
    | \n++ (?![a-z])
    """,
    re.MULTILINE | re.VERBOSE,
)
_FULL_STOP = re.compile(r"""[.!?\u3002\uff01\uff1f]["')\u201d]*\Z""")
_STRUCTURE = re.compile(rf"{_BLOCK}|</?\w[^<>]*>|^\[\w+\]|^#|^\w+(?: \w+)?: ")
_LEAST_SENTENCE_CHARACTERS = 16


class Masker:
    """Swaps code and JSON for placeholders, so that no rule for prose can touch them."""

    def __init__(self, rewrite_json: Callable[[str], str] = str) -> None:
        self._rewrite_json = rewrite_json
        self._numbers: dict[str, int] = {}
        self._hidden: list[str] = []

    def hide(self, text: str) -> str:
        pieces, done, place = [], 0, 0
        while found := _VERBATIM.search(text, place):
            start, place = found.span()
            content = found[0]
            if found["json"]:
                try:  # On a slice, or each failure would count all the lines before it.
                    place = start + json.JSONDecoder().raw_decode(text[start:])[1]
                except (ValueError, RecursionError):
                    continue
                content = self._rewrite_json(text[start:place])
            pieces += [text[done:start], self._placeholder(content, bool(found["inline"]))]
            done = place
        return "".join(pieces) + text[done:]

    def reveal(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: self._hidden[int(found[1])], text)

    def _placeholder(self, content: str, inline: bool) -> str:
        if content not in self._numbers:
            self._numbers[content] = len(self._hidden)
            self._hidden.append(content)
        return f"{_INLINE if inline else _BLOCK}{self._numbers[content]}{_END}"


def paragraphs(text: str) -> list[str]:
    """They join up to the text again. None ends inside code."""
    masker = Masker()
    return [masker.reveal(each) for each in _cut(masker.hide(text), _PARAGRAPH_END)]


def sentences(text: str) -> list[str]:
    """Cuts at the ends of sentences and lines. The pieces join up to the text again."""
    return _cut(text, _SENTENCE_END)


def holds_block(hidden_text: str) -> bool:
    return _BLOCK in hidden_text


def is_sentence(hidden_text: str) -> bool:
    """Whether it is a whole sentence, which can go without breaking a label, a tag or a table."""
    bare = hidden_text.strip()
    whole = len(bare) >= _LEAST_SENTENCE_CHARACTERS and _FULL_STOP.search(bare)
    return bool(whole) and not _STRUCTURE.search(bare)


def join_without(pieces: list[str], dropped: set[int]) -> str:
    """A line or a paragraph that loses its last sentence still ends as it did."""
    kept: list[str] = []
    for index, piece in enumerate(pieces):
        gap = piece[len(piece.rstrip()) :]
        if index not in dropped:
            kept.append(piece)
        elif kept and (index == len(pieces) - 1 or "\n" in gap):
            kept[-1] = kept[-1].rstrip() + gap
    return "".join(kept)


def _cut(text: str, ending: re.Pattern[str]) -> list[str]:
    ends = [0, *(found.end() for found in ending.finditer(text)), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(ends) if start < end]
