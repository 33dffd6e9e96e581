from queue import SimpleQueue

import pytest

from firstword.records.record import Outcome, RequestRecord
from firstword.serving.server.request_log import RequestLog


@pytest.mark.parametrize("how", ["renamed", "replaced", "deleted", "truncated"])
def test_a_log_that_is_rotated_goes_on_under_its_name(tmp_path, how):
    path, written = tmp_path / "log.jsonl", SimpleQueue()
    log = RequestLog(path)
    log.subscribers.append(written.put)
    log.add(RequestRecord(arrival_s=1, outcome=Outcome.OK), [1], "")
    written.get(timeout=60)
    if how == "deleted":
        path.unlink()
    elif how != "truncated":
        path.rename(tmp_path / "log.1")
    if how in ("replaced", "truncated"):
        path.write_text("")
    log.add(RequestRecord(arrival_s=2, outcome=Outcome.OK), [1], "")
    log.close()
    [line] = path.read_text().splitlines()
    assert line.startswith("{") and '"arrival_s":2' in line
