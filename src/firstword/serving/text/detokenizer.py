"""Turns tokens into text as they come, in whole characters."""

import codecs

from firstword.serving.text.vocabulary import Vocabulary


class Detokenizer:
    def __init__(
        self, vocabulary: Vocabulary, *, starts_text: bool, shown: frozenset[int] = frozenset()
    ) -> None:
        """`starts_text` is for a reply that is a text of its own, and not the rest of a prompt.

        Control tokens give no text, unless they are among those `shown`.
        """
        self._vocabulary, self._shown = vocabulary, shown
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = starts_text and vocabulary.adds_leading_space

    def add(self, token: int) -> str:
        if self._vocabulary.is_control(token) and token not in self._shown:
            return ""
        piece = self._vocabulary.bytes_of(token)
        if self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)
