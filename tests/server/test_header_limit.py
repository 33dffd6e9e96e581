import json
import socket
from http.client import HTTPResponse

import pytest

from firstword.serving.server.connections import HEAD_BYTES
from tests.server.wire import CHAT, body_for, call

START = b"GET /health HTTP/1.1\r\nhost: localhost\r\n"


def head(size_bytes):
    return (START + b"x-pad: ").ljust(size_bytes - 4, b"a") + b"\r\n\r\n"


def connect(server):
    host, port = server.url.removeprefix("http://").split(":")
    return socket.create_connection((host, int(port)), 60)


def exchange(connection, sent, piece_bytes=10**8):
    for start in range(0, len(sent), piece_bytes):
        connection.sendall(sent[start : start + piece_bytes])
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


@pytest.mark.parametrize("piece_bytes", [7, 10**8])
def test_the_limit_is_exact_and_for_each_request(server, piece_bytes):
    with connect(server) as connection:
        sizes = (HEAD_BYTES, HEAD_BYTES, HEAD_BYTES + 1)
        statuses = [exchange(connection, head(size), piece_bytes)[0] for size in sizes]
    assert statuses == [200, 200, 431]


@pytest.mark.parametrize(
    "sent",
    [head(20 * 2**20), START + b"a: b\r\n" * 20_000, b"GET /" + b"a" * 10**5, b"\r\n" * 10**5],
    ids=["one header", "many headers", "the line", "blank lines"],
)
def test_a_client_that_sends_on_still_reads_the_refusal(server, sent):
    with connect(server) as connection:
        status, body = exchange(connection, sent)
    assert (status, f"{HEAD_BYTES:,} bytes" in body["error"]["message"]) == (431, True)


def test_trailers_are_bounded_too(server):
    start = b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nx-pad: "
    with connect(server) as connection, pytest.raises(ConnectionError):
        exchange(connection, start + b"a" * 3 * HEAD_BYTES + b"\r\n\r\n")


def test_a_body_does_not_count(server):
    assert call(server, CHAT, body_for(CHAT, pad="a" * 10 * HEAD_BYTES)).status == 200
