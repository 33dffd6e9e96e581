"""A fleet of two replicas: its routing, its hop and its faults."""

import asyncio
import json
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any, Literal

import psutil
import typer

from benchmarks import yardstick
from benchmarks.servers import SMALL, Server, connected, firstword, metric, running
from benchmarks.yardstick import Client, Prose, Reply, TextFile, percentile, show, system, user

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False)
FLEET = firstword(SMALL, "--replicas 2 --threads 1")

# `firstword`, with Ray Serve's default router in place of ours and nothing else changed.
_WITH_RAYS_ROUTER = """
import os
from unittest.mock import patch
from firstword.cli import main
from firstword.cluster.confinement import NO_LOOK_UPS
from firstword.cluster.switches import SHORT_HOP
os.environ |= NO_LOOK_UPS | SHORT_HOP
from ray.serve.config import RequestRouterConfig
default = RequestRouterConfig().request_router_class
with patch("firstword.cluster.deployments.TicketRouter", default):
    main()
"""
ROUTERS = {
    "Firstword": FLEET,
    "Ray's default": FLEET.replace("-m firstword", f"-c {shlex.quote(_WITH_RAYS_ROUTER)}"),
}


@app.command()
def routing(
    workload: Literal["voice", "library"],
    rate: float = 0.5,
    seconds: float = 50,
    seed: int = 1,
    text: TextFile = None,
) -> None:
    """A yardstick workload, routed by Firstword and by Ray Serve's default."""
    plan = yardstick.LOADED[workload](Prose(text, seed), rate, seconds)
    for router, command in ROUTERS.items():
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log.jsonl")
            with running(f"{command} --request-log {log}") as server:
                [figures] = asyncio.run(yardstick.run(server.url, plan)).values()
            records = [json.loads(line) for line in log.read_text().splitlines()]
        found = _histories_found(records, whole_turns=workload == "voice")
        show(workload, router=router, with_history=len(found), found_it=sum(found), **figures)


def _histories_found(records: list[dict[str, Any]], *, whole_turns: bool) -> list[bool]:
    """For each request that goes on from an earlier one, whether all that they share was cached.

    With `whole_turns` it must go on from the whole of an earlier turn, and not only its start.
    """
    found, earlier = [], []
    for record in sorted(records, key=lambda record: record["arrival_s"]):
        hashes, tokens = record["prefix"]["hashes"], record["tokens"]
        shared_tokens = 0
        for before in earlier:
            runs = len(set(hashes) & set(before["prefix"]["hashes"]))
            if not whole_turns:
                shared_tokens = max(shared_tokens, runs * record["prefix"]["run_tokens"])
            elif runs >= len(before["prefix"]["hashes"]) - 1 and before["tokens"]["output"] > 1:
                shared_tokens = max(shared_tokens, before["tokens"]["prompt"] - 1)
        if shared_tokens and tokens["asked_output"] > 1:
            found.append(tokens["cached"] >= shared_tokens)
        earlier.append(record)
    return found


@app.command()
def hop(
    url: Annotated[str | None, typer.Option(help="A running fleet, as from `serve run`.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 80,
    text: TextFile = None,
) -> None:
    """What the gateway adds. A single server and the fleet take turns at the same prompts."""
    asyncio.run(_hop(Prose(text), url, rounds))


async def _hop(prose: Prose, url: str | None, rounds: int) -> None:
    async with AsyncExitStack() as stack:
        _, single = await stack.enter_async_context(connected(firstword(SMALL, "--threads 1")))
        fleet_url = url or stack.enter_context(running(FLEET)).url
        fleet = await stack.enter_async_context(Client(fleet_url))
        for name, start in (("short", []), ("cached", system(prose.passage(1000)))):
            ttfts_ms: dict[Client, list[float]] = {single: [], fleet: []}
            for _ in range(rounds + 1):  # The first fills the cache.
                messages = start + user(prose.passage(12))
                for client, own in ttfts_ms.items():
                    own.append((await client.chat(messages, 4)).ttft_ms)
                    await asyncio.sleep(0.15)  # The server reads the finished turn ahead.
            single_ms, fleet_ms = (percentile(own[1:], 0.5) for own in ttfts_ms.values())
            show(name, single_ms=single_ms, fleet_ms=fleet_ms, added_ms=fleet_ms - single_ms)


@app.command()
def kill(times: int = 3, text: TextFile = None) -> None:
    """How requests end while replicas are killed."""

    async def measure() -> None:
        async with connected(FLEET) as (server, client):
            returns_s = []
            async with _callers(client, Prose(text), count=12) as endings:
                for _ in range(times):
                    await asyncio.sleep(3)
                    min(_replicas(server), key=psutil.Process.create_time).kill()
                    await _seconds_until(client, replicas=1)
                    returns_s.append(await _seconds_until(client, replicas=2))
            retries = await metric(client, "request_retries_total")
            show("kill -9", **endings, retries=retries, back_after_s=returns_s)

    asyncio.run(measure())


@app.command()
def scale(text: TextFile = None) -> None:
    """How requests end while the fleet scales from one replica to two, and back."""

    async def measure(prose: Prose) -> None:
        async with connected(firstword(SMALL, "--min-replicas 1 --max-replicas 2")) as (_, client):
            async with _callers(client, prose, count=12) as endings:
                after_s = await _seconds_until(client, replicas=2)
            show("scaling up", after_s=after_s, **endings)
            async with _callers(client, prose, count=2, max_tokens=600) as endings:
                after_s = await _seconds_until(client, replicas=1)
            show("scaling down", after_s=after_s, **endings)

    asyncio.run(measure(Prose(text)))


@asynccontextmanager
async def _callers(
    client: Client, prose: Prose, count: int, max_tokens: int = 16
) -> AsyncIterator[Counter[str]]:
    """Each asks again as soon as it has its reply. The count is whole once the block has ended."""
    endings, stopping = Counter(lost=0), asyncio.Event()

    async def call() -> None:
        while not stopping.is_set():
            reply = await client.chat(user(prose.passage(200)), max_tokens, ignore_eos=True)
            endings[_ending(reply)] += 1

    calls = asyncio.gather(*(call() for _ in range(count)))
    try:
        yield endings
    finally:
        stopping.set()
        await calls


def _ending(reply: Reply) -> str:
    if not reply.error:
        return "whole"
    return "error_event" if reply.text and reply.error.startswith("ErrorEvent") else "lost"


async def _seconds_until(client: Client, replicas: int) -> float:
    began_s = perf_counter()
    while await metric(client, "replicas") != replicas:
        if perf_counter() > began_s + 150:
            sys.exit(f"The fleet did not come to {replicas} replicas.")
        await asyncio.sleep(0.25)
    return round(perf_counter() - began_s, 1)


def _replicas(server: Server) -> list[psutil.Process]:
    found = []
    for child in server.process.children(recursive=True):
        with suppress(psutil.Error):
            if ":Replica" in "".join(child.cmdline()):
                found.append(child)
    return found


if __name__ == "__main__":
    app()
