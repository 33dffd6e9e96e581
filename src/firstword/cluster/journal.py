"""Brings the records of every replica to one log, and to the Live page."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

from firstword.cluster.messages import Records
from firstword.records.record import RequestRecord
from firstword.serving.server.records import RECENT_RECORDS, with_prefix
from firstword.serving.server.request_log import RequestLog

_Unhashed = tuple[RequestRecord, Sequence[int], str]


class PendingRecords:
    """A replica's stand-in for a log. Its records leave with the next reply to end."""

    def __init__(self) -> None:
        self._waiting: deque[_Unhashed] = deque(maxlen=RECENT_RECORDS)

    def add(self, record: RequestRecord, prompt: Sequence[int], partition: str) -> None:
        self._waiting.append((record, prompt, partition))

    def take(self, salt: bytes | None) -> Records:
        """With one salt for all replicas, the log shows a prefix that they share as one."""
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        return [
            (partition, with_prefix(record, prompt, partition, salt) if salt else record)
            for record, prompt, partition in waiting
        ]


class Journal:
    def __init__(self, path: Path | None) -> None:
        self.recent: deque[tuple[str, RequestRecord]] = deque(maxlen=RECENT_RECORDS)
        self._log = RequestLog(path)
        self.salt = self._log.secret if path else None

    def add(self, records: Records) -> None:
        self.recent += records
        for _, record in records if self.salt else ():
            self._log.add_hashed(record)

    def close(self) -> None:
        self._log.close()
