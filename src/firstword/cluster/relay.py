"""Passes one reply from a replica to its client, and tries elsewhere until it has begun."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from time import monotonic

from pydantic_core import from_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from firstword.cluster.messages import Frame, Headers
from firstword.errors import EngineStopped
from firstword.records.record import Outcome
from firstword.serving.server import delivery
from firstword.serving.server.bodies import Json
from firstword.serving.server.refusals import ErrorFormat, Refusal
from firstword.serving.server.routes import error_format

# A request that brings a replica down must not go on to bring down all the others.
ATTEMPTS = 3


class Relay(Response):
    """`ask` sends the request to a replica. `ended` hears of it if no replica will record it."""

    def __init__(
        self,
        path: str,
        ask: Callable[[], AsyncGenerator[Frame]],
        silence_s: float,
        ended: Callable[[Outcome], None],
    ) -> None:
        self._path, self._ask, self._silence_s, self._ended = path, ask, silence_s, ended
        self._head: tuple[int, Headers] = (200, ())  # Held back, so that a retry has its own.
        self._streaming = self._started = self._finished = False
        self._first = self._latest = b""
        self._sent_s = monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        relaying = asyncio.create_task(self._relay())
        watching = asyncio.create_task(self._watch(receive, relaying))
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            await asyncio.wait([relaying])
            if not relaying.cancelled():
                relaying.result()
        finally:
            for task in (relaying, watching, keeping_alive):
                task.cancel()

    async def _relay(self) -> None:
        try:
            await self._try_replicas()
        except EngineStopped as error:
            self._ended(Outcome.STREAM_ERROR if self._started else Outcome.SERVER_ERROR)
            if not self._started:
                raise
            await self._break_off(Refusal.of(error))
        except asyncio.CancelledError:
            self._ended(Outcome.CANCELLED)
            raise

    async def _try_replicas(self) -> None:
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                await self._try_one()
                return
            except EngineStopped:
                if self._first or not attempts_left:
                    raise

    async def _try_one(self) -> None:
        """A node that loses its power closes no connection. Only its silence tells."""
        now_s = asyncio.get_running_loop().time
        try:
            async with aclosing(self._ask()) as frames, asyncio.timeout(self._silence_s) as silence:
                async for frame in frames:
                    silence.reschedule(None)  # A slow client is not the replica's fault.
                    await self._pass_on(frame)
                    silence.reschedule(now_s() + self._silence_s)
        except TimeoutError:
            if not self._finished:
                raise EngineStopped(f"No replica has answered for {self._silence_s:g} s.") from None

    async def _pass_on(self, frame: Frame) -> None:
        if frame.status:
            self._head = (frame.status, frame.headers)
            self._streaming = b"event-stream" in dict(frame.headers).get(b"content-type", b"")
            if self._started and not self._streaming:  # Refused, after a comment began the stream.
                message = from_json(frame.body)["error"]["message"]
                await self._break_off(Refusal(frame.status, message))
                return
        if frame.body:
            self._first, self._latest = self._first or frame.body, frame.body
        if frame.body or frame.last:
            await self._write(frame.body, last=frame.last)

    async def _break_off(self, refusal: Refusal) -> None:
        errors, response, number = error_format(self._path), None, 0
        if errors is ErrorFormat.RESPONSES and self._first:
            response = _events(self._first)[0]["response"]
            number = _events(self._latest)[-1]["sequence_number"] + 1
        await self._write(refusal.event(errors, response, number), last=True)

    async def _write(self, body: bytes, *, last: bool = False) -> None:
        self._sent_s, self._finished = monotonic(), last
        if not self._started:
            self._started, (status, headers) = True, self._head
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _keep_alive(self) -> None:
        while True:
            silent_since_s = self._sent_s
            await asyncio.sleep(silent_since_s + delivery.KEEP_ALIVE_S - monotonic())
            if self._sent_s == silent_since_s:
                self._sent_s = monotonic()
                if self._streaming and not self._finished:
                    await self._write(delivery.KEEP_ALIVE)

    async def _watch(self, receive: Receive, relaying: asyncio.Task[None]) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not self._finished:
            relaying.cancel()


def _events(sent: bytes) -> list[Json]:
    lines = sent.split(b"\n")
    return [from_json(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: ")]
