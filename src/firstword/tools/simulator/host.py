"""Measures what a real server adds to its backend's steps, and how its drafts fare."""

import math
import statistics
from collections.abc import Sequence

import psutil

from firstword.errors import FirstwordError
from firstword.records.record import RequestRecord
from firstword.records.summary import answered
from firstword.tools.bench.client import Client
from firstword.tools.bench.dialogue import Script
from firstword.tools.bench.discovery import connect
from firstword.tools.bench.driver import Sender
from firstword.tools.bench.endpoint import Endpoint
from firstword.tools.bench.pacing import run_precisely
from firstword.tools.bench.token_counter import TokenCounter, calibrate
from firstword.tools.launching import Server
from firstword.tools.simulator.speed import DraftProfile, Host
from firstword.tools.traffic.presets import preset, unseen_prompts
from firstword.tools.traffic.prose import Prose
from firstword.tools.traffic.workload import Workload

_TIMEOUT_S = 600.0
_CONVERSATION_REQUESTS = 8
_LONG_PROMPT_TOKENS = 1000


def measure_host(server: Server, context_tokens: int) -> tuple[Host, DraftProfile]:
    return run_precisely(lambda: _measure(server, context_tokens))


async def _measure(server: Server, context_tokens: int) -> tuple[Host, DraftProfile]:
    async with connect(Endpoint(server.url), _TIMEOUT_S, True, lambda _: None) as client:
        counter = await calibrate(client, Prose(), with_system=True) or TokenCounter(Prose())
        long = unseen_prompts(min(_LONG_PROMPT_TOKENS, context_tokens // 2), 1)
        records = [r for _ in range(4) for r in await _ask(client, counter, long, 1)][1:]
        began_s = _serving_s(server)
        talk = await _ask(client, counter, preset("chat", seed=0), _CONVERSATION_REQUESTS)
        serving_s = _serving_s(server) - began_s
    if not (records and talk):
        raise FirstwordError(f"A context of {context_tokens} tokens is too short to calibrate on.")
    (short_tokens, short_s), (long_tokens, long_s) = map(_outside_engine, (talk, records))
    prompt_token_s = max(0.0, (long_s - short_s) / max(long_tokens - short_tokens, long_tokens / 2))
    chunks = sum(len(record.latency.gaps_ms) + 1 for record in talk)
    host = Host(
        request_s=max(short_s / 2, short_s - short_tokens * prompt_token_s),
        prompt_token_s=prompt_token_s,
        stream_s=max(0.0, serving_s - len(talk) * short_s) / chunks,
        template_tokens=round(counter.template_tokens),
        system_template_tokens=round(counter.system_template_tokens),
    )
    return host, DraftProfile.seen_in(talk)


async def _ask(
    client: Client, counter: TokenCounter, workload: Workload, count: int
) -> list[RequestRecord]:
    records: list[RequestRecord] = []
    sender = Sender(0, client, Script(workload, counter, ""), records.append)
    await sender.saturate(1, count, math.inf)
    return answered(records)


def _outside_engine(records: Sequence[RequestRecord]) -> tuple[float, float]:
    """The usual prompt's tokens, and the seconds of its first token that no step accounts for."""
    times_ms = (
        (r.latency.ttft_ms or 0) - (r.timings.queue_ms or 0) - (r.timings.prefill_ms or 0)
        for r in records
        if r.timings
    )
    tokens = statistics.median(record.tokens.prompt or 0 for record in records)
    return tokens, statistics.median(times_ms) / 1000


def _serving_s(server: Server) -> float:
    """The processor time of the thread that speaks HTTP."""
    main = psutil.Process(server.pid).threads()[0]
    return float(main.user_time + main.system_time)
