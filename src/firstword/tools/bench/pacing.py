"""Precise timing on an event loop, and a measure of the loop's lag."""

import asyncio
import contextlib
import fcntl
import gc
import os
import resource
import time
from array import array
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

MOST_LAG_MS = 10.0  # At the 99th percentile. Past it, the results carry a warning.

_TIMER_ERROR_S = 0.001  # The loop's timers count whole milliseconds, and fire on either side.
_SAMPLE_EVERY_S = 0.005
_ENOUGH_FILES = 1 << 20
_FILES_IN_ADVANCE = 1 << 16


async def sleep_until(due_s: float) -> None:
    """Never early. The last moment is spent polling, during which other streams are still read."""
    while (left_s := due_s - time.perf_counter()) > 0:
        await asyncio.sleep(left_s - _TIMER_ERROR_S if left_s > 2 * _TIMER_ERROR_S else 0)


@contextlib.asynccontextmanager
async def watch_lag() -> AsyncIterator["array[float]"]:
    """Yields a growing list of how long a chunk would have waited to be read, in milliseconds."""
    lags_ms = array("f")

    async def sample() -> None:
        while True:
            due_s = time.perf_counter() + _SAMPLE_EVERY_S
            await asyncio.sleep(_SAMPLE_EVERY_S)
            late_s = time.perf_counter() - due_s
            lags_ms.append(max(0.0, late_s * 1000))
            while (late_s := late_s - _SAMPLE_EVERY_S) > 0:  # Samples missed in a stall.
                lags_ms.append(late_s * 1000)

    task = asyncio.create_task(sample())
    try:
        yield lags_ms
    finally:
        task.cancel()


def run_precisely(main: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Ctrl-C cancels `main`. Inside another event loop, as in a notebook, it gets a thread."""

    def run() -> T:
        with _gc_disabled(), asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            return runner.run(main())

    _allow_many_connections()
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()
    return run()


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """A generation-0 collection stops the loop for 10 ms under load. Requests leave no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard if hard > 0 else _ENOUGH_FILES, 10_240):  # macOS refuses more than that.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            break
    # Linux stops a process for milliseconds each time its table of files doubles. Grow it now.
    most_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _FILES_IN_ADVANCE)
    with contextlib.suppress(OSError), Path(os.devnull).open() as file:
        os.close(fcntl.fcntl(file, fcntl.F_DUPFD, most_files - 1))
