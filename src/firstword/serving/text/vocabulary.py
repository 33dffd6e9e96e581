"""A model's tokenizer, as the engine needs it."""

import re
from collections.abc import Sequence

from tokenizers import AddedToken, Tokenizer, normalizers

from firstword.errors import InvalidRequest
from firstword.serving.models.start_token import start_token_of

# Two of Unicode's noncharacters. Put inside a control marker they hide it from the tokenizer, which
# looks for markers first and then removes them along with its other normalizing.
_ESCAPE = "\ufdd0\ufdd1"
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# Some tokenizers do not flag even the markers of their turns as special. Those look like <|this|>.
_LIKE_A_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.controls = frozenset(token for token, added in self._added.items() if added.special)
        markers = [
            m for m in self._added.values() if m.special or _LIKE_A_MARKER.fullmatch(m.content)
        ]
        self._markers = re.compile("|".join(re.escape(m.content) for m in markers) or "(?!)")
        _unescape_after_markers(tokenizer, markers)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._alphabet = _byte_level_alphabet() if _is_byte_level(tokenizer) else None
        self.start_token = start_token_of(tokenizer)
        # SentencePiece puts a space before a text, which is not part of that text.
        self.adds_leading_space = self.spell(self.encode("a")).startswith(b" ")

    def encode(self, text: str, *, add_start: bool = False) -> list[int]:
        """Control markers become control tokens.

        `add_start` adds the BOS, if the model has one and the text does not begin with it.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(
                f"The text is not valid Unicode: it has a lone surrogate, {text[error.start]!a}."
            ) from None
        # The batch call is the one that releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        tokens: list[int] = encoding.ids
        if add_start and self.start_token is not None and tokens[:1] != [self.start_token]:
            tokens.insert(0, self.start_token)
        return tokens

    def escape(self, text: str) -> str:
        """Makes any control marker in somebody's words encode as plain text."""
        return self._markers.sub(lambda found: found[0][0] + _ESCAPE + found[0][1:], text)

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

    def name_of(self, token: int) -> str:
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


def _unescape_after_markers(tokenizer: Tokenizer, markers: Sequence[AddedToken]) -> None:
    """Has every marker looked for before any normalizing, which then removes the escapes."""
    tokenizer.add_tokens(
        [
            AddedToken(
                m.content, lstrip=m.lstrip, rstrip=m.rstrip, special=m.special, normalized=False
            )
            for m in markers
            if m.normalized
        ]
    )
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_ESCAPE, ""), *own])


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    """Such a tokenizer writes a space as U+0120, and its decoder turns that back."""
    return tokenizer.decoder is not None and tokenizer.decoder.decode(["a\u0120b"]) == "a b"


def _byte_level_alphabet() -> list[int]:
    """Byte-level BPE writes a printable Latin-1 byte as itself, and the rest from U+0100 on."""
    others = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return [*range(256), *others]
