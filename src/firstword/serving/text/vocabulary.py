"""A model's tokenizer, as the engine needs it."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from io import StringIO
from itertools import chain

from tokenizers import AddedToken, Tokenizer, normalizers

from firstword.errors import InvalidRequest
from firstword.serving.models.start_token import start_token_of
from firstword.serving.text import cancellation
from firstword.serving.text.markers import ESCAPE, Escaper
from firstword.serving.text.windows import WINDOW_CHARACTERS, encode_in_windows

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# Some tokenizers do not flag even the markers of their turns as special. Those look like <|this|>.
_LIKE_A_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_WHITE_SPACE = "".join(
    c for c in map(chr, range(0x3001)) if c.isspace() and c not in "\x1c\x1d\x1e\x1f"
)


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.controls = frozenset(token for token, added in self._added.items() if added.special)
        markers = [
            m.content
            for m in self._added.values()
            if m.special or _LIKE_A_MARKER.fullmatch(m.content)
        ]
        self._markers = self.escaper(frozenset(markers))
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE, ""), *own])
        self._stripping = {m.content: m for m in self._added.values() if m.lstrip or m.rstrip}
        # Prompts share these objects. An int of its own would take 32 bytes for each token.
        self._ids = list(range(max(tokenizer.get_vocab_size(), *self._added, 0) + 1))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._alphabet = _byte_level_alphabet() if _is_byte_level(tokenizer) else None
        self.name_of = cache(self._name_of)
        self.start_token = start_token_of(tokenizer)
        # SentencePiece puts a space before a text, which is not part of that text.
        self.adds_leading_space = self.spell(self.encode("a")).startswith(b" ")

    def encode(self, text: str, *, add_start: bool = False) -> list[int]:
        """Control markers become control tokens.

        `add_start` adds the BOS, if the model has one and the text does not begin with it.
        """
        return list(chain.from_iterable(self.encode_in_pieces(text, add_start=add_start)))

    def encode_in_pieces(self, text: str, *, add_start: bool = False) -> Iterator[list[int]]:
        """The tokens of `encode`, from a bounded amount of work and memory at a time."""
        if len(text) > WINDOW_CHARACTERS and self._stripping:
            text = self._without_stripped_space(text)
        for tokens in encode_in_windows(text, self._encode_at_once, self.spell):
            if add_start and self.start_token is not None and tokens[:1] != [self.start_token]:
                tokens.insert(0, self.start_token)
            add_start = False
            yield tokens

    def escape(self, text: str) -> str:
        """Makes any control marker in somebody's words encode as plain text."""
        return self._markers.escape(text)

    def escaper(self, markers: Collection[str]) -> Escaper:
        """Has these looked for before any normalizing, which then removes the escapes."""
        self._tokenizer.add_tokens(
            [
                AddedToken(
                    m.content, lstrip=m.lstrip, rstrip=m.rstrip, special=m.special, normalized=False
                )
                for m in self._added.values()
                if m.normalized and m.content in markers
            ]
        )
        return Escaper(markers)

    def is_control(self, token: int) -> bool:
        return token in self.controls

    def bytes_of(self, token: int) -> bytes:
        """These need not be whole characters. A control token gives its marker."""
        piece: str = self._tokenizer.id_to_token(token) or ""
        if self._alphabet is not None:
            try:
                if token not in self._added:
                    return piece.translate(self._alphabet).encode("latin-1")
            except UnicodeEncodeError:  # Then the tokenizer's own decoder takes it as text too.
                pass
            return piece.encode()
        if byte := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return (piece if self.is_control(token) else piece.replace("\u2581", " ")).encode()

    def _name_of(self, token: int) -> str:
        """Its text. One that is only part of a character is written as OpenAI does it."""
        spelling = self.bytes_of(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def token_for(self, marker: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(marker)
        return token

    def spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self.bytes_of, tokens))

    def _encode_at_once(self, text: str) -> list[int]:
        cancellation.check()
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(
                f"The text is not valid Unicode: it has a lone surrogate, {text[error.start]!a}."
            ) from None
        # The batch call is the one that releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        try:
            return [self._ids[token] for token in encoding.ids]
        except IndexError:  # Its ids have gaps.
            return list(encoding.ids)

    def _without_stripped_space(self, text: str) -> str:
        """Some markers swallow the white space beside them, of which there may be many windows."""
        kept, start, strips = StringIO(newline=""), 0, ""
        for found in re.finditer("|".join(map(re.escape, self._stripping)), text):
            marker, between = self._stripping[found[0]], text[start : found.start()].lstrip(strips)
            kept.write((between.rstrip(_WHITE_SPACE) if marker.lstrip else between) + found[0])
            start, strips = found.end(), _WHITE_SPACE if marker.rstrip else ""
        return kept.getvalue() + text[start:].lstrip(strips)


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    """Such a tokenizer writes a space as U+0120, and its decoder turns that back."""
    return tokenizer.decoder is not None and tokenizer.decoder.decode(["a\u0120b"]) == "a b"


def _byte_level_alphabet() -> list[int]:
    """Byte-level BPE writes a printable Latin-1 byte as itself, and the rest from U+0100 on."""
    others = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return [*range(256), *others]
