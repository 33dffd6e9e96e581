"""Listens on a port, and serves until told to stop."""

import errno
import gc
import ipaddress
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
import uvloop
from starlette.types import ASGIApp

from firstword.errors import FirstwordError
from firstword.serving.server import limits
from firstword.serving.server.connections import LimitedSocket, limited_protocol
from firstword.settings import ServerOptions

DRAIN_S = 120


def bind(host: str, port: int) -> socket.socket:
    """Comes before the model is loaded, so that a busy port is reported at once."""
    with _explained(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(
    app: ASGIApp,
    listener: socket.socket,
    when_ready: Callable[[], None],
    most_connections: int = ServerOptions.max_connections,
) -> None:
    """SIGTERM or Ctrl-C stops new connections, and lets replies under way end."""
    uvloop.run(serve_on_this_loop(app, listener, when_ready, most_connections))


async def serve_on_this_loop(
    app: ASGIApp, listener: socket.socket, when_ready: Callable[[], None], most_connections: int
) -> None:
    config = uvicorn.Config(
        app,
        http=limited_protocol(most_connections),
        ws=LimitedSocket,
        ws_max_size=limits.BODY_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # Some clients answer pings only while they await a reply.
        lifespan="off",
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=limits.SILENCE_S,
        timeout_graceful_shutdown=DRAIN_S,
    )
    config.load()
    server = uvicorn.Server(config)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises it again once it has drained.
        signal.signal(number, server.handle_exit)
    sys.setswitchinterval(0.0005)  # How long the engine may wait for the GIL after a step.
    gc.freeze()  # Later collections skip all that start-up made.
    with _explained(*listener.getsockname()[:2]):
        listener.listen(config.backlog)
    when_ready()
    await server.serve([listener])


@contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise FirstwordError(f"Port {port} is in use. Choose another with --port.") from None
        raise FirstwordError(f"Cannot listen on {host}, port {port}: {error}.") from None
