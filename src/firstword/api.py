"""The public Python API: a model in this process."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from os import PathLike, fspath
from queue import SimpleQueue
from time import perf_counter
from typing import Self, TypedDict, Unpack, get_args

from firstword.errors import FirstwordError, InvalidRequest
from firstword.serving.assembly import build_runtime
from firstword.serving.engine.job import Delta, Job, ReplySummary
from firstword.serving.engine.runtime import Runtime
from firstword.serving.text.chat import Conversation
from firstword.settings import DEFAULT_MODEL, AnyPrecision, BackendName, Settings
from firstword.units import parse_size_bytes

Messages = str | Sequence[Mapping[str, str]]

_HOTTEST = 1e30  # All tokens are equally likely by then, and it still fits a float32.


class Options(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    text: str
    finish_reason: str  # "stop", "length" or "cancelled"
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    ttft_s: float
    tpot_s: float | None  # None for a reply of one token.


class Stream:
    """The text of one reply, piece by piece. Closing it or dropping it cancels the reply."""

    def __init__(self, deltas: SimpleQueue[Delta], cancel: Callable[[], None]) -> None:
        self._deltas = deltas
        self._cancel = weakref.finalize(self, cancel)
        self._engine: Engine | None = None  # It must not be dropped while this runs.
        self._text = ""
        self._end: ReplySummary | Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while self._end is None:
            delta = self._deltas.get()
            self._end = delta.error or delta.summary
            if text := "".join(piece.text for piece in delta.pieces):
                self._text += text
                return text
        raise self._end if isinstance(self._end, Exception) else StopIteration

    def result(self) -> Reply:
        """Waits for the end, and gives the whole reply."""
        for _ in self:
            pass
        summary = self._end
        assert isinstance(summary, ReplySummary)
        tpot_ms = summary.timings.tpot_ms
        return Reply(
            text=self._text,
            finish_reason=summary.finish.value if summary.finish else "cancelled",
            prompt_tokens=summary.prompt_tokens,
            cached_tokens=summary.cached_tokens,
            output_tokens=summary.output_tokens,
            ttft_s=(summary.timings.ttft_ms or 0) / 1000,
            tpot_s=None if tpot_ms is None else tpot_ms / 1000,
        )

    def close(self) -> None:
        self._cancel()


class Engine:
    """Loads a model, by its folder or its name on the hub. Many threads may use one at once."""

    def __init__(
        self,
        model: str | PathLike[str] = DEFAULT_MODEL,
        *,
        backend: BackendName = "auto",
        device: str | None = None,
        precision: AnyPrecision | None = None,
        threads: int | None = None,
        max_context: int | None = None,
        cache_memory: str | None = None,
        draft_model: str | PathLike[str] | None = None,
    ) -> None:
        if backend not in (backends := get_args(BackendName)):
            raise FirstwordError(f"backend is {backend!r}; choose from {backends}.")
        if precision not in (None, *(precisions := get_args(AnyPrecision))):
            raise FirstwordError(f"precision is {precision!r}; choose from {precisions}.")
        _check("threads", threads, int, 1, 1024)
        _check("max_context", max_context, int, 2)
        self._runtime = runtime = build_runtime(
            Settings(
                model=fspath(model),
                backend=backend,
                device=device,
                precision=precision,
                threads=threads,
                max_context=max_context,
                cache_bytes=None if cache_memory is None else parse_size_bytes(str(cache_memory)),
                draft_model=None if draft_model is None else fspath(draft_model),
                max_wait_s=math.inf,
            )
        )
        weakref.finalize(self, _close_dropped, runtime).atexit = False

    def stream(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        """Answers a user's text, or a list of messages with a "role" and a "content" each."""
        stream = start_stream(self._runtime, messages, options)
        stream._engine = self
        return stream

    def generate(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        """The same as `stream`, but gives the reply whole."""
        with closing(self.stream(messages, **options)) as stream:
            return stream.result()

    def close(self) -> None:
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_dropped(runtime: Runtime) -> None:
    """The garbage collector may call this on one of the threads that closing waits for."""
    if threading.current_thread() is threading.main_thread():
        runtime.close()
    else:
        threading.Thread(target=runtime.close).start()


def start_stream(runtime: Runtime, messages: Messages, options: Options) -> Stream:
    arrival_s, job = perf_counter(), _job(runtime, messages, options)
    deltas = SimpleQueue[Delta]()
    submission = runtime.submit(
        [job], [runtime.processor.tokenize(job.prompt)], arrival_s, deltas.put
    )
    return Stream(deltas, partial(runtime.driver.cancel, submission))


def _job(runtime: Runtime, messages: Messages, options: Options) -> Job:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    messages = list(messages) if isinstance(messages, Iterable) else []
    if not messages or not all(map(_is_message, messages)):
        raise InvalidRequest('Give one message or more, each with a "role" and a text "content".')
    temperature, top_p, seed = options.get("temperature"), options.get("top_p"), options.get("seed")
    _check("max_tokens", options.get("max_tokens"), int, 0)
    _check("temperature", temperature, float, 0)
    _check("top_p", top_p, float, 0, 1)
    _check("seed", seed, int, -math.inf)
    stops = options.get("stop") or ()
    stops = list(stops) if isinstance(stops, Iterable) and not isinstance(stops, str) else [stops]
    if not all(isinstance(stop, str) for stop in stops):
        raise InvalidRequest("stop must be a string, or a list of them.")
    temperature = temperature and min(temperature, _HOTTEST)
    return Job(
        prompt=Conversation(messages),
        max_tokens=options.get("max_tokens"),
        sampling=runtime.processor.sampling(temperature=temperature, top_p=top_p, seed=seed),
        stops=stops,
        parse_reasoning=False,
    )


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )


def _check(name: str, value: object, kind: type, least: float, most: float = math.inf) -> None:
    if value is None:
        return
    if not isinstance(value, int | float) or (kind is int and not isinstance(value, int)):
        raise InvalidRequest(
            f"{name} is {value!r}, not {'a whole' if kind is int else 'a'} number."
        )
    if not least <= value <= most:
        raise InvalidRequest(f"{name} is {value}, and must be from {least} to {most}.")
