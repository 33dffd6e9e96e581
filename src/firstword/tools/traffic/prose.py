"""English of any length in tokens, cut from the text that ships beside this module."""

import bisect
import itertools
import random
import re
from collections.abc import Callable, Iterable, Sequence
from importlib import resources

from firstword.tools.traffic.workload import TAG_TOKENS, Part

TokenEnds = Callable[[str], Sequence[int]]  # Where in a text each of its tokens ends.

_WORDS_BEFORE_A_JUMP = 100
_LONGEST_TAG_WORD = 5


def guess_token_ends(text: str) -> list[int]:
    """Modern vocabularies hold most English words whole, and each punctuation mark as one token."""
    return [piece.end() for piece in re.finditer(r"\w{1,11}|[^\w\s]", text)]


class Prose:
    def __init__(self, token_ends: TokenEnds = guess_token_ends) -> None:
        self._token_ends = token_ends
        self._words = resources.files(__package__).joinpath("prose.txt").read_text("utf-8").split()
        ends = token_ends(" ".join(self._words))
        borders = itertools.accumulate((len(word) + 1 for word in self._words), initial=-1)
        self._tokens_before = [bisect.bisect_right(ends, border) for border in borders]
        self._sentence_starts = [
            index for index in range(len(self._words)) if self._words[index - 1].endswith(".")
        ]
        self._tag_words = sorted(
            {
                word
                for index, word in enumerate(self._words)
                if word.isalpha() and word.islower() and len(word) <= _LONGEST_TAG_WORD
                if self._tokens_between(index, index + 1) == 1
            }
        ) or sorted(set(filter(str.isalpha, self._words)))

    def count(self, text: str) -> int:
        return len(self._token_ends(text))

    def write(
        self, parts: Iterable[Part], salt: str, *, scale: float = 1.0, less_tokens: float = 0.0
    ) -> str:
        """Join the parts, for a server that counts `scale` tokens where this counts one.

        `less_tokens` is taken off the first passage, to leave room for a chat template. Each
        passage's rounding error is carried into the next, so that errors do not add up.
        """
        texts, owed, last = [], -less_tokens / scale, None
        for part in parts:
            if isinstance(part, str):
                texts.append(part)
                continue
            owed, last = owed + part.tokens / scale, part
            if owed >= 1:
                text, tokens = self._passage(part.key, salt, round(owed))
                texts.append(text)
                owed -= tokens
        if last and not texts:
            return self.tag(last.key, salt)
        return " ".join(texts)

    def tag(self, key: str, salt: str) -> str:
        return self._passage(key, salt, TAG_TOKENS)[0]

    def _passage(self, key: str, salt: str, tokens: int) -> tuple[str, int]:
        words = random.Random(f"{salt} {key}").choices(self._tag_words, k=min(TAG_TOKENS, tokens))
        written, jumps = len(words), random.Random(key)
        while written < tokens:
            start = jumps.choice(self._sentence_starts)
            enough = bisect.bisect_left(
                self._tokens_before, self._tokens_before[start] + tokens - written
            )
            end = min(enough, self._sentence_start_after(start + _WORDS_BEFORE_A_JUMP))
            words += self._words[start:end]
            written += self._tokens_between(start, end)
        return " ".join(words), written

    def _sentence_start_after(self, word: int) -> int:
        index = bisect.bisect_left(self._sentence_starts, word)
        starts = self._sentence_starts
        return starts[index] if index < len(starts) else len(self._words)

    def _tokens_between(self, start: int, end: int) -> int:
        return self._tokens_before[end] - self._tokens_before[start]
