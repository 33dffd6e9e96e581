"""POST /v1/chat/completions"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from firstword.serving.engine.job import Job
from firstword.serving.engine.processor import Processor
from firstword.serving.server.bodies import Body, Items, Json
from firstword.serving.server.exchange import Choice
from firstword.serving.server.openai.messages import Chat
from firstword.serving.server.openai.options import FOREIGN_OPTIONS, ChoiceOptions, TopLogprobs
from firstword.serving.server.openai.replies import envelope, respond
from firstword.serving.server.options import Caller, MaxTokens
from firstword.serving.server.service import Service
from firstword.serving.server.tools import Mode, Name, output_constraints
from firstword.serving.text.chat import Conversation
from firstword.serving.text.layout import OutputConstraints
from firstword.serving.text.parser import Kind, Part, Piece
from firstword.serving.text.vocabulary import Vocabulary


class FunctionName(Body):
    name: Name


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class Allowed(Body):
    mode: Mode = "auto"
    tools: Items[NamedTool]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class ChatRequest(Chat, ChoiceOptions):
    unsupported = FOREIGN_OPTIONS | {
        "functions": "Use tools.",
        "function_call": "Use tool_choice.",
        "audio": "Replies are text.",
        "web_search_options": "Offer the search as a tool.",
        "moderation": "Leave it out.",
    }

    max_completion_tokens: MaxTokens | None = None
    tool_choice: Mode | Annotated[NamedTool | AllowedTools, Field(discriminator="type")] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: Items[Literal["text"]] | None = None

    def prompts(self) -> Sequence[Conversation]:
        return [self.conversation()]

    def jobs(self, processor: Processor, caller: Caller) -> Sequence[Job]:
        limit = self.max_completion_tokens
        job = partial(
            self.job,
            processor,
            caller,
            self.conversation(),
            max_tokens=self.max_tokens if limit is None else limit,
            stops=self.stops,
            constraints=self._constraints(),
            top_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )
        return [job(choice=choice) for choice in range(self.n)]

    def _constraints(self) -> OutputConstraints:
        ask = partial(output_constraints, self.functions, answer=self.answer())
        match self.tool_choice:
            case NamedTool(function=function):
                return ask("required", only=[function.name], parallel=False)
            case AllowedTools(allowed_tools=allowed):
                names = [tool.function.name for tool in allowed.tools]
                return ask(allowed.mode, only=names, parallel=self.parallel_tool_calls)
            case mode:
                return ask(mode, parallel=self.parallel_tool_calls)


async def create(service: Service, request: Request) -> Response:
    """Answer a conversation."""
    body, exchange = await service.start(request, ChatRequest)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = envelope("chatcmpl", kind, service.processor.checkpoint.name)
    writers = [_ChatWriter(choice, service.processor.vocabulary) for choice in exchange.choices]
    return respond(exchange, body, head, writers)


class _ChatWriter:
    def __init__(self, choice: Choice, vocabulary: Vocabulary) -> None:
        self._choice, self._vocabulary = choice, vocabulary
        self._introduced = False
        self._sent_samples = 0

    def whole(self) -> Json:
        parts = self._choice.parts
        text, reasoning = parts.text_of(Kind.TEXT), parts.text_of(Kind.REASONING)
        message: Json = {"role": "assistant", "content": text or (None if parts.calls else "")}
        if reasoning:
            message["reasoning_content"] = reasoning
        if parts.calls:
            message["tool_calls"] = [_call(part, part.text) for part in parts.calls]
        return {"message": message, "logprobs": self._logprobs()}

    def more(self, pieces: Sequence[Piece]) -> Json:
        delta: Json = {} if self._introduced else {"role": "assistant"}
        self._introduced = True
        for piece in pieces:
            if piece.part.kind is Kind.CALL:
                self._add_to_calls(delta.setdefault("tool_calls", []), piece)
            else:
                name = "content" if piece.part.kind is Kind.TEXT else "reasoning_content"
                delta[name] = delta.get(name, "") + piece.text
        if not pieces and not self._choice.parts.calls:
            delta["content"] = ""
        return {"delta": delta, "logprobs": self._logprobs()}

    def _add_to_calls(self, calls: list[Json], piece: Piece) -> None:
        """One entry for a call in each chunk: clients merge by index only across chunks."""
        index = self._choice.parts.calls.index(piece.part)
        if piece.opens:
            calls.append({"index": index, **_call(piece.part, "")})
        elif not calls:
            calls.append({"index": index, "function": {"arguments": ""}})
        calls[-1]["function"]["arguments"] += piece.text

    def _logprobs(self) -> Json | None:
        """Of the tokens since it was last asked."""
        if self._choice.job.sampling.top_logprobs is None:
            return None
        samples = self._choice.samples[self._sent_samples :]
        self._sent_samples += len(samples)
        entry = self._logprob
        return {
            "content": [
                entry(s.token, s.logprob) | {"top_logprobs": [entry(*t) for t in s.top_logprobs]}
                for s in samples
            ]
        }

    def _logprob(self, token: int, logprob: float) -> Json:
        spelling = list(self._vocabulary.bytes_of(token))
        return {"token": self._vocabulary.name_of(token), "logprob": logprob, "bytes": spelling}


def _call(part: Part, arguments: str) -> Json:
    function = {"name": part.name, "arguments": arguments}
    return {"id": part.call_id, "type": "function", "function": function}
