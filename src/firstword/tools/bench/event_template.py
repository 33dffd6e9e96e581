"""A fast path: most events of a stream differ only in their text, so only that is parsed."""

from typing import Self

import orjson


class EventTemplate:
    """The bytes around the text of one event, up to and including its quotes."""

    __slots__ = ("_after", "_before", "_string")

    def __init__(self, before: bytes, after: bytes) -> None:
        self._before, self._after = before + b'"', b'"' + after
        self._string = slice(len(before), -len(after))

    @classmethod
    def of(cls, text: str, event: bytes) -> Self | None:
        """None if `text` occurs twice in `event`, or if an escape could hide an occurrence."""
        parts = event.split(orjson.dumps(text))
        return cls(*parts) if len(parts) == 2 and b"\\" not in event else None

    def match(self, event: bytes) -> str | None:
        """The text, if the event is this template around one JSON string."""
        if not (event.startswith(self._before) and event.endswith(self._after)):
            return None
        try:
            text: str = orjson.loads(event[self._string])
        except orjson.JSONDecodeError:
            return None
        return text
