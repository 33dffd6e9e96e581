"""Runs the server's routes on a forwarded request, and gives their reply as frames."""

import asyncio
from collections.abc import AsyncGenerator

from starlette.types import ASGIApp, Message

from firstword.cluster.messages import HEARTBEAT_S, ForwardedRequest, Frame
from firstword.serving.server.delivery import KEEP_ALIVE


async def frames(app: ASGIApp, forwarded: ForwardedRequest) -> AsyncGenerator[Frame]:
    """Closing it is a hang-up."""
    frame, ready = Frame(), asyncio.Event()
    unread = [{"type": "http.request", "body": forwarded.body}]

    async def receive() -> Message:
        if unread:
            return unread.pop()
        ready.set()  # A route listens for a hang-up once it has started its jobs.
        return await asyncio.Future()

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            frame.status, frame.headers = message["status"], message["headers"]
        elif message["body"] == KEEP_ALIVE:  # The gateway has its own timer.
            return
        else:
            frame.body += message["body"]
            frame.last = not message.get("more_body")
        ready.set()

    scope = {
        "type": "http",
        "method": forwarded.method,
        "path": forwarded.path,
        "query_string": forwarded.query,
        "headers": forwarded.headers,
        "state": {"tenant": forwarded.tenant},
    }
    answering = asyncio.ensure_future(app(scope, receive, send))
    answering.add_done_callback(lambda _: ready.set())
    try:
        while not frame.last:
            heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_S, ready.set)
            await ready.wait()
            heartbeat.cancel()
            ready.clear()
            if answering.done() and not frame.last:
                raise RuntimeError("A route left its reply unfinished.") from answering.exception()
            if not frame.last:
                full, frame = frame, Frame()
                yield full
        yield frame
    finally:
        answering.cancel()
