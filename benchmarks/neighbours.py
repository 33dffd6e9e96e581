"""A short question's first token, and the server's memory, beside one ill-behaved caller."""

import asyncio
import json
import random
import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Annotated, Any

import aiohttp
import typer
from yarl import URL

from benchmarks.servers import SMALL, Server, connected, firstword, named_command
from benchmarks.yardstick import Client, Prose, user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CACHE_BYTES = 256 * 10**6


@dataclass(frozen=True)
class Neighbour:
    """Its bodies are encoded before the clock starts, as it shares the client's event loop."""

    url: str
    session: aiohttp.ClientSession
    context_tokens: int

    def post(
        self, path: str, body: dict[str, Any], patience_s: float | None = None, **headers: str
    ) -> Coroutine[None, None, str]:
        content = json.dumps(body).encode()
        named = {name.replace("_", "-"): value for name, value in headers.items()}

        async def send() -> str:
            with suppress(TimeoutError):
                async with (
                    asyncio.timeout(patience_s),
                    self.session.post(self.url + path, data=content, headers=named) as response,
                ):
                    async for _ in response.content.iter_any():
                        pass
                    return str(response.status)
            return "hung up"

        return send()


Load = Callable[[Neighbour], list[Coroutine[None, None, str]]]


def tokens(count: int) -> list[int]:
    return random.choices(range(300, 20_000), k=count)


def chat(text: str, **options: Any) -> dict[str, Any]:
    return {"messages": user(text), **options}


def in_schema(schema: dict[str, Any], **options: Any) -> dict[str, Any]:
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return chat("Give JSON.", response_format=wanted, max_tokens=40, seed=1, **options)


def deep_schema(caller: Neighbour) -> list[Coroutine[None, None, str]]:
    links = {
        f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}, "required": ["a"]}
        for n in range(998)
    }
    definitions = {name: {"type": "object", **link} for name, link in links.items()}
    schema = {"$defs": definitions | {"d998": {"type": "string"}}, "$ref": "#/$defs/d0"}
    return [caller.post(CHAT, in_schema(schema))]


def slow_grammar(caller: Neighbour) -> list[Coroutine[None, None, str]]:
    nested = {"$ref": "#/$defs/a"}
    branches = [{"type": "array", "items": nested, "maxItems": most} for most in range(1, 201)]
    schema = {"$defs": {"a": {"anyOf": branches}}, **nested}
    return [caller.post(CHAT, in_schema(schema, n=32, logit_bias={"75": 100}))]  # Token 75 is "[".


def huge_header(caller: Neighbour) -> list[Coroutine[None, None, str]]:
    async def send() -> str:
        reader, writer = await asyncio.open_connection((url := URL(caller.url)).host, url.port)
        answer = asyncio.ensure_future(reader.readline())
        with suppress(OSError):
            writer.write(b"GET /health HTTP/1.1\r\nhost: localhost\r\nx-padding: ")
            for _ in range(640):
                writer.write(b"a" * 2**16)
                await writer.drain()
            writer.write(b"\r\n\r\n")
        try:
            return (await answer).decode()[9:12] or "closed"
        except OSError:
            return "closed"
        finally:
            writer.close()

    return [send()]


LOADS: dict[str, Load] = {
    "nobody": lambda _: [],
    "deep-schema": deep_schema,
    "slow-grammar": slow_grammar,
    "two-full-caches": lambda c: [
        c.post(COMPLETIONS, {"prompt": tokens(count), "max_tokens": 1})
        for count in (c.context_tokens - 20, c.context_tokens * 3 // 4)
    ],
    "relaxed-batch": lambda c: [
        c.post(
            COMPLETIONS,
            {"prompt": [tokens(1000) for _ in range(120)], "max_tokens": 1},
            x_slo_ttft_ms="3600000",
        )
    ],
    "many-choices": lambda c: [
        c.post(CHAT, chat("Write a long story.", n=128, max_tokens=1000, min_tokens=1000))
    ],
    "read-aheads": lambda c: [
        c.post(COMPLETIONS, {"prompt": [tokens(2000)] * 8, "n": 128, "max_tokens": 0})
        for _ in range(2)
    ],
    "impossible-pace": lambda c: [
        c.post(CHAT, chat("Write a story.", max_tokens=4000, ignore_eos=True), x_slo_tpot_ms="1")
    ],
    "large-reply": lambda c: [
        c.post(COMPLETIONS, {"prompt": [tokens(1000)] * 8, "n": 128, "echo": True, "max_tokens": 1})
    ],
    "huge-header": huge_header,
    "huge-prompt": lambda c: [c.post(CHAT, chat(" " * 270_000 + "1234567890" * 800_000))],
    "huge-tokenize": lambda c: [c.post("/tokenize", {"prompt": "1234567890" * 800_000})],
    "abandoned-bodies": lambda c: [
        c.post("/tokenize", {"prompt": "hello world, " * 300_000}, patience_s=0.2 * n)
        for n in range(1, 6)
    ],
}


def peak_bytes(server: Server) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


async def measure(name: str, command: str, seconds: float) -> str:
    """The cache is small, and what fills it counts towards the rise in memory."""
    cache = "64MB --max-wait 10s" if name == "two-full-caches" else f"{CACHE_BYTES // 10**6}MB"
    prose = Prose()
    command += f" --cache-memory {cache}"
    async with connected(command) as (server, client), aiohttp.ClientSession() as session:
        model = json.loads(await client.get("/v1/models"))["data"][0]
        await client.chat(user("Hello"), 4)
        before_bytes = peak_bytes(server)
        sends = LOADS[name](Neighbour(server.url, session, model["max_model_len"]))
        load = [asyncio.ensure_future(send) for send in sends]
        ttfts_ms = await ask_often(client, prose, seconds)
        rise_mb = (peak_bytes(server) - before_bytes) / 1e6
        ends = sorted({send.result() if send.done() else "running" for send in load})
        for send in load:
            send.cancel()
    figures = f"{median(ttfts_ms):,.0f} | {max(ttfts_ms):,.0f} | {rise_mb:,.0f}"
    return f"| `{name}` | {', '.join(ends)} | {figures} |"


async def ask_often(client: Client, prose: Prose, seconds: float) -> list[float]:
    """A request that fails has an infinite TTFT."""
    ttfts_ms, until_s = [], perf_counter() + seconds
    while perf_counter() < until_s:
        await asyncio.sleep(0.2)
        ttfts_ms.append((await client.chat(user(prose.question(20)), 4)).ttft_ms)
    return ttfts_ms


def main(
    loads: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(LOADS)}.")] = None,
    model: str = SMALL,
    server: Annotated[str | None, typer.Option(help="NAME=COMMAND, in place of this one.")] = None,
    seconds: float = 8,
) -> None:
    if unknown := set(loads or ()) - LOADS.keys():
        raise typer.BadParameter(f"there is no load {min(unknown)!r}")
    command = named_command(server)[1] if server else firstword(model)
    print("| Beside | Its status | Median TTFT, ms | Worst TTFT, ms | Peak memory's rise, MB |")
    print("| --- " * 5 + "|")
    for name in loads or LOADS:
        print(asyncio.run(measure(name, command, seconds)), flush=True)


if __name__ == "__main__":
    typer.run(main)
