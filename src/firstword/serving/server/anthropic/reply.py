"""A reply in the Messages dialect, whole or as events."""

import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress

from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import Response

from firstword.errors import FirstwordError
from firstword.serving.server.anthropic.request import CountRequest, MessagesRequest
from firstword.serving.server.bodies import Json
from firstword.serving.server.delivery import EventStream, WholeReply, json_response, named_event
from firstword.serving.server.exchange import Exchange
from firstword.serving.server.refusals import ErrorFormat, Refusal
from firstword.serving.server.service import Service
from firstword.serving.text.parser import Kind, Part, Piece

_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


async def create(service: Service, request: Request) -> Response:
    """Answer a conversation, in Anthropic's dialect."""
    body, exchange = await service.start(request, MessagesRequest)
    writer = _MessageWriter(exchange, body, service.processor.checkpoint.name)
    if body.stream:
        return EventStream(exchange, writer.events())
    return WholeReply(exchange, writer.whole)


async def count_tokens(service: Service, request: Request) -> Response:
    """Count a conversation's tokens."""

    def count(body: CountRequest) -> int:
        text = service.processor.render(body.conversation())
        return sum(map(len, service.processor.vocabulary.encode_in_pieces(text)))

    return json_response({"input_tokens": await service.read(request, CountRequest, count)})


class _MessageWriter:
    def __init__(self, exchange: Exchange, body: MessagesRequest, model: str) -> None:
        self._exchange, self._choice = exchange, exchange.choices[0]
        identifier = f"msg_{secrets.token_hex(12)}"
        self._head: Json = {
            "id": identifier,
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        if body.ignored_tools:
            self._head["ignored_tools"] = [tool.type for tool in body.ignored_tools]
        self._omitted = (
            Kind.REASONING if body.thinking and body.thinking.display == "omitted" else None
        )

    def whole(self) -> Json:
        content = [
            _block(part, "" if part.kind is self._omitted else part.text)
            for part in self._choice.parts
        ]
        return {**self._head, "content": content, **self._ending(), **self._account()}

    async def events(self) -> AsyncIterator[bytes]:
        """The one that begins the stream travels with its first token."""
        begun = False
        try:
            async for _, pieces in self._exchange.pieces():
                yield (b"" if begun else self._start()) + b"".join(_more(pieces, self._omitted))
                begun = True
        except FirstwordError as error:
            yield Refusal.of(error).event(ErrorFormat.ANTHROPIC)
            return
        parts = self._choice.parts
        yield (
            (named_event("content_block_stop", index=parts[-1].index) if parts else b"")
            + named_event("message_delta", delta=self._ending(), **self._account())
            + named_event("message_stop")
        )

    def _start(self) -> bytes:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return named_event("message_start", message=self._head | empty | {"usage": self._usage()})

    def _ending(self) -> Json:
        choice = self._choice
        assert choice.summary
        if (stop := choice.summary.matched_stop) is not None:
            reason = "stop_sequence"
        elif choice.cut_short:
            reason = "max_tokens"
        else:
            reason = "tool_use" if choice.awaits_tools else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _account(self) -> Json:
        return {"usage": self._usage(), "timings": self._exchange.timings()}

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out those that came from the cache."""
        usage = self._exchange.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
        }


def _more(pieces: Sequence[Piece], omitted: Kind | None) -> Iterator[bytes]:
    for piece in pieces:
        part = piece.part
        if piece.opens:
            if part.index:
                yield named_event("content_block_stop", index=part.index - 1)
            yield named_event(
                "content_block_start", index=part.index, content_block=_block(part, "")
            )
        if piece.text and part.kind is not omitted:
            kind, name = _DELTAS[part.kind]
            delta = {"type": kind, name: piece.text}
            yield named_event("content_block_delta", index=part.index, delta=delta)


def _block(part: Part, text: str) -> Json:
    if part.kind is Kind.TEXT:
        return {"type": "text", "text": text}
    if part.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": text, "signature": ""}
    block = {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": {}}
    with suppress(ValueError):  # A call that was cut short keeps the arguments that are whole.
        block["input"] = from_json(text, allow_partial=True)
    return block
