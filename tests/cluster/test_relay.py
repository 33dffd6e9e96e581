import asyncio
import json

import pytest

from firstword.cluster.messages import Frame
from firstword.cluster.relay import ATTEMPTS, Relay
from firstword.errors import EngineStopped
from firstword.records.record import Outcome
from firstword.serving.server import delivery
from tests.server.wire import CHAT, DIALECTS

TAKEN = Frame(status=200, headers=[(b"content-type", b"text/event-stream")])
WORD = Frame(body=b'data: {"word": 1}\n\n')
END = Frame(body=b"data: [DONE]\n\n", last=True)
REFUSED = Frame(status=429, body=b'{"error": {"message": "Too busy."}}', last=True)
DEATH = EngineStopped("It died.")
SILENCE_S = 0.2


def relay(*replicas, path=CHAT):
    """Each replica sends its frames, pauses for its numbers, and raises its errors."""
    scripts, sent, outcomes = iter(replicas), [], []

    async def ask():
        for item in next(scripts):
            if isinstance(item, Frame):
                yield item
            elif isinstance(item, Exception):
                raise item
            else:
                await asyncio.sleep(item)

    async def send(message):
        sent.append(message)

    asyncio.run(Relay(path, ask, SILENCE_S, outcomes.append)({}, asyncio.Future, send))
    head, *parts = sent
    assert [part["more_body"] for part in parts] == [True] * (len(parts) - 1) + [False]
    return head["status"], b"".join(part["body"] for part in parts), outcomes


@pytest.mark.parametrize("failure", [[DEATH], [TAKEN, DEATH], [TAKEN, 60], [60]])
def test_a_request_that_has_sent_nothing_is_tried_elsewhere(failure):
    assert relay(failure, [TAKEN, WORD, END]) == (200, WORD.body + END.body, [])


def test_a_retry_has_its_own_status():
    assert relay([TAKEN, DEATH], [REFUSED]) == (429, REFUSED.body, [])


@pytest.mark.parametrize("failure", [DEATH, 60])
def test_a_stream_that_has_begun_is_not_begun_again(failure):
    _, body, outcomes = relay([TAKEN, WORD, failure], [TAKEN, WORD, END])
    assert json.loads(body.removeprefix(WORD.body + b"data: "))["error"]["type"] == "server_error"
    assert outcomes == [Outcome.STREAM_ERROR]


def test_a_request_that_kills_replicas_is_given_up():
    with pytest.raises(EngineStopped):
        relay(*[[DEATH]] * ATTEMPTS, [TAKEN, END])


@pytest.mark.parametrize("path", DIALECTS)
def test_a_refusal_after_comments_is_an_error_event(monkeypatch, path):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_S", 0.01)
    status, body, _ = relay([TAKEN, 60], [REFUSED], path=path)
    assert status == 200
    assert body.startswith(delivery.KEEP_ALIVE)
    event = json.loads(body.rpartition(b"data: ")[2])
    assert event.get("error", event)["message"] == "Too busy."
