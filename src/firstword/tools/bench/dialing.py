"""Opening a connection, directly or through a proxy, with each step timed."""

import asyncio
import base64
import ipaddress
import socket
import ssl
import time
import urllib.request
from dataclasses import dataclass
from typing import Any

from aiohappyeyeballs import start_connection
from yarl import URL

_ADDRESSES_LAST_S = 10
_TRY_NEXT_ADDRESS_S = 0.25
_MOST_TUNNEL_HEAD_BYTES = 1 << 16


@dataclass(frozen=True, slots=True)
class Handshake:
    connect_ms: float
    tls_ms: float | None


class Dialer:
    def __init__(self, url: URL) -> None:
        self._url, self._proxy = url, find_proxy(url)
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._addresses: list[Any] = []
        self._look_up_at_s = 0.0

    async def dial(self, protocol: asyncio.Protocol) -> Handshake:
        loop, began_s = asyncio.get_running_loop(), time.perf_counter()
        if began_s >= self._look_up_at_s:
            peer = self._proxy or self._url
            self._addresses = await loop.getaddrinfo(
                peer.raw_host, peer.port, type=socket.SOCK_STREAM
            )
            self._look_up_at_s = began_s + _ADDRESSES_LAST_S
        sock = await start_connection(self._addresses, happy_eyeballs_delay=_TRY_NEXT_ADDRESS_S)
        try:
            if self._proxy and self._tls:
                await self._tunnel(sock)
        except BaseException:
            sock.close()
            raise
        connected_s, name = time.perf_counter(), self._url.raw_host if self._tls else None
        await loop.create_connection(
            lambda: protocol, sock=sock, ssl=self._tls, server_hostname=name
        )
        tls_ms = round((time.perf_counter() - connected_s) * 1000, 3) if self._tls else None
        return Handshake(round((connected_s - began_s) * 1000, 3), tls_ms)

    def request_line(self, method: str, url: URL) -> str:
        """With the proxy's credentials. A proxy that does not tunnel needs the whole URL."""
        forwarded = self._proxy and not self._tls
        target = url if forwarded else url.raw_path_qs
        lines = f"{method} {target} HTTP/1.1\r\n"
        return lines + self._proxy_credentials() if forwarded else lines

    async def _tunnel(self, sock: socket.socket) -> None:
        loop, place = asyncio.get_running_loop(), f"{self._url.host_subcomponent}:{self._url.port}"
        request = f"CONNECT {place} HTTP/1.1\r\nHost: {place}\r\n{self._proxy_credentials()}\r\n"
        await loop.sock_sendall(sock, request.encode())
        head = b""
        while b"\r\n\r\n" not in head and len(head) < _MOST_TUNNEL_HEAD_BYTES:
            if not (piece := await loop.sock_recv(sock, 4096)):
                break
            head += piece
        if head.split()[1:2] != [b"200"]:
            status = head.partition(b"\r\n")[0].decode(errors="replace")
            raise ConnectionError(f"The proxy refused to connect: {status}")

    def _proxy_credentials(self) -> str:
        found = basic_authorization(self._proxy) if self._proxy else None
        return f"Proxy-Authorization: {found}\r\n" if found else ""


def basic_authorization(url: URL) -> str | None:
    pair = base64.b64encode(f"{url.user}:{url.password or ''}".encode()).decode()
    return f"Basic {pair}" if url.user else None


def find_proxy(url: URL) -> URL | None:
    """From `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`. Never for this machine."""
    host = url.host or ""
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    proxy = urllib.request.getproxies().get(url.scheme)
    if local or not proxy or urllib.request.proxy_bypass(host):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")
