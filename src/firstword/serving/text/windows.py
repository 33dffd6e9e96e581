"""Tokenizes a long text in windows, since a tokenizer takes hundreds of bytes for each token.

A window's first and last tokens may differ from those of the whole text. So windows overlap, and
are joined in the middle of the overlap, where both have the tokens that the overlap has by itself.
"""

import re
from collections.abc import Callable, Iterator, Sequence

WINDOW_CHARACTERS = 2**15
_OVERLAP_TOKENS = 64
_SPACES = re.compile(r"[^\S\r\n]*")


def encode_in_windows(
    text: str,
    encode: Callable[[str], list[int]],
    spell: Callable[[Sequence[int]], bytes],
    size: int = WINDOW_CHARACTERS,
) -> Iterator[list[int]]:
    """Yields at least one list. Together they are what `encode` would give for the whole text."""
    end = spaces_end = size
    ahead = ""

    def window(start: int) -> list[int]:
        return encode(text[start:end] + ahead)

    def look_ahead() -> str:
        """Where white space is split depends on whether a line ends in it, however far away."""
        nonlocal spaces_end
        if spaces_end <= end:
            spaces_end = found.end() if (found := _SPACES.match(text, end)) else end
        return (
            "\n" if spaces_end > end and text[spaces_end : spaces_end + 1] in ("\r", "\n") else ""
        )

    ahead = look_ahead()
    tokens = window(0)
    while end < len(text):
        for length in _overlap_lengths(tokens, spell, size // 2):
            start = end + len(ahead) - length
            overlap = window(start)
            half = len(overlap) // 2
            if half and tokens[half // 2 - len(overlap) :] == overlap[half // 2 :]:
                del tokens[half - len(overlap) :]
                break
        else:  # No tokens agree, as in a text that is normalized to nothing.
            start, half = end, 0
        yield tokens
        end += size
        ahead = look_ahead()
        tokens = window(start)[half:]
    yield tokens


def _overlap_lengths(
    tokens: Sequence[int], spell: Callable[[Sequence[int]], bytes], most: int
) -> Iterator[int]:
    """In characters. A run such as 1111 is split from its start, so an overlap must be in step.

    One that starts with a token usually is. The others allow for a space that the tokenizer puts
    first, for digits that go in threes, and for normalizing that changes lengths.
    """
    count = _OVERLAP_TOKENS
    while (length := len(spell(tokens[-count:]).decode(errors="ignore"))) > most and count > 1:
        count //= 2
    if length:
        yield from (length, length - 1)
        yield from range(length + 1, length + min(256, 8 * most // length))
