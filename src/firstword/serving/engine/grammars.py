"""Compiles grammars and computes their masks off the engine's thread.

A task whose mask is late sits out a step, so a slow grammar slows only its own reply.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from firstword.errors import InvalidRequest
from firstword.serving.text.constraints import GrammarMatcher

T = TypeVar("T")
Masks = list[bytes | None]

# Sitting out a step costs far more than this wait, in which nearly every mask is ready.
GRACE_S = 0.002


class GrammarPool:
    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called whenever some work has ended."""
        self._threads, self._wake = ThreadPoolExecutor(32, "grammar"), wake
        self._fresh: deque[Future[Any]] = deque()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future = self._threads.submit(work)
        self._fresh.append(future)
        future.add_done_callback(lambda _: self._wake())
        return future

    def compile(
        self, make: Callable[[], GrammarMatcher], grammars: Sequence["AsyncGrammar"]
    ) -> Future[None]:
        """Starts all the grammars from one compilation."""

        def start() -> None:
            masks = (matcher := make()).masks(())
            for grammar in grammars:
                grammar.start(matcher.copy(), masks)

        return self.submit(start)

    def settle(self) -> None:
        """Waits for the work submitted since the last call, while some ends every `GRACE_S`."""
        pending = {self._fresh.popleft() for _ in range(len(self._fresh))}
        while pending:
            done, pending = wait(pending, GRACE_S, FIRST_COMPLETED)
            if not done:
                return

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class AsyncGrammar:
    """The scheduler's `Constraint`. It exists before its grammar, so that prefill can start."""

    def __init__(self, pool: GrammarPool) -> None:
        self.failure: InvalidRequest | None = None
        self._pool = pool
        self._next: Future[Masks] = Future()  # The mask for the next token.
        self._busy = self._next  # The latest work on the matcher, which takes one thread at a time.

    def start(self, matcher: GrammarMatcher, masks: Masks) -> None:
        self._matcher = matcher
        self._next.set_result(masks)

    @property
    def ready(self) -> bool:
        return self._next.done()

    def masks(self, drafts: Sequence[int]) -> Masks:
        if drafts and self._busy.done():
            self._busy = self._pool.submit(partial(self._matcher.masks, tuple(drafts)))
            with suppress(TimeoutError):
                return self._busy.result(GRACE_S)
        return self._next.result()

    def advance(self, tokens: Sequence[int]) -> None:
        self._next = self._busy = self._pool.submit(partial(self._advance, self._busy, tokens))

    def _advance(self, earlier: Future[Masks], tokens: Sequence[int]) -> Masks:
        earlier.result()
        self._matcher.advance(tokens)
        masks = self._matcher.masks(())
        self.failure = self._matcher.failure
        return masks
