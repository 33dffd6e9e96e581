"""Brings the records of every replica to one log, and to the Live page."""

import hmac
import logging
import secrets
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from firstword.cluster.messages import Records
from firstword.errors import FirstwordError
from firstword.records.record import Outcome, Prefix, RecordWriter, RequestRecord
from firstword.serving.server.exchange import Choice

_MOST_KEPT = 2000


class Outbox:
    """A replica's stand-in for a log. Its records leave with the next reply to end."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[RequestRecord, Choice]] = deque(maxlen=_MOST_KEPT)

    def add(self, record: RequestRecord, choice: Choice) -> None:
        self._waiting.append((record, choice))

    def take(self, salt: bytes | None) -> Records:
        """With one salt for all replicas, the log shows a prefix that they share as one."""
        taken = []
        while self._waiting:
            record, choice = self._waiting.popleft()
            partition = choice.job.partition
            if salt and record.outcome is not Outcome.INVALID:
                own_salt = hmac.digest(salt, ascii(partition).encode(), "sha256")
                record = replace(record, prefix=Prefix.of(choice.prompt_tokens, own_salt))
            taken.append((partition, record))
        return taken


class Journal:
    def __init__(self, path: Path | None) -> None:
        self.recent: deque[tuple[str, RequestRecord]] = deque(maxlen=_MOST_KEPT)
        self.salt = secrets.token_bytes(32) if path else None
        self._file = RecordWriter(path) if path else None
        self._writer = ThreadPoolExecutor(1, "request-log")
        self._failing = False

    def add(self, records: Records) -> None:
        self.recent += records
        if self._file:
            for _, record in records:
                self._writer.submit(self._write, self._file, record)

    def close(self) -> None:
        self._writer.shutdown()
        if self._file:
            self._file.close()

    def _write(self, file: RecordWriter, record: RequestRecord) -> None:
        try:
            file.write(record)
            self._failing = False
        except FirstwordError as error:
            if not self._failing:
                logging.getLogger(__name__).warning("%s", error)
            self._failing = True
