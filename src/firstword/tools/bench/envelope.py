"""Most events of a stream differ only in their text, and can be read without parsing the rest."""

from typing import Self

import orjson


class Envelope:
    """The bytes around the text of one event, up to and including its quotes."""

    __slots__ = ("_after", "_before", "_string")

    def __init__(self, before: bytes, after: bytes) -> None:
        self._before, self._after = before + b'"', b'"' + after
        self._string = slice(len(before), -len(after))

    @classmethod
    def around(cls, text: str, event: bytes) -> Self | None:
        """None unless the text's place is certain: an escape could hide it, or a twin of it."""
        parts = event.split(orjson.dumps(text))
        return cls(*parts) if len(parts) == 2 and b"\\" not in event else None

    def open(self, event: bytes) -> str | None:
        """The text, if the event has this envelope around one JSON string."""
        if not (event.startswith(self._before) and event.endswith(self._after)):
            return None
        try:
            text: str = orjson.loads(event[self._string])
        except orjson.JSONDecodeError:
            return None
        return text
