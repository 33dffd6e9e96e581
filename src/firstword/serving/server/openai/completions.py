"""POST /v1/completions"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Annotated, Any, cast

from pydantic import Field, field_validator
from starlette.requests import Request
from starlette.responses import Response

from firstword.errors import InvalidRequest
from firstword.serving.engine.job import Job
from firstword.serving.engine.processor import Processor
from firstword.serving.scheduling.step import Sample
from firstword.serving.server import limits
from firstword.serving.server.bodies import Items, Json
from firstword.serving.server.exchange import Choice
from firstword.serving.server.openai.options import ChoiceOptions, TopLogprobs
from firstword.serving.server.openai.replies import envelope, respond
from firstword.serving.server.options import Caller, Limit
from firstword.serving.server.service import Service
from firstword.serving.text.detokenizer import Detokenizer
from firstword.serving.text.infill import Infill
from firstword.serving.text.layout import OutputConstraints
from firstword.serving.text.parser import Kind, Piece
from firstword.serving.text.vocabulary import Vocabulary

_Prompt = str | Items[int]


class CompletionRequest(ChoiceOptions):
    prompt: _Prompt | Annotated[Items[_Prompt], Field(max_length=limits.REPLIES)]
    suffix: str | None = Field(None, description="Asks for what goes between the prompt and this.")
    max_tokens: Limit = 16
    add_special_tokens: bool = Field(True, description="Whether a text gets the model's BOS.")
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int = Field(1, description="No more than n.")

    @field_validator("prompt", mode="before")
    @classmethod
    def _few_enough(cls, prompt: Any) -> Any:
        """Else the complaint would be that a text is no token id."""
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        if several and len(prompt) > limits.REPLIES:
            raise InvalidRequest(
                f"prompt: past the limit of {limits.REPLIES:,} prompts.", param="prompt"
            )
        return prompt

    def jobs(self, processor: Processor, caller: Caller) -> Sequence[Job]:
        prompts, infill = self.prompts(), self._infill(processor)
        if self.best_of > self.n:
            raise InvalidRequest("best_of is not supported. Use n and logprobs.", param="best_of")
        if len(prompts) * self.n > limits.REPLIES:
            raise InvalidRequest(
                f"Prompts times n is past the limit of {limits.REPLIES:,}.", param="n"
            )
        if infill:
            prompts = [infill.prompt(str(prefix), self.suffix or "") for prefix in prompts]
        job = partial(
            self.job,
            processor,
            caller,
            add_start=self.add_special_tokens,
            max_tokens=self.max_tokens,
            stops=self.stops,
            stop_tokens=infill.end_tokens(processor.vocabulary) if infill else frozenset(),
            constraints=OutputConstraints(answer=self.answer()),
            top_logprobs=self.logprobs,
            score_prompt=self.echo and self.logprobs is not None,
        )
        return [job(prompt, choice=choice) for prompt in prompts for choice in range(self.n)]

    def prompts(self) -> Sequence[_Prompt]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [cast(_Prompt, self.prompt)]
        return self.prompt

    def _infill(self, processor: Processor) -> Infill | None:
        """An editor sends an empty suffix at the end of a file, which any model can continue."""
        if self.suffix is None:
            return None
        if self.echo or not all(isinstance(prompt, str) for prompt in self.prompts()):
            obstacle = "together with echo or with token ids"
        elif processor.infill is None:
            obstacle = "by this model, which has no fill-in-the-middle tokens"
        else:
            return processor.infill
        if self.suffix:
            raise InvalidRequest(f"suffix is not supported {obstacle}.", param="suffix")
        return None


async def create(service: Service, request: Request) -> Response:
    """Continue, score or fill in a text."""
    body, exchange = await service.start(request, CompletionRequest)
    head = envelope("cmpl", "text_completion", service.processor.checkpoint.name)
    vocabulary, writers = service.processor.vocabulary, []
    for choice in exchange.choices:
        if not choice.job.sampling.choice:
            echo = _Echo(choice, vocabulary) if body.echo else None
        writers.append(_CompletionWriter(choice, vocabulary, echo))
    return respond(exchange, body, head, writers)


class _Echo:
    """A prompt's text, and where each of its tokens starts, worked out once for all its choices."""

    def __init__(self, first: Choice, vocabulary: Vocabulary) -> None:
        self._first, self._vocabulary = first, vocabulary

    @cached_property
    def text(self) -> str:
        prompt = self._first.job.prompt
        return prompt if isinstance(prompt, str) else "".join(self._pieces())

    @cached_property
    def offsets(self) -> list[int]:
        return [*accumulate(map(len, self._pieces()), initial=0)][: len(self._first.prompt_tokens)]

    def _pieces(self) -> Iterator[str]:
        """A BOS is no part of the text."""
        shown = self._vocabulary.controls - {self._vocabulary.start_token}
        detokenizer = Detokenizer(self._vocabulary, starts_text=True, shown=shown)
        yield from map(detokenizer.add, self._first.prompt_tokens)
        yield detokenizer.finish()


class _CompletionWriter:
    def __init__(self, choice: Choice, vocabulary: Vocabulary, echo: _Echo | None) -> None:
        self._choice, self._vocabulary, self._owed_echo = choice, vocabulary, echo
        self._detokenizer = Detokenizer(vocabulary, starts_text=False)
        self._offset = 0

    def whole(self) -> Json:
        return self._write(self._choice.parts.text_of(Kind.TEXT))

    def more(self, pieces: Sequence[Piece]) -> Json:
        return self._write("".join(piece.text for piece in pieces))

    def _write(self, text: str) -> Json:
        choice, echo, self._owed_echo = self._choice, self._owed_echo, None
        if echo:
            text, self._offset = echo.text + text, len(echo.text)
        if choice.job.sampling.top_logprobs is None:
            return {"text": text, "logprobs": None}
        offsets = [*echo.offsets] if echo else []
        samples: list[Sample | None] = [None, *choice.scores] if echo else []
        for sample in choice.samples:
            samples.append(sample)
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.add(sample.token))
        return {"text": text, "logprobs": self._logprobs(samples) | {"text_offset": offsets}}

    def _logprobs(self, samples: Sequence[Sample | None]) -> Json:
        """None stands for the prompt's first token, which nothing predicts."""
        name, first = self._vocabulary.name_of, self._choice.prompt_tokens[0]

        def rivals(sample: Sample) -> Json:
            ranked = [*sample.top_logprobs, (sample.token, sample.logprob)]
            return {name(token): logprob for token, logprob in ranked}

        return {
            "tokens": [name(sample.token if sample else first) for sample in samples],
            "token_logprobs": [sample and sample.logprob for sample in samples],
            "top_logprobs": [sample and rivals(sample) for sample in samples],
        }
