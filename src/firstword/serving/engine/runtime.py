"""A loaded model, which checks jobs and starts them. The server and `Engine` both stand on it."""

import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from time import perf_counter
from typing import Any

from firstword.errors import EngineStopped, FirstwordError, InvalidRequest
from firstword.serving.backends import Backend
from firstword.serving.engine.driver import Loop
from firstword.serving.engine.job import Delta, Job, Listener, Prompt
from firstword.serving.engine.output import OutputProcessor
from firstword.serving.models.checkpoint import Checkpoint
from firstword.serving.scheduling.request import Purpose, Request, Targets
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.task import Task
from firstword.serving.text.chat import ChatTemplate, Conversation
from firstword.serving.text.constraints import GrammarCompiler
from firstword.serving.text.detokenizer import Detokenizer
from firstword.serving.text.infill import Infill, find_infill
from firstword.serving.text.layout import Layout
from firstword.serving.text.vocabulary import Vocabulary

# Text has about four characters a token. A prompt with far more than fit is not read to its end.
_AMPLE_TOKEN_CHARACTERS = 32


@dataclass(kw_only=True)
class Runtime:
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    template: ChatTemplate | None
    loop: Loop
    context_tokens: int
    targets: Targets
    description: str
    notes: Sequence[str] = ()  # What a user should know at start.

    @cached_property
    def markers(self) -> frozenset[int]:
        """The control tokens that a reply must spell out, to be read as thought and calls."""
        return self.template.markers if self.template else frozenset()

    @cached_property
    def grammars(self) -> GrammarCompiler:
        size = self.checkpoint.architecture.vocabulary_size
        return GrammarCompiler(self.vocabulary, size, self.checkpoint.end_tokens, self.markers)

    @cached_property
    def infill(self) -> Infill | None:
        return find_infill(self.vocabulary)

    @property
    def backend(self) -> Backend:
        return self.loop.backend

    def close(self) -> None:
        self.loop.close()

    def sampling(self, **options: Any) -> Sampling:
        """An option that is None takes the checkpoint's default. No seed means a random one."""
        given = {name: value for name, value in options.items() if value is not None}
        given.setdefault("seed", secrets.randbits(63))
        return Sampling(**self._usual_sampling | given)

    def render(self, conversation: Conversation) -> str:
        return self._template().render(conversation)

    def tokenize(self, prompt: Prompt) -> Sequence[int]:
        if isinstance(prompt, Conversation):
            return self._encode(self.render(prompt), add_start=False)
        return self._encode(prompt, add_start=True) if isinstance(prompt, str) else prompt

    def layout(self, job: Job, tokens: Sequence[int]) -> Layout:
        """Of the reply to a job, whose prompt has these tokens."""
        if not isinstance(job.prompt, Conversation):
            return Layout(job.demands)
        if job.prompt.unfinished and (job.demands.answer or job.demands.must_call):
            raise InvalidRequest(
                "Continuing a message is not supported together with a schema or a forced call.",
                param="messages",
            )
        return self._template().layout(job.demands, tokens)

    def start(
        self,
        job: Job,
        tokens: Sequence[int],
        arrival_s: float,
        listener: Listener,
        *,
        admitted: bool = False,
    ) -> Task:
        """`tokens` are those of the job's prompt. Raises InvalidRequest or Overloaded."""
        self.check_tokens(tokens, "prompt")
        self.check_tokens(list(job.sampling.bias), "logit_bias")
        self.check_tokens(list(job.stop_tokens), "stop_token_ids")
        room = self._room_after(tokens, needed=0 if job.max_tokens == 0 else 1)
        purpose = Purpose.READ_AHEAD if job.max_tokens == 0 else Purpose.REPLY
        request = Request(
            prompt=tokens,
            max_tokens=room if job.max_tokens is None else min(job.max_tokens, room),
            arrival_s=arrival_s,
            purpose=Purpose.SCORE if job.score_prompt else purpose,
            sampling=job.sampling,
            end_tokens=job.stop_tokens.union(() if job.ignore_eos else self.checkpoint.end_tokens),
            min_tokens=job.min_tokens,
            constraint=job.constraint,
            targets=job.targets,
            priority=job.priority,
            partition=job.partition,
            admitted=admitted,
        )
        reply = self._reply(listener, job, perf_counter() - arrival_s)
        return self.loop.submit(request, reply, job.cache_key)

    def check_tokens(self, tokens: Sequence[int], param: str) -> None:
        size = self.checkpoint.architecture.vocabulary_size
        for extreme in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= extreme < size:
                raise InvalidRequest(
                    f"{param} has the token {extreme}, and the model's are 0 to {size - 1}.",
                    param=param,
                )

    def read_next_turn_ahead(self, conversation: Conversation, partition: str) -> None:
        """History can come back in other tokens than those generated. Read it as it will come."""
        with suppress(FirstwordError):  # It is only a guess at what comes next.
            tokens = self.vocabulary.encode(self._template().render_until_next_words(conversation))
            self.check_tokens(tokens, "prompt")
            self._room_after(tokens, needed=1)
            request = Request(
                prompt=tokens,
                max_tokens=0,
                arrival_s=perf_counter(),
                purpose=Purpose.READ_AHEAD,
                partition=partition,
            )
            self.loop.submit_guess(request, self._reply(lambda _: None, Job(prompt=tokens), 0))

    def pin(self, conversation: Conversation) -> int:
        """Keeps the start of a conversation cached for everybody. Gives its length."""
        tokens = self.vocabulary.encode(self._template().render_until_next_words(conversation))
        self._room_after(tokens, needed=1)
        cache = self.loop.scheduler.cache
        if len(tokens) > (cache.available_pages - cache.pages // 2) * cache.page_tokens:
            raise FirstwordError(
                "These prompts would pin over half the cache. Raise --cache-memory."
            )
        done: Future[None] = Future()
        request = Request(
            prompt=tokens, max_tokens=0, arrival_s=perf_counter(), purpose=Purpose.PIN
        )
        self.loop.submit(request, self._reply(_settles(done), Job(prompt=tokens), 0))
        done.result()
        self.context_tokens = min(self.context_tokens, cache.available_pages * cache.page_tokens)
        return len(tokens)

    @cached_property
    def _usual_sampling(self) -> dict[str, Any]:
        return asdict(self.checkpoint.defaults)

    def _encode(self, text: str, *, add_start: bool) -> list[int]:
        if len(text) > (ample := _AMPLE_TOKEN_CHARACTERS * self.context_tokens):
            count = len(self.vocabulary.encode(text[:ample]))
            if count > 2 * self.context_tokens:
                raise self._too_long(f"over {count}")
        return self.vocabulary.encode(text, add_start=add_start)

    def _reply(self, listener: Listener, job: Job, tokenize_s: float) -> OutputProcessor:
        starts_text = isinstance(job.prompt, Conversation) and not job.prompt.unfinished
        detokenizer = Detokenizer(self.vocabulary, starts_text=starts_text, shown=job.shown_tokens)
        return OutputProcessor(listener, detokenizer, job.stops, tokenize_s)

    def _template(self) -> ChatTemplate:
        if self.template is None:
            raise InvalidRequest(
                f"{self.checkpoint.name} has no chat template. Send it a plain prompt.",
                param="messages",
            )
        return self.template

    def _room_after(self, tokens: Sequence[int], needed: int) -> int:
        if not tokens:
            raise InvalidRequest("The prompt is empty.", param="prompt")
        if (room := self.context_tokens - len(tokens)) < needed:
            raise self._too_long(str(len(tokens)))
        return room

    def _too_long(self, count: str) -> InvalidRequest:
        return InvalidRequest(
            f"The prompt is too long: it has {count} tokens, and the context holds "
            f"{self.context_tokens}, the reply included. Shorten it.",
            code="context_length_exceeded",
        )


def _settles(done: Future[None]) -> Callable[[Delta | EngineStopped], None]:
    def listen(event: Delta | EngineStopped) -> None:
        if isinstance(event, EngineStopped):
            done.set_exception(event)
        elif event.summary:
            done.set_result(None)

    return listen
