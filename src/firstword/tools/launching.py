"""Starts a server on loopback, with no shell, and stops all that it started and nothing else."""

import http.client
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO

import psutil

from firstword.config_file import differences
from firstword.errors import FirstwordError
from firstword.settings import Settings

_HOST = "127.0.0.1"
_GRACE_S = 5.0
_LAST_WORDS_BYTES = 2000


class ServerFailed(FirstwordError):
    """It crashed or hung, which says something of its settings."""


@dataclass(frozen=True, slots=True)
class Command:
    words: Callable[[int], Sequence[str]]  # For a port.
    environment: Mapping[str, str] = field(default_factory=dict)
    start_timeout_s: float = 600.0


@dataclass(frozen=True, slots=True)
class Server:
    port: int
    _process: subprocess.Popen[bytes]
    _output: IO[bytes]
    _family: set[psutil.Process] = field(default_factory=set)

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.port}"

    @property
    def pid(self) -> int:
        return self._process.pid

    def ask(self, method: str, path: str, body: bytes | None, timeout_s: float) -> bytes:
        """Raises OSError unless it answers with 200."""
        with closing(http.client.HTTPConnection(_HOST, self.port, timeout_s)) as connection:
            try:
                connection.request(method, path, body, {"Content-Type": "application/json"})
                if (response := connection.getresponse()).status != 200:
                    raise OSError(f"it answered {response.status}")
                return response.read()
            except http.client.HTTPException as error:
                raise OSError(repr(error)) from None

    def resident_bytes(self) -> int:
        total = 0
        for process in self.family():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def check_alive(self) -> None:
        if (status := self._process.poll()) is not None:
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
            last_line = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ServerFailed(f"it ended with status {status}. {last_line}".strip())

    def stop(self) -> None:
        """Its process group, and those of its descendants that left the group."""
        try:
            self._signal(signal.SIGTERM)
        finally:
            self._signal(signal.SIGKILL)

    def family(self) -> set[psutil.Process]:
        """All that were ever seen, since a crash would leave them without a parent to ask."""
        with suppress(psutil.Error):
            if self._process.poll() is None:
                leader = psutil.Process(self.pid)
                self._family.update([leader, *leader.children(recursive=True)])
        return self._family.copy()

    def _signal(self, number: int) -> None:
        family = self.family()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
        for process in family:
            with suppress(psutil.Error, ProcessLookupError):  # It knows a number that was reused.
                if os.getpgid(process.pid) != self.pid:
                    process.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_S)


def unwind_on_signals() -> None:
    """As on Ctrl-C, so that a launched server is stopped too. What `nohup` ignores stays so."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def own_command(settings: Settings) -> Command:
    """With no disk cache, which would carry one trial's prompts into the next."""
    values = differences(replace(settings, cache_dir=None), Settings(model=settings.model))
    flags = [f"--{name}={value}" for name, value in values.items()]
    serve = [sys.executable, "-m", "firstword", "serve", *flags]
    return Command(
        lambda port: [*serve, f"--port={port}", "--", settings.model], {"FIRSTWORD_API_KEY": ""}
    )


@contextmanager
def launched(command: Command) -> Iterator[Server]:
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = command.words(port)
    with tempfile.TemporaryFile("a+b") as output:
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **command.environment},
                start_new_session=True,
            )
        except OSError as error:
            raise FirstwordError(f"Cannot run {shlex.quote(words[0])}: {error.strerror}.") from None
        server = Server(port, process, output)
        try:
            _wait_until_ready(server, command.start_timeout_s)
            yield server
        finally:
            server.stop()


def _wait_until_ready(server: Server, timeout_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    while (left_s := deadline_s - time.monotonic()) > 0:
        server.family()
        server.check_alive()
        with suppress(OSError):
            server.ask("GET", "/v1/models", None, min(left_s, _GRACE_S))
            return
        time.sleep(0.05)
    raise ServerFailed(f"it was not ready after {timeout_s:g} s.")
