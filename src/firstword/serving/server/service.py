"""What every dialect does between receiving a request and writing its reply."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from time import perf_counter, time
from typing import Protocol, TypeVar

from starlette.datastructures import Headers
from starlette.requests import Request

from firstword.errors import EngineStopped, InvalidRequest, Overloaded
from firstword.records.record import Outcome, RequestRecord
from firstword.serving.engine.job import Job
from firstword.serving.engine.runtime import Runtime
from firstword.serving.scheduling.request import Targets
from firstword.serving.server.bodies import B, parse_body, read_content
from firstword.serving.server.cache_misses import Miss, MissFinder
from firstword.serving.server.exchange import Choice, Ending, Exchange
from firstword.serving.server.live import LiveTuner
from firstword.serving.server.metrics import Metrics
from firstword.serving.server.options import Caller, GenerationOptions
from firstword.serving.server.records import record_failure, record_reply
from firstword.serving.server.tools import assistant_message, past_call
from firstword.serving.text.chat import Conversation
from firstword.serving.text.constraints import GrammarConstraint
from firstword.serving.text.parser import Kind, ReplyParser

T = TypeVar("T")
Asked = TypeVar("Asked", bound=GenerationOptions)

# A prompt in a body up to this size is tokenized in less time than a hop to a thread would add.
_INLINE_BODY_BYTES = 16_000
# Bodies past this size take turns on one thread, so that they cannot hold all the others.
_HUGE_BODY_BYTES = 500_000
# A first token that its grammar held up needs a step of its own. That costs more than this wait,
# in which a simple or a remembered grammar is ready.
_GRAMMAR_HEAD_START_S = 0.002


class Log(Protocol):
    def add(self, record: RequestRecord, choice: Choice) -> None: ...


@dataclass(slots=True)
class Service:
    runtime: Runtime
    metrics: Metrics
    log: Log | None = None
    hint_across_callers: bool = True
    tuner: LiveTuner | None = None
    # The latest requests to end, each with its cache partition.
    recent: deque[tuple[str, RequestRecord]] = field(default_factory=lambda: deque(maxlen=2000))
    started_s: int = field(default_factory=lambda: int(time()))
    _misses: MissFinder = field(default_factory=MissFinder)
    _huge: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "huge-bodies"))

    async def read(self, request: Request, kind: type[B], work: Callable[[B], T]) -> T:
        """Parses a body and works on it, where that keeps nobody else waiting."""
        content = await read_content(request)
        if len(content) <= _INLINE_BODY_BYTES:
            return work(parse_body(content, kind))
        return await asyncio.get_running_loop().run_in_executor(
            self._huge if len(content) > _HUGE_BODY_BYTES else None,
            lambda: work(parse_body(content, kind)),
        )

    async def start(self, request: Request, kind: type[Asked]) -> tuple[Asked, Exchange]:
        """Starts all of its jobs or none. Raises InvalidRequest, Overloaded or EngineStopped."""
        arrival_s = perf_counter()
        caller = Caller(request.state.tenant, self._targets(request.headers))
        body, choices = await self.read(
            request, kind, lambda body: (body, self._prepare(body.jobs(self.runtime, caller)))
        )
        exchange = Exchange(choices, self.runtime.loop.cancel)
        salted = bool(body.cache_salt)
        exchange.find_miss = cache(partial(self._find_miss, choices[0], arrival_s, salted))
        try:
            if choices[0].grammar:
                await self._submit_while_compiling(exchange, arrival_s)
            else:
                self._submit(exchange, arrival_s)
        except BaseException:
            exchange.cancel()
            raise
        return body, exchange

    def _targets(self, headers: Headers) -> Targets:
        usual = self.runtime.targets
        return Targets(
            _header_s(headers, "x-slo-ttft-ms", usual.ttft_s),
            _header_s(headers, "x-slo-tpot-ms", usual.tpot_s),
        )

    def _prepare(self, jobs: Sequence[Job]) -> list[Choice]:
        runtime, choices = self.runtime, []
        for index, job in enumerate(jobs):
            if not job.sampling.choice:  # The others follow the first, and have its prompt.
                tokens = runtime.tokenize(job.prompt)
                layout = runtime.layout(job, tokens)
            grammar = None
            if layout.needs_grammar and job.max_tokens != 0:
                grammar = GrammarConstraint(runtime.checkpoint.end_tokens)
            if layout.needs_grammar or layout.thought:
                job = replace(job, constraint=grammar, shown_tokens=runtime.markers)
            choices.append(Choice(index, job, tokens, ReplyParser(layout), grammar))
        return choices

    def _submit(self, exchange: Exchange, arrival_s: float) -> None:
        for choice in exchange.choices:
            listener = exchange.listener(
                choice, partial(self._conclude, exchange, choice, arrival_s)
            )
            try:
                task = self.runtime.start(
                    choice.job, choice.prompt_tokens, arrival_s, listener, admitted=choice.index > 0
                )
            except Exception as error:
                self._record_refusal(choice, arrival_s, error)
                raise
            exchange.tasks.append(task)

    async def _submit_while_compiling(self, exchange: Exchange, arrival_s: float) -> None:
        """Returns only once the grammar is ready, so that a bad schema is an HTTP status."""
        first = exchange.choices[0]

        def compile_grammar() -> None:
            matcher = self.runtime.grammars.compile(first.reader.layout, first.job.partition)
            for choice in exchange.choices:
                assert choice.grammar
                choice.grammar.follow(matcher)
            self.runtime.loop.wake()

        compiling = asyncio.get_running_loop().run_in_executor(None, compile_grammar)
        try:
            await asyncio.wait([compiling], timeout=_GRAMMAR_HEAD_START_S)
            if compiling.done():
                compiling.result()
            self._submit(exchange, arrival_s)
            await compiling
        finally:
            compiling.cancel()

    def _conclude(self, exchange: Exchange, choice: Choice, arrival_s: float, end: Ending) -> None:
        if isinstance(end, EngineStopped):
            self._record_refusal(choice, arrival_s, end)
            return
        if choice.job.reads_ahead:
            return
        if choice.summary and not choice.index and (miss := exchange.find_miss()):
            end = replace(end, timings=replace(end.timings, cache_miss=miss.cause.value))
        self.metrics.observe(end, choice.job.targets)
        self._keep(record_reply(choice, arrival_s, end), choice)
        if choice.summary and len(exchange.choices) == 1:
            self._read_next_turn(choice)

    def _record_refusal(self, choice: Choice, arrival_s: float, error: Exception) -> None:
        outcomes = {Overloaded: Outcome.REJECTED, InvalidRequest: Outcome.INVALID}
        outcome = outcomes.get(type(error), Outcome.SERVER_ERROR)
        self.metrics.observe_failure(outcome)
        if not choice.job.reads_ahead:
            self._keep(record_failure(choice, arrival_s, outcome), choice)

    def _keep(self, record: RequestRecord, choice: Choice) -> None:
        self.recent.append((choice.job.partition, record))
        if self.log:
            self.log.add(record, choice)
        if self.tuner:
            self.tuner.hear(record, choice.prompt_tokens, choice.job.partition)

    def _find_miss(self, choice: Choice, arrival_s: float, salted: bool) -> Miss | None:
        job, shared = choice.job, self.hint_across_callers or salted
        if not isinstance(job.prompt, Conversation) or job.reads_ahead or not choice.summary:
            return None
        if not shared and job.cache_key is None:
            return None
        scope = (job.partition, None if shared else job.cache_key)
        return self._misses.explain(scope, job.prompt, choice.summary, arrival_s)

    def _read_next_turn(self, choice: Choice) -> None:
        job, reader = choice.job, choice.reader
        if not isinstance(job.prompt, Conversation):
            return
        text = reader.text_of(Kind.TEXT)
        calls = [past_call(call.call_id, call.name, call.text) for call in reader.calls]
        if job.prompt.unfinished:
            turn = job.prompt.extended_by(text)
        else:  # Clients send a thought back only with the calls that it led to.
            thought = reader.text_of(Kind.THOUGHT) if calls else ""
            turn = job.prompt.followed_by(assistant_message(text, thought, calls))
        read = partial(self.runtime.read_next_turn_ahead, turn, job.partition)
        asyncio.get_running_loop().run_in_executor(None, read)


def _header_s(headers: Headers, name: str, default_s: float) -> float:
    if (text := headers.get(name)) is None:
        return default_s
    try:
        milliseconds = float(text)
    except ValueError:
        milliseconds = math.nan
    if not 0 < milliseconds < math.inf:
        raise InvalidRequest(f"The header {name} must be a positive number of milliseconds.")
    return min(max(milliseconds / 1000, 1e-6), 1e9)  # The policy divides by it, and multiplies.
