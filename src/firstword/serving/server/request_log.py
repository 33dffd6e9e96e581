"""Appends a record of each request to a file, on a thread of its own and without any text."""

import logging
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from firstword.errors import FirstwordError
from firstword.records.record import RecordWriter, RequestRecord
from firstword.serving.server.records import with_prefix


class RequestLog:
    def __init__(self, path: Path | None) -> None:
        """With no path, the records go to the subscribers alone."""
        self.secret = secrets.token_bytes(32)  # Never stored: with it, a guess could be tested.
        self.subscribers: list[Callable[[RequestRecord], None]] = []
        self._path, self._file = path, path and RecordWriter(path)
        self._identity = path and _identity(path)
        self._writer = ThreadPoolExecutor(1, "request-log")
        self._failing = False

    def add(self, record: RequestRecord, prompt: Sequence[int], partition: str) -> None:
        self._writer.submit(
            lambda: self._write(with_prefix(record, prompt, partition, self.secret))
        )

    def add_hashed(self, record: RequestRecord) -> None:
        self._writer.submit(self._write, record)

    def close(self) -> None:
        self._writer.shutdown()
        if self._file:
            self._file.close()

    def _write(self, record: RequestRecord) -> None:
        try:
            if self._path and self._file:
                if _identity(self._path) != self._identity:  # It was rotated, or deleted.
                    old, self._file = self._file, RecordWriter(self._path)
                    self._identity = _identity(self._path)
                    old.close()
                self._file.write(record)
            self._failing = False
        except FirstwordError as error:
            if not self._failing:
                logging.getLogger(__name__).warning("%s", error)
            self._failing = True
        for subscriber in self.subscribers:
            subscriber(record)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
