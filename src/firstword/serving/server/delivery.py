"""Sends an exchange's result, and cancels the exchange if its client hangs up."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import monotonic

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from firstword.serving.server.exchange import Disconnected, Exchange

KEEP_ALIVE_S = 3.0
KEEP_ALIVE = b": waiting\n\n"

_INLINE_REPLY_TOKENS = 2_000  # A larger reply is built on a thread.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the first token back.
]


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(body, inf_nan_mode="null"), status, headers, "application/json")


def event(data: object) -> bytes:
    return b"data: " + to_json(data, inf_nan_mode="null") + b"\n\n"


def named_event(kind: str, /, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


class WholeReply(Response):
    """Waits for every choice to end, and then sends what `describe` makes of them."""

    def __init__(self, exchange: Exchange, describe: Callable[[], object]) -> None:
        self._exchange, self._describe = exchange, describe

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _watching(self._exchange, receive):
            await self._exchange.finish()
            if self._exchange.size_tokens() <= _INLINE_REPLY_TOKENS:
                response = self._build()
            else:
                self._exchange.find_miss()  # It is for this thread alone, and is remembered.
                response = await asyncio.to_thread(self._build)
            await response(scope, receive, send)

    def _build(self) -> Response:
        return json_response(self._describe())


class EventStream(Response):
    """Sends server-sent events, and a comment whenever there has been none for a while."""

    def __init__(self, exchange: Exchange, events: AsyncIterator[bytes]) -> None:
        self._exchange, self._events = exchange, events
        self._sent_s = monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(body: bytes) -> None:
            self._sent_s = monotonic()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        with _watching(self._exchange, receive):
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            keeping_alive = asyncio.create_task(self._keep_alive(write))
            try:
                async for body in self._events:
                    if body:
                        await write(body)
            finally:
                keeping_alive.cancel()
            await send({"type": "http.response.body", "body": b""})

    async def _keep_alive(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(self._sent_s + KEEP_ALIVE_S - monotonic())
            if monotonic() >= self._sent_s + KEEP_ALIVE_S:
                await write(KEEP_ALIVE)


async def until_disconnect(receive: Receive) -> None:
    """For a request whose body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


@contextmanager
def _watching(exchange: Exchange, receive: Receive) -> Iterator[None]:
    async def cancel_on_disconnect() -> None:
        await until_disconnect(receive)
        exchange.cancel()

    watcher = asyncio.create_task(cancel_on_disconnect())
    try:
        with suppress(Disconnected):
            yield
    finally:
        watcher.cancel()
        exchange.cancel()
