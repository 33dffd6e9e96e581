"""Diagnosis from outside: four small experiments that break TTFT down."""

import asyncio
import itertools
import secrets
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from firstword.errors import FirstwordError
from firstword.records.record import Outcome, RequestRecord
from firstword.records.summary import answered
from firstword.tools.bench.client import Client
from firstword.tools.bench.dialects import Prompt
from firstword.tools.bench.discovery import connect
from firstword.tools.bench.endpoint import Endpoint, Prices
from firstword.tools.bench.pacing import run_precisely
from firstword.tools.bench.plan import Point
from firstword.tools.bench.spending import most_spent
from firstword.tools.bench.token_counter import TokenCounter, calibrate, load_prose
from firstword.tools.traffic.presets import unseen_prompts
from firstword.tools.traffic.workload import Part, Passage

_SHORT_TOKENS = 48
_LENGTH_STEPS = 5
_BRIEF_OUTPUT_TOKENS = 2  # One token can be half a character, which is not yet output.
_QUEUEING_OUTPUT_TOKENS = 16
_QUEUEING_REQUESTS_PER_USER = 4
_STREAM_OUTPUT_TOKENS = 96
_KNEE_FACTOR = 2.0
_NOISE_MS = 10.0
_SLOWED_FACTOR = 3.0
_TIMEOUT_S = 120.0


@dataclass(frozen=True, slots=True)
class ProbePlan:
    longest_tokens: int = 2048
    most_users: int = 32
    repeats: int = 3

    def most_spent(self, prices: Prices) -> float:
        short_requests = sum(self.user_counts) * _QUEUEING_REQUESTS_PER_USER
        parts = (
            *((tokens, _BRIEF_OUTPUT_TOKENS, self.repeats) for tokens in self.lengths),
            (self.longest_tokens, _STREAM_OUTPUT_TOKENS, 3 * self.repeats),
            (_SHORT_TOKENS, _QUEUEING_OUTPUT_TOKENS, short_requests),
        )
        return sum(
            most_spent(prices, unseen_prompts(prompt, output), [Point(requests=count)], warmup=0)
            for prompt, output, count in parts
        )

    @property
    def lengths(self) -> list[int]:
        return [round(n) for n in np.geomspace(_SHORT_TOKENS, self.longest_tokens, _LENGTH_STEPS)]

    @property
    def user_counts(self) -> list[int]:
        return [2**power for power in range(self.most_users.bit_length())]


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    """Medians over requests of one kind. The `server_` fields are from its own timings."""

    users: int = 1
    prompt_tokens: float
    cached_tokens: float | None
    ttft_ms: float | None
    failed_share: float
    server_queue_ms: float | None
    server_prefill_ms: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Prefill:
    fixed_delay_ms: float
    tokens_per_s: float | None  # Over the longest prompt. None if length made no difference.
    server_fixed_delay_ms: float | None  # A short prompt's TTFT, less the server's prefill time.
    server_tokens_per_s: float | None
    readings: tuple[Measurement, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Cache:
    found: bool
    saved_share: float  # Of the longest prompt's TTFT, when it is sent again with a new ending.
    first: Measurement
    repeat: Measurement


@dataclass(frozen=True, slots=True, kw_only=True)
class Queueing:
    knee_users: int | None  # The most at once before TTFT doubled or requests failed.
    readings: tuple[Measurement, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Interference:
    effect: str  # "stalls", "slows" or "none"
    usual_gap_ms: float
    longest_gap_ms: float
    long_ttft_ms: float


@dataclass(frozen=True, slots=True, kw_only=True)
class ProbeFindings:
    endpoint: str
    model: str
    prefill: Prefill
    cache: Cache | None
    queueing: Queueing
    interference: Interference | None


def probe(endpoint: Endpoint, plan: ProbePlan, say: Callable[[str], None]) -> ProbeFindings:
    async def run() -> ProbeFindings:
        prose = load_prose(endpoint.tokenizer)
        async with connect(endpoint, _TIMEOUT_S, True, say) as client:
            counter = await calibrate(client, prose, with_system=False) or TokenCounter(prose)
            experiments = _Experiments(client, counter, plan)
            say(f"{endpoint.label}: varying the prompt's length, and repeating the longest.")
            prefill, cache = await experiments.vary_length()
            say(f"{endpoint.label}: adding users.")
            queueing = await experiments.add_users()
            say(f"{endpoint.label}: sending a long prompt into a running stream.")
            long_tokens = round(prefill.readings[-1].prompt_tokens)
            return ProbeFindings(
                endpoint=endpoint.label,
                model=client.printable(client.model),
                prefill=prefill,
                cache=cache,
                queueing=queueing,
                interference=await experiments.interference(long_tokens),
            )

    return run_precisely(run)


@dataclass(frozen=True)
class _Experiments:
    client: Client
    counter: TokenCounter
    plan: ProbePlan

    async def vary_length(self) -> tuple[Prefill, Cache | None]:
        """Lengths are interleaved, so that drift in a server's speed affects all alike."""
        firsts: dict[int, list[RequestRecord]] = {tokens: [] for tokens in self.plan.lengths}
        repeats = []
        for _ in range(self.plan.repeats):
            fitted = None
            for tokens, records in firsts.items():
                salt = secrets.token_hex(8)
                records.append(await self._ask(tokens, _BRIEF_OUTPUT_TOKENS, salt))
                fitted = (tokens, salt) if records[-1].outcome is Outcome.OK else fitted
            if fitted:
                repeats.append(await self._ask(fitted[0], _BRIEF_OUTPUT_TOKENS, fitted[1]))
        readings = [_measurement(records) for records in firsts.values() if answered(records)]
        if len(readings) < 2:
            cause = next(r.error for records in firsts.values() for r in records if r.error)
            raise FirstwordError(f"{self.client.endpoint.label} answered too few prompts. {cause}")
        return _prefill(readings), _cache(readings[-1], _measurement(repeats))

    async def add_users(self) -> Queueing:
        """Users start staggered, so that this measures steady queueing and not one burst."""
        readings: list[Measurement] = []
        turn_s, now = 0.0, asyncio.get_running_loop().time

        async def keep_asking(delay_s: float) -> list[RequestRecord]:
            await asyncio.sleep(delay_s)
            turns = range(_QUEUEING_REQUESTS_PER_USER)
            return [await self._ask(_SHORT_TOKENS, _QUEUEING_OUTPUT_TOKENS) for _ in turns]

        for users in self.plan.user_counts:
            began_s = now()
            by_user = await asyncio.gather(*(keep_asking(turn_s * n / users) for n in range(users)))
            turn_s = turn_s or (now() - began_s) / _QUEUEING_REQUESTS_PER_USER
            settled = [record for records in by_user for record in records[1:]]
            readings.append(last := _measurement(settled, users))
            limit_ms = _KNEE_FACTOR * (readings[0].ttft_ms or 0) + _NOISE_MS
            if last.failed_share > 0.1 or (last.ttft_ms or 0) >= limit_ms:
                return Queueing(knee_users=users // 2, readings=tuple(readings))
        return Queueing(knee_users=None, readings=tuple(readings))

    async def interference(self, long_tokens: int) -> Interference | None:
        alone = await self._ask(_SHORT_TOKENS, _STREAM_OUTPUT_TOKENS)
        trials = [await self._interfere_once(long_tokens) for _ in range(self.plan.repeats)]
        longest_ms = _median(gap_ms for gap_ms, _ in trials)
        long_ttft_ms = _median(ttft_ms for _, ttft_ms in trials)
        if not (alone.latency.gaps_ms and longest_ms and long_ttft_ms):
            return None
        usual_ms = statistics.median(alone.latency.gaps_ms)
        slowed = longest_ms > max(_SLOWED_FACTOR * usual_ms + _NOISE_MS, *alone.latency.gaps_ms)
        return Interference(
            effect="none" if not slowed else "stalls" if longest_ms > long_ttft_ms / 2 else "slows",
            usual_gap_ms=usual_ms,
            longest_gap_ms=longest_ms,
            long_ttft_ms=long_ttft_ms,
        )

    async def _interfere_once(self, long_tokens: int) -> tuple[float | None, float | None]:
        """A decoding request's longest gap during a long prefill, and the long prompt's TTFT."""
        decoding = asyncio.Event()
        prompt = self._prompt(_SHORT_TOKENS, _STREAM_OUTPUT_TOKENS, secrets.token_hex(8))
        streaming = asyncio.create_task(self.client.ask(prompt, decoding.set))
        streaming.add_done_callback(lambda _: decoding.set())
        await decoding.wait()
        long = await self._ask(long_tokens, _BRIEF_OUTPUT_TOKENS)
        stream = (await streaming).record
        if len(answered([long, stream])) < 2:
            return None, None
        end_ms = (long.arrival_s - stream.arrival_s) * 1000 + (long.latency.ttft_ms or 0)
        gaps_ms = stream.latency.gaps_ms
        starts_ms = itertools.accumulate(gaps_ms, initial=stream.latency.ttft_ms or 0)
        during = (gap for gap, start in zip(gaps_ms, starts_ms, strict=False) if start < end_ms)
        return max(during, default=None), long.latency.ttft_ms

    async def _ask(self, tokens: int, output_tokens: int, salt: str = "") -> RequestRecord:
        prompt = self._prompt(tokens, output_tokens, salt or secrets.token_hex(8))
        return (await self.client.ask(prompt)).record

    def _prompt(self, tokens: int, output_tokens: int, salt: str) -> Prompt:
        """Prompts of one salt differ only in their last words."""
        counter = self.counter
        ending = f"\n{counter.prose.tag('', secrets.token_hex(8))} Continue at length."
        less_tokens = counter.template_tokens + counter.prose.count(ending)
        parts: list[Part] = [Passage(salt, tokens), ending]
        text = counter.prose.write(parts, salt, scale=counter.scale, less_tokens=less_tokens)
        return Prompt([{"role": "user", "content": text}], output_tokens, True, asked_tokens=tokens)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _measurement(records: Sequence[RequestRecord], users: int = 1) -> Measurement:
    good = answered(records)
    timings = [record.timings for record in good if record.timings]
    return Measurement(
        users=users,
        prompt_tokens=_median(r.tokens.prompt or r.tokens.asked_prompt for r in good) or 0,
        cached_tokens=_median(record.tokens.cached for record in good),
        ttft_ms=_median(_connected_ttft_ms(record) for record in good),
        failed_share=1 - len(good) / len(records),
        server_queue_ms=_median(each.queue_ms for each in timings),
        server_prefill_ms=_median(each.prefill_ms for each in timings),
    )


def _connected_ttft_ms(record: RequestRecord) -> float:
    """Without the handshake, which would make each added user look like a longer queue."""
    latency = record.latency
    return (latency.ttft_ms or 0) - (latency.connect_ms or 0) - (latency.tls_ms or 0)


def _prefill(readings: Sequence[Measurement]) -> Prefill:
    tokens = [each.prompt_tokens - (each.cached_tokens or 0) for each in readings]
    times_ms = [each.ttft_ms or 0 for each in readings]
    fixed_ms = _intercept(tokens, times_ms)
    prefill_ms = times_ms[-1] - fixed_ms
    shortest_ms, longest_ms = readings[0].server_prefill_ms, readings[-1].server_prefill_ms
    return Prefill(
        fixed_delay_ms=fixed_ms,
        tokens_per_s=tokens[-1] / prefill_ms * 1000 if prefill_ms > 0.05 * fixed_ms + 1 else None,
        server_fixed_delay_ms=None if shortest_ms is None else times_ms[0] - shortest_ms,
        server_tokens_per_s=tokens[-1] / longest_ms * 1000 if longest_ms else None,
        readings=tuple(readings),
    )


def _intercept(tokens: Sequence[float], times_ms: Sequence[float]) -> float:
    """`a` in the fit time = a + b n + c n^2. Without attention's n^2, `a` would come out low.

    Errors grow with the times, so each is weighted by its inverse. No term may be negative.
    """
    weights = 1 / np.maximum(times_ms, 1e-3)
    for degree in range(min(2, len(set(tokens)) - 1), 0, -1):
        terms = np.polynomial.polynomial.polyfit(tokens, times_ms, degree, w=weights)
        if (terms[1:] >= 0).all():
            return float(np.clip(terms[0], 0, min(times_ms)))
    return statistics.median(times_ms)


def _cache(first: Measurement, repeat: Measurement) -> Cache | None:
    if not (first.ttft_ms and repeat.ttft_ms):
        return None
    saved_ms = first.ttft_ms - repeat.ttft_ms
    found = saved_ms > 0.2 * first.ttft_ms + _NOISE_MS
    return Cache(found=found, saved_share=saved_ms / first.ttft_ms, first=first, repeat=repeat)
