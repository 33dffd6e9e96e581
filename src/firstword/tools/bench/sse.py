"""Server-sent events, from bytes that arrive in pieces of any size."""

import re

_ONE_PLAIN_EVENT = re.compile(rb"data: ([^\r\n]*)\n\n").fullmatch  # As nearly every piece is.
_MOST_EVENT_BYTES = 1 << 24
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class EventParser:
    def __init__(self) -> None:
        self._rest = b""
        self._after_carriage_return = False

    def feed(self, piece: bytes) -> list[tuple[bytes, bytes]]:
        """The name and data of each event that this piece completes. Comments are dropped."""
        if not self._rest and (plain := _ONE_PLAIN_EVENT(piece)):
            self._after_carriage_return = False
            return [(b"", plain[1])]
        if self._after_carriage_return:
            piece = piece.removeprefix(b"\n")
        self._after_carriage_return = piece.endswith(b"\r")
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *blocks, self._rest = (self._rest + piece).split(b"\n\n")
        if len(self._rest) > _MOST_EVENT_BYTES:
            return [(b"error", b"An event is larger than 16 MiB.")]
        return [event for block in blocks if (event := _parse(block))]

    def finish(self) -> tuple[bytes, bytes] | None:
        """The last event of a server that leaves off the blank line after it."""
        return _parse(self._rest)

    @property
    def unparsed(self) -> bytes:
        return self._rest


def _parse(block: bytes) -> tuple[bytes, bytes] | None:
    name, lines = b"", []
    for line in block.removeprefix(_BYTE_ORDER_MARK).split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"event":
            name = value.strip()
        elif field in (b"data", b"error"):  # Older llama.cpp sends failures as `error:` lines.
            lines.append(value.removeprefix(b" "))
            name = field if field == b"error" else name
    return (name, b"\n".join(lines)) if lines or name == b"error" else None
