import json

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from firstword.serving.server import limits
from firstword.serving.server.connections import FRAMES_A_SECOND
from firstword.serving.server.openai.responses.websocket import MOST_LANES, MOST_UNANSWERED
from tests.server.watching import prose, wait_until
from tests.server.wire import (
    RESPONSES,
    answered,
    ask,
    body_for,
    call,
    create,
    kinds,
    open_socket,
    until_end,
)

SHORT = {"input": "Hi", "max_output_tokens": 3, "temperature": 0}
ENDLESS = {"input": "Hi", "max_output_tokens": 4000, "ignore_eos": True}
ANN, BOB = ({"authorization": f"Bearer {key}"} for key in ("ann", "bob"))


def running(server):
    lines = call(server, "/metrics").text.splitlines()
    name = "firstword_num_requests_running"
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def refused(server, headers):
    with pytest.raises(InvalidStatus) as raised, open_socket(server, headers):
        pass
    response = raised.value.response
    return response.status_code, json.loads(response.body)["error"]["message"]


def test_the_official_client_gets_the_events_of_a_stream(client):
    streamed = list(client.responses.create(model="", stream=True, **SHORT))
    with client.responses.connect() as connection:
        connection.send({"type": "response.create", **SHORT})
        events = [connection.recv()]
        while events[-1].type not in ("response.incomplete", "error"):
            events.append(connection.recv())
    assert kinds(events) == kinds(streamed)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = (event.delta for event in events if event.type == "response.output_text.delta")
    assert "".join(deltas) == streamed[-1].response.output_text
    assert events[-1].response.output_text == streamed[-1].response.output_text
    assert client.responses.retrieve(events[-1].response.id).status == "incomplete"


def test_only_its_own_socket_continues_an_unstored_response(server):
    with open_socket(server) as own, open_socket(server) as other:
        first = answered(own, input=prose(30, "socket"), generate=False, store=False)
        continued = SHORT | {"previous_response_id": first["id"], "store": False}
        create(other, **continued, stream_id="a")
        (event,) = until_end(other)
        assert (event["status"], event["stream_id"]) == (400, "a")
        assert event["error"]["code"] == "previous_response_not_found"
        usage = answered(own, **continued, stream_id="fork")["usage"]
    assert usage["input_tokens"] > first["usage"]["input_tokens"]
    assert usage["input_tokens_details"]["cached_tokens"] > 30


def test_a_lane_keeps_its_order_others_pass_it_and_closing_cancels(server):
    with open_socket(server, max_queue=None) as socket:
        create(socket, **ENDLESS, stream_id="slow")
        create(socket, **SHORT, stream_id="slow")
        create(socket, **SHORT | {"max_output_tokens": 9}, stream_id="quick")
        events = until_end(socket)
        assert events[-1]["stream_id"] == "quick"
        begun = [event["stream_id"] for event in events if event["type"] == "response.created"]
        assert begun.count("slow") == 1
    wait_until(lambda: running(server) == 0)


@pytest.mark.parametrize(
    "message",
    [
        "{",
        "[]",
        b"\xff",
        '{"type": "response.steer"}',
        '{"type": "response.create", "input": 1}',
        '{"type": "response.create", "input": "Hi", "stream_id": 1}',
        '{"type": "response.create", "input": "Hi", "background": true}',
    ],
)
def test_a_fault_is_an_event_and_the_socket_goes_on(server, message):
    with open_socket(server) as socket:
        socket.send(message)
        (event,) = until_end(socket)
        assert (event["status"], event["error"]["type"]) == (400, "invalid_request_error")
        assert answered(socket, **SHORT)["output"]


def test_a_socket_has_limits_on_lanes_and_waiting_requests(server):
    with open_socket(server, max_queue=None) as socket:
        for number in range(MOST_LANES + 1):
            create(socket, stream_id=str(number))
            (event,) = until_end(socket)
        assert event["error"]["code"] == "websocket_stream_limit_reached"
        for _ in range(MOST_UNANSWERED + 1):
            create(socket, **ENDLESS)
        assert until_end(socket)[-1]["status"] == 429


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        (b"\x81\xff" + (limits.BODY_BYTES + 1).to_bytes(8) + bytes(4), str(limits.BODY_BYTES)),
        ((b"\x8a\x80" + bytes(4)) * (2 * FRAMES_A_SECOND + 1), "frames a second"),
    ],
    ids=["the start of a large message", "empty pongs"],
)
def test_a_socket_that_sends_too_much_is_closed_with_the_reason(server, sent, named):
    with open_socket(server) as socket:
        socket.socket.sendall(sent)
        with pytest.raises(ConnectionClosed, match=named):
            socket.recv(30)


def test_guards_and_draining_are_those_of_http_and_the_store_can_be_off(start_server):
    flags = ("--api-key", "ann", "--response-store", "0", "--max-connections", 2)
    with start_server(*flags) as server:
        assert refused(server, BOB)[0] == 401
        assert refused(server, ANN | {"origin": "https://evil.example"})[0] == 403
        reply = ask(server, RESPONSES, body_for(RESPONSES), ANN)
        assert (reply["store"], call(server, f"{RESPONSES}/{reply['id']}", None, ANN).status) == (
            False,
            404,
        )
        with open_socket(server, ANN) as busy, open_socket(server, ANN) as idle:
            status, message = refused(server, ANN)
            assert (status, "--max-connections" in message) == (429, True)
            first = answered(busy, **SHORT)
            create(busy, **ENDLESS | {"max_output_tokens": 60}, previous_response_id=first["id"])
            busy.recv(120)
            server.process.terminate()
            assert until_end(busy)[-1]["response"]["usage"]["output_tokens"] == 60
            for socket in (busy, idle):
                with pytest.raises(ConnectionClosed, match="1012"):
                    socket.recv(30)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.output
