"""Bounds how many connections are open, and how long a silent one stays.

It extends a protocol class that uvicorn does not document, so uvicorn has a version ceiling.
"""

import asyncio
import re
import resource
from contextlib import suppress
from typing import Any

from starlette.requests import Request
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from firstword.errors import Overloaded
from firstword.serving.server.routes import refuse

_SPARE_FILES = 256  # For the model, the disk cache, and the connections that are being refused.
_SURPLUS_SILENCE_S = 2
_HTTP2_OFFER = re.compile(rb"\r\nupgrade: *h2c *(?=\r\n|\Z)", re.IGNORECASE)


def limited_protocol(wanted: int) -> type[asyncio.Protocol]:
    """uvicorn's own limit answers in plain text, and turns away those already connected too."""
    most = _make_room(wanted)

    async def turn_away(scope: Scope, receive: Receive, send: Send) -> None:
        reason = f"the limit of {most:,} connections (--max-connections) is reached"
        response = await refuse(Request(scope), Overloaded(reason, retry_after_s=1))
        response.headers["connection"] = "close"
        await response(scope, receive, send)

    class Limited(HttpToolsProtocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if len(self.connections) > most:
                self.app, self.timeout_keep_alive = turn_away, _SURPLUS_SILENCE_S
            self._close_if_silent()

        def data_received(self, data: bytes) -> None:
            """Java's client offers HTTP/2 with a request, whose body httptools would then drop."""
            if self._between_requests:
                head, blank, body = data.partition(b"\r\n\r\n")
                data = _HTTP2_OFFER.sub(b"", head) + blank + body
            super().data_received(data)
            if self._between_requests:
                self._close_if_silent()

        @property
        def _between_requests(self) -> bool:
            return self.cycle is None or self.cycle.response_complete

        def _close_if_silent(self) -> None:
            """uvicorn starts this timer only after a reply."""
            close = self.timeout_keep_alive_handler
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, close)

    return Limited


def _make_room(connections: int) -> int:
    """Raises the limit on open files, which is often 1,024. Says how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = connections + _SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return connections
    with suppress(ValueError, OSError):
        raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return min(connections, max(soft // 2, soft - _SPARE_FILES))
