"""Lets long work on a prompt or a grammar stop once nobody waits for it."""

import threading
from contextvars import ContextVar

# Whoever starts the work gives it an event, and sets that when the client has gone.
cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(Exception):
    """Nobody waits for this work any more."""


def check() -> None:
    if (event := cancelled.get()) is not None and event.is_set():
        raise Cancelled
