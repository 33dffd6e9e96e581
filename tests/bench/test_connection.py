"""HTTP itself, against servers and proxies that send raw bytes."""

import asyncio
import ssl

import pytest
import trustme
from yarl import URL

from firstword.tools.bench.connection import ConnectionPool, HttpResponse
from firstword.tools.bench.pacing import run_precisely

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"


def get(url_of, converse, times=1):
    async def main():
        async def converse_and_close(reader, writer):
            try:
                await converse(reader, writer)
            finally:
                writer.close()

        async with await asyncio.start_server(converse_and_close, "127.0.0.1", 0) as server:
            url = url_of(URL(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"))
            with ConnectionPool(url) as pool:
                for _ in range(times):
                    await pool.send(pool.head("GET", url, {}), b"", response := HttpResponse())
            return response

    return run_precisely(main)


def saying(raw):
    async def converse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(raw)

    return converse


@pytest.mark.parametrize(
    "raw",
    [
        OK.replace(b"Content", b"Connection: close\r\nContent"),
        b"HTTP/1.0 200 OK\r\n\r\nhi",
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n\r\nhi",
    ],
)
def test_a_body_is_whole_however_its_end_is_marked_and_a_closed_connection_is_not_reused(raw):
    response = get(lambda url: url, saying(raw), times=2)
    assert (response.status, response.body) == (200, b"hi")
    assert response.handshake


@pytest.mark.parametrize(("raw", "cause"), [(b"SSH-2.0\r\n", "not HTTP"), (OK[:-1], "closed")])
def test_what_is_not_a_whole_response_is_an_error(raw, cause):
    with pytest.raises(OSError, match=cause):
        get(lambda url: url, saying(raw))


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_is_asked_to_forward_or_to_tunnel(scheme, monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    received = []

    def behind_the_proxy(url):
        proxy = url.with_user("me").with_password("pw")
        monkeypatch.setattr("firstword.tools.bench.dialing.find_proxy", lambda _: proxy)
        return url.with_scheme(scheme) / "models"

    async def proxy_and_server(reader, writer):
        received.append(await reader.readuntil(b"\r\n\r\n"))
        if scheme == "https":
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await writer.start_tls(tls)
            received.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(OK)

    assert get(behind_the_proxy, proxy_and_server).body == b"hi"
    assert received[0].startswith(b"CONNECT 127.0.0.1:" if scheme == "https" else b"GET http://127")
    assert b"Proxy-Authorization: Basic bWU6cHc=" in received[0]
    assert not any(b"Proxy-" in head for head in received[1:])
