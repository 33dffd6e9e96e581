"""One HTTP request's replies, on their way from the engine's thread to the event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from firstword.errors import EngineStopped
from firstword.serving.engine.job import Delta, Job, Listener, ReplySummary
from firstword.serving.scheduling.step import Sample
from firstword.serving.scheduling.task import Finish, Task
from firstword.serving.server.bodies import Json
from firstword.serving.server.cache_misses import Miss
from firstword.serving.text.constraints import GrammarConstraint
from firstword.serving.text.parser import Piece, ReplyParser

Ending = ReplySummary | EngineStopped

# A step fills every core, and the event loop would wait milliseconds for one. So the engine stands
# still until a first token has been written, for this long at most.
_FIRST_TOKEN_PAUSE_S = 0.002


class Disconnected(Exception):
    """The client hung up."""


@dataclass(slots=True)
class Choice:
    """One reply, as far as it has come."""

    index: int
    job: Job
    prompt_tokens: Sequence[int]
    reader: ReplyParser
    grammar: GrammarConstraint | None = None
    samples: list[Sample] = field(default_factory=list)
    scores: list[Sample] = field(default_factory=list)
    thought_tokens: int = 0
    summary: ReplySummary | None = None

    @property
    def cut_short(self) -> bool:
        return self.summary is not None and self.summary.finish is Finish.LENGTH

    @property
    def awaits_tools(self) -> bool:
        """It has ended, and with whole calls."""
        if self.summary is None or self.cut_short or self.summary.matched_stop is not None:
            return False
        return bool(self.reader.calls)

    def add(self, delta: Delta) -> list[Piece]:
        if delta.summary and not delta.summary.finish:
            raise Disconnected
        if delta.summary and self.grammar and (failure := self.grammar.failure):
            raise failure
        was_thinking = self.reader.thinking
        pieces = self.reader.add(delta.text, last=delta.summary is not None)
        if was_thinking or self.reader.thinking:
            self.thought_tokens += len(delta.samples)
        self.samples += delta.samples
        self.scores += delta.scores
        self.summary = delta.summary
        return pieces


@dataclass(frozen=True, slots=True)
class TokenUsage:
    prompt: int
    cached: int
    output: int
    thought: int


class Exchange:
    def __init__(self, choices: Sequence[Choice], cancel: Callable[[Task], None]) -> None:
        self.choices = choices
        self.tasks: list[Task] = []
        self.find_miss: Callable[[], Miss | None] = lambda: None
        self._cancel = cancel
        self._unfinished = len(choices)
        self._spoken = False  # Only the engine's thread looks at this.
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[Choice, Delta] | Exception] = asyncio.Queue()

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def listener(self, choice: Choice, when_ended: Callable[[Ending], None]) -> Listener:
        """`when_ended` is called on the event loop, once the last words have had their turn."""

        def arrive(event: Delta | EngineStopped) -> None:
            self._events.put_nowait(event if isinstance(event, EngineStopped) else (choice, event))
            if ending := event if isinstance(event, EngineStopped) else event.summary:
                self._loop.call_soon(when_ended, ending)

        def listen(event: Delta | EngineStopped) -> None:
            with suppress(RuntimeError):  # The event loop has closed, and the process is ending.
                self._loop.call_soon_threadsafe(arrive, event)
                if not self._spoken and isinstance(event, Delta) and event.text:
                    self._spoken = True
                    self._pause_for_writing()

        return listen

    async def pieces(self) -> AsyncIterator[tuple[Choice, list[Piece]]]:
        """What each step adds that can be sent. Raises Disconnected or a FirstwordError."""
        while self._unfinished:
            if isinstance(event := await self._events.get(), Exception):
                raise event
            choice, delta = event
            pieces = choice.add(delta)
            self._unfinished -= delta.summary is not None
            if pieces or delta.summary:
                yield choice, pieces

    async def finish(self) -> None:
        async for _ in self.pieces():
            pass

    def cancel(self) -> None:
        """Stops whatever has not ended."""
        for choice, task in zip(self.choices, self.tasks, strict=False):
            if not choice.summary:
                self._cancel(task)

    def usage(self) -> TokenUsage:
        """Right from the first token on. Choices that share a prompt count it once."""
        pairs = zip(self.choices, self.tasks, strict=True)
        prompts = [(choice, task) for choice, task in pairs if not choice.job.sampling.choice]
        return TokenUsage(
            prompt=sum(len(choice.prompt_tokens) for choice, _ in prompts),
            cached=sum(task.cached_tokens for _, task in prompts),
            output=sum(len(choice.samples) for choice in self.choices),
            thought=sum(choice.thought_tokens for choice in self.choices),
        )

    def timings(self) -> Json:
        """Those of the first choice."""
        summary, miss = self.choices[0].summary, self.find_miss()
        assert summary is not None
        return asdict(summary.timings) | {"cache_miss": asdict(miss) if miss else None}

    def _pause_for_writing(self) -> None:
        """The event arrives in one turn of the event loop, and is written in the next."""
        written = threading.Event()
        self._loop.call_soon_threadsafe(self._loop.call_soon, written.set)
        written.wait(_FIRST_TOKEN_PAUSE_S)
