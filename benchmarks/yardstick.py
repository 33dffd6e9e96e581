"""Times the first token of any OpenAI-compatible server on four fixed workloads.

    python -m benchmarks.yardstick http://127.0.0.1:8000 voice --rate 0.3 --seconds 60

It shares no code with Firstword, so it judges Firstword and its peers alike.
"""

import asyncio
import json
import math
import random
import re
import statistics
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from time import perf_counter
from typing import Annotated, Any, Self

import aiohttp
import typer

TTFT_TARGET_MS, TPOT_TARGET_MS = 800, 100
TOKENS_PER_WORD = 1.35
TIMEOUT_S = 120.0
ESSAYS = ("rivers", "the printing press", "honey bees")

Messages = list[dict[str, str]]
Figures = dict[str, float]
TextFile = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        help="English text to cut prompts from, in place of Python's reference manual.",
    ),
]


def user(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def system(text: str) -> Messages:
    return [{"role": "system", "content": text}]


def assistant(text: str) -> Messages:
    return [{"role": "assistant", "content": text}]


def reference_manual() -> str:
    """The prose of what Python's help() shows, without code or tables, and each sentence once.

    A sentence that came twice would flatter a server that drafts tokens by prompt lookup.
    """
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    lines = (" ".join(paragraph.split()) for paragraph in paragraphs)
    prose = (line for line in lines if line.endswith(".") and not re.search(r"[|=#>]|--", line))
    sentences = (sentence for line in prose for sentence in re.split(r"(?<=\.) ", line))
    return re.sub(r'["*]', "", " ".join(dict.fromkeys(sentences)))


class Prose:
    """Seeded passages of English."""

    def __init__(self, path: Path | None = None, seed: int = 1) -> None:
        text = path.read_text() if path else reference_manual()
        # WikiText has marks of its own, and a space before each punctuation mark.
        text = re.sub(r" @(.)@ ", r"\1", text).replace("<unk>", "").replace("=", "")
        self._words = re.sub(r"\s+([,.;:)'])", r"\1", text).split()
        self.random = random.Random(seed)

    def passage(self, tokens: int) -> str:
        """It opens with a fresh tag, whatever the seed, so no cache has seen it."""
        count = round(tokens / TOKENS_PER_WORD)
        if count >= len(self._words):
            raise typer.BadParameter(f"the text needs more than {count} words", param_hint="--text")
        start = self.random.randrange(len(self._words) - count)
        return " ".join([uuid.uuid4().hex[:4], *self._words[start : start + count]])

    def question(self, tokens: int) -> str:
        return f"{self.passage(tokens)}\nExplain this in detail."

    def arrivals_s(self, rate: float, seconds: float) -> list[float]:
        """A Poisson process with its count fixed, so that every seed offers the same load."""
        return sorted(self.random.uniform(0, seconds) for _ in range(round(rate * seconds)))


class ErrorEvent(ValueError):
    """The server ended a stream with an error."""


@dataclass
class Reply:
    """A request that failed counts as never answered: its TTFT is infinite."""

    status: int = 0
    error: str = ""
    text: str = ""
    ttft_ms: float = math.inf
    tpot_ms: float = 0.0  # Of a reply with one chunk, there is none.
    longest_gap_ms: float = 0.0
    usage: dict[str, Any] = field(default_factory=dict)
    timings: dict[str, Any] = field(default_factory=dict)

    @property
    def on_target(self) -> bool:
        return self.ttft_ms <= TTFT_TARGET_MS and self.tpot_ms <= TPOT_TARGET_MS


class Client:
    """Streams greedy chat replies, each on a new connection."""

    def __init__(self, url: str, timeout_s: float = TIMEOUT_S) -> None:
        self._url, self._timeout = url, aiohttp.ClientTimeout(timeout_s)

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(self._url, connector=connector, timeout=self._timeout)
        try:
            self._model = json.loads(await self.get("/v1/models"))["data"][0]["id"]
        except BaseException:
            await self._session.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str) -> str:
        async with self._session.get(path, raise_for_status=True) as response:
            return await response.text()

    async def chat(
        self, messages: Messages, max_tokens: int, *, due_s: float | None = None, **options: Any
    ) -> Reply:
        """The clock starts when the request is due, even if it is sent late."""
        body = {"model": self._model, "messages": messages, "max_tokens": max_tokens}
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        reply, due_s = Reply(), due_s or perf_counter()
        await asyncio.sleep(due_s - perf_counter())
        try:
            stamps_s = await self._stream(body | options, reply)
        except (aiohttp.ClientError, TimeoutError, KeyError, ValueError) as error:
            reply.error = repr(error)
            return reply
        reply.ttft_ms = 1000 * (stamps_s[0] - due_s)
        if len(stamps_s) > 1:
            tokens = reply.usage.get("completion_tokens", len(stamps_s))
            reply.tpot_ms = 1000 * (stamps_s[-1] - stamps_s[0]) / (tokens - 1)
            reply.longest_gap_ms = 1000 * max(b - a for a, b in pairwise(stamps_s))
        return reply

    async def _stream(self, body: dict[str, Any], reply: Reply) -> list[float]:
        """Fills in the reply, and gives the time of each chunk of text or of reasoning."""
        stamps_s, finished = [], False
        async with self._session.post("/v1/chat/completions", json=body) as response:
            reply.status = response.status
            response.raise_for_status()
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                now_s, event = perf_counter(), json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise ErrorEvent(event["error"])
                reply.usage = event.get("usage") or reply.usage
                reply.timings = event.get("timings") or reply.timings
                for choice in event["choices"]:
                    piece = choice["delta"].get("content") or ""
                    finished = finished or bool(choice.get("finish_reason"))
                    thought = choice["delta"].get("reasoning_content")
                    if piece or thought or (finished and not stamps_s):
                        stamps_s.append(now_s)
                        reply.text += piece
        if not finished:
            raise ValueError("the stream ended before the reply did")
        return stamps_s


@dataclass(frozen=True)
class Conversation:
    kind: str  # Replies are summarized by kind. A warm-up has none.
    turns: list[str]
    system: str = ""
    start_s: float = 0.0
    pauses_s: list[float] = field(default_factory=list)
    max_tokens: int = 32

    async def hold(self, client: Client, due_s: float | None = None) -> list[Reply]:
        messages, replies = system(self.system) if self.system else [], []
        for turn, pause_s in zip(self.turns, [*self.pauses_s, 0.0], strict=True):
            messages += user(turn)
            replies.append(await client.chat(messages, self.max_tokens, due_s=due_s))
            messages += assistant(replies[-1].text)
            due_s = perf_counter() + pause_s
        return replies


@dataclass(frozen=True)
class Plan:
    one_by_one: list[Conversation]
    on_schedule: list[Conversation]


def cold(prose: Prose, repeats: int = len(ESSAYS)) -> Plan:
    """One request at a time: unseen prompts of three lengths, then long replies."""
    prompts = [
        Conversation(f"prompt_{tokens}", [prose.passage(tokens - 30)], max_tokens=1)
        for tokens in (128, 512, 2048) * repeats
    ]
    return Plan([_warm_up(prose), *prompts, *_essays(repeats)], [])


def pace(prose: Prose, repeats: int = len(ESSAYS)) -> Plan:
    """Only the long replies of `cold`."""
    return Plan(_essays(repeats), [])


def long(prose: Prose, repeats: int = 1) -> Plan:
    """One request at a time: unseen prompts of 7,000 tokens."""
    prompts = [
        Conversation("prompt_7000", [prose.passage(7000)], max_tokens=1) for _ in range(repeats)
    ]
    return Plan([_warm_up(prose), *prompts], [])


def voice(prose: Prose, rate: float, seconds: float) -> Plan:
    """Phone calls of five turns to three agents, each with a 1,000-token system prompt."""
    agents = [f"{prose.passage(1000)}\nYou answer phone calls about the above." for _ in range(3)]
    calls = [
        Conversation(
            "turn",
            [prose.question(80), *(prose.question(14) for _ in range(4))],
            system=prose.random.choice(agents),
            start_s=start_s,
            pauses_s=[prose.random.uniform(3, 7) for _ in range(4)],
        )
        for start_s in prose.arrivals_s(rate, seconds)
    ]
    return Plan([_warm_up(prose), *map(_prefill, agents)], calls)


def mixed(prose: Prose, rate: float, seconds: float) -> Plan:
    """Short questions, and every tenth request an unseen 2,000-token document."""
    requests = [
        Conversation("document", [prose.question(2000)], start_s=start_s)
        if index % 10 == 2
        else Conversation("short", [prose.question(prose.random.randint(20, 100))], start_s=start_s)
        for index, start_s in enumerate(prose.arrivals_s(rate, seconds))
    ]
    return Plan([_warm_up(prose)], requests)


def library(prose: Prose, rate: float, seconds: float) -> Plan:
    """Questions about twelve 800-token documents, whose popularity follows Zipf's law."""
    documents = [prose.passage(800) for _ in range(12)]
    popularity = [1 / rank for rank in range(1, 13)]
    questions = [
        Conversation(
            "question",
            [prose.question(20)],
            system=prose.random.choices(documents, popularity)[0],
            start_s=start_s,
        )
        for start_s in prose.arrivals_s(rate, seconds)
    ]
    return Plan([_warm_up(prose), *map(_prefill, documents)], questions)


def _essays(count: int) -> list[Conversation]:
    return [
        Conversation("decode", [f"Write a long essay about {topic}."], max_tokens=96)
        for topic in ESSAYS[:count]
    ]


def _warm_up(prose: Prose) -> Conversation:
    return Conversation("", [prose.question(60)], max_tokens=4)


def _prefill(system_prompt: str) -> Conversation:
    return Conversation("", ["Hello"], system=system_prompt, max_tokens=1)


LOADED: dict[str, Callable[[Prose, float, float], Plan]] = {
    workload.__name__: workload for workload in (voice, mixed, library)
}
Held = list[tuple[Conversation, list[Reply]]]


async def run(url: str, plan: Plan, timeout_s: float = TIMEOUT_S) -> dict[str, Figures]:
    async with Client(url, timeout_s) as client:
        held = [(each, await each.hold(client)) for each in plan.one_by_one]
        start_s = perf_counter() + 0.5
        together = (each.hold(client, start_s + each.start_s) for each in plan.on_schedule)
        held += zip(plan.on_schedule, await asyncio.gather(*together), strict=True)
    return summarize(held)


def summarize(held: Held) -> dict[str, Figures]:
    by_kind: dict[str, list[Reply]] = {}
    for conversation, replies in held:
        if conversation.kind:
            by_kind.setdefault(conversation.kind, []).extend(replies)
    return {kind: _figures(replies) for kind, replies in by_kind.items()}


def _figures(replies: list[Reply]) -> Figures:
    answered = [reply for reply in replies if not reply.error]

    def mean_usage(key: str) -> int:
        return round(statistics.fmean([reply.usage.get(key, 0) for reply in answered] or [0]))

    ttfts_ms = [reply.ttft_ms for reply in replies]
    return {
        "requests": len(replies),
        "errors": len(replies) - len(answered),
        "prompt_tokens": mean_usage("prompt_tokens"),
        "output_tokens": mean_usage("completion_tokens"),
        "ttft_p50_ms": percentile(ttfts_ms, 0.5),
        "ttft_p95_ms": percentile(ttfts_ms, 0.95),
        "tpot_p50_ms": percentile([reply.tpot_ms for reply in replies if reply.tpot_ms], 0.5),
        "longest_gap_p95_ms": percentile([reply.longest_gap_ms for reply in answered], 0.95),
        "on_target": statistics.fmean(reply.on_target for reply in replies),
    }


def percentile(values: list[float], share: float) -> float:
    """By nearest rank. Of no values it is infinite, as for requests that were never answered."""
    return sorted(values)[math.ceil(share * len(values)) - 1] if values else math.inf


def json_line(**values: object) -> str:
    def plain(value: object) -> object:
        if isinstance(value, dict):
            return {name: plain(each) for name, each in value.items()}
        if isinstance(value, float):
            return round(value, 3) if math.isfinite(value) else None
        return value

    return json.dumps(plain(values))


def show(figure: str, **values: object) -> None:
    print(json_line(figure=figure, **values), flush=True)


def main(
    url: Annotated[str, typer.Argument(help="The server's root, without /v1.")],
    workload: Annotated[str, typer.Argument(help="cold, voice, mixed or library.")],
    rate: Annotated[float, typer.Option(min=0, help="New conversations a second.")] = 0.5,
    seconds: Annotated[float, typer.Option(min=0, help="How long they keep arriving.")] = 60,
    timeout: Annotated[float, typer.Option(help="Seconds for a whole request.")] = TIMEOUT_S,
    seed: int = 1,
    text: TextFile = None,
) -> None:
    """Run one workload against a server, and print its figures as JSON."""
    if workload not in ("cold", *LOADED):
        raise typer.BadParameter(f"{workload} is none of cold, {', '.join(LOADED)}")
    prose = Prose(text, seed)
    plan = cold(prose) if workload == "cold" else LOADED[workload](prose, rate, seconds)
    try:
        print(json_line(**asyncio.run(run(url, plan, timeout))))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SystemExit(f"{url} does not list its models: {error}") from None


if __name__ == "__main__":
    typer.run(main)
