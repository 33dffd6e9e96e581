"""Appends a record of each request to a file, on a thread of its own and without any text."""

import hmac
import logging
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from firstword.errors import FirstwordError
from firstword.records.record import Outcome, Prefix, RecordWriter, RequestRecord
from firstword.serving.server.exchange import Choice


class RequestLog:
    def __init__(self, path: Path) -> None:
        self._file = RecordWriter(path)
        self._salt = secrets.token_bytes(32)  # Never stored: with it, a guess could be tested.
        self._writer = ThreadPoolExecutor(1, "request-log")
        self._failing = False

    def add(self, record: RequestRecord, choice: Choice) -> None:
        self._writer.submit(self._write, record, choice)

    def close(self) -> None:
        self._writer.shutdown()
        self._file.close()

    def _write(self, record: RequestRecord, choice: Choice) -> None:
        if record.outcome is not Outcome.INVALID:
            salt = hmac.digest(self._salt, ascii(choice.job.partition).encode(), "sha256")
            record = replace(record, prefix=Prefix.of(choice.prompt_tokens, salt))
        try:
            self._file.write(record)
            self._failing = False
        except FirstwordError as error:
            if not self._failing:
                logging.getLogger(__name__).warning("%s", error)
            self._failing = True
