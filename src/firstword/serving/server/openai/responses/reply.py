"""A reply in the Responses dialect, whole or as events."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import count

from starlette.requests import Request
from starlette.responses import Response

from firstword.errors import FirstwordError
from firstword.serving.server.bodies import Json
from firstword.serving.server.delivery import EventStream, WholeReply, json_response, named_event
from firstword.serving.server.exchange import Exchange
from firstword.serving.server.openai.responses.request import ResponsesInput, ResponsesRequest
from firstword.serving.server.openai.responses.toolset import (
    BuiltInTool,
    ToolSelector,
    ToolSelectors,
)
from firstword.serving.server.refusals import ErrorFormat, Refusal
from firstword.serving.server.service import Service
from firstword.serving.server.tools import CustomInput
from firstword.serving.text.parser import Kind, Part, Piece

_ID_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}
_STEMS = {
    Kind.REASONING: "reasoning_text",
    Kind.TEXT: "output_text",
    Kind.CALL: "function_call_arguments",
}
_ECHOED = {
    *("instructions", "max_output_tokens", "parallel_tool_calls"),
    *("previous_response_id", "store", "truncation"),
}


async def create(service: Service, request: Request) -> Response:
    """Answer a conversation, in the Responses dialect."""
    body, exchange = await service.start(request, ResponsesRequest)
    writer = _ResponseWriter(body, exchange, service.processor.checkpoint.name)
    if body.stream:
        return EventStream(exchange, writer.events())
    return WholeReply(exchange, writer.whole)


async def count_tokens(service: Service, request: Request) -> Response:
    """Count the tokens of a response's input."""
    processor = service.processor

    def measure(body: ResponsesInput) -> int:
        text = processor.render(body.conversation())
        return sum(map(len, processor.vocabulary.encode_in_pieces(text)))

    tokens = await service.read(request, ResponsesInput, measure)
    return json_response({"object": "response.input_tokens", "input_tokens": tokens})


class _ResponseWriter:
    def __init__(self, body: ResponsesRequest, exchange: Exchange, model: str) -> None:
        self._exchange, self._choice = exchange, exchange.choices[0]
        self._numbers = count()
        self._open: Part | None = None
        self._callees, self._input = body.toolset.callees, CustomInput()
        sampling, choice = self._choice.job.sampling, body.tool_choice
        self._begun: Json = body.model_dump(include=_ECHOED) | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "metadata": body.metadata or {},
            "tools": [
                tool.model_dump(exclude_none=True)
                for tool in body.tools
                if not isinstance(tool, BuiltInTool)
            ],
            "tool_choice": choice if isinstance(choice, str) else _selection(choice),
            "usage": None,
        }
        if body.toolset.ignored:
            self._begun["ignored_tools"] = body.toolset.ignored

    def whole(self) -> Json:
        usage, parts = self._exchange.usage(), self._choice.parts
        reason = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return self._begun | {
            "status": self._status,
            "incomplete_details": reason,
            "output": [
                self._item(part, self._status if part is parts[-1] else "completed")
                for part in parts
            ],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
            "timings": self._exchange.timings(),
        }

    async def events(self) -> AsyncIterator[bytes]:
        """Those that begin the stream travel with its first token."""
        waiting = b"".join(self._event(e, response=self._begun) for e in ("created", "in_progress"))
        try:
            async for _, pieces in self._exchange.pieces():
                yield waiting + b"".join(self._more(pieces))
                waiting = b""
        except FirstwordError as error:
            number = next(self._numbers)
            yield waiting + Refusal.of(error).event(ErrorFormat.RESPONSES, self._begun, number)
            return
        yield b"".join(self._close(self._status)) + self._event(self._status, response=self.whole())

    @property
    def _status(self) -> str:
        unfinished = self._choice.cut_short and not self._choice.job.reads_ahead
        return "incomplete" if unfinished else "completed"

    def _more(self, pieces: Sequence[Piece]) -> Iterator[bytes]:
        for piece in pieces:
            part = piece.part
            if piece.opens:
                yield from self._close("completed")
                self._open, self._input = part, CustomInput()
                item = self._item(part, "in_progress")
                yield self._event("output_item.added", output_index=part.index, item=item)
                if part.kind is not Kind.CALL:
                    yield self._within(part, "content_part.added", part=_content(part, ""))
            if text := self._input.add(piece.text) if self._is_custom(part) else piece.text:
                yield self._text_event(part, "delta", delta=text)

    def _close(self, status: str) -> Iterator[bytes]:
        if (part := self._open) is None:
            return
        item = self._item(part, status)
        if self._is_custom(part):
            yield self._text_event(part, "done", input=item["input"])
        elif part.kind is Kind.CALL:
            yield self._text_event(part, "done", name=item["name"], arguments=part.text)
        else:
            yield self._text_event(part, "done", text=part.text)
            yield self._within(part, "content_part.done", part=_content(part, part.text))
        yield self._event("output_item.done", output_index=part.index, item=item)

    def _text_event(self, part: Part, stage: str, **fields: object) -> bytes:
        if part.kind is Kind.TEXT:
            fields["logprobs"] = []
        stem = "custom_tool_call_input" if self._is_custom(part) else _STEMS[part.kind]
        return self._within(part, f"{stem}.{stage}", **fields)

    def _within(self, part: Part, kind: str, /, **fields: object) -> bytes:
        if part.kind is not Kind.CALL:
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(part), output_index=part.index, **fields)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _item(self, part: Part, status: str) -> Json:
        """One that is in progress is empty: its text follows in events."""
        text = "" if status == "in_progress" else part.text
        head = {"id": self._item_id(part), "status": status}
        if part.kind is Kind.CALL:
            return head | self._call(part, text)
        content = [_content(part, text)] if text else []
        if part.kind is Kind.REASONING:
            return {"type": "reasoning", **head, "summary": [], "content": content}
        return {"type": "message", **head, "role": "assistant", "content": content}

    def _call(self, part: Part, arguments: str) -> Json:
        callee = self._callees[part.name]
        call = {"call_id": part.call_id, "name": callee.name}
        if callee.namespace:
            call["namespace"] = callee.namespace
        if callee.custom:
            return {"type": "custom_tool_call", **call, "input": CustomInput().add(arguments)}
        return {"type": "function_call", **call, "arguments": arguments}

    def _item_id(self, part: Part) -> str:
        return f"{'ctc' if self._is_custom(part) else _ID_PREFIXES[part.kind]}_{part.id}"

    def _is_custom(self, part: Part) -> bool:
        return part.kind is Kind.CALL and self._callees[part.name].custom


def _selection(choice: ToolSelector | ToolSelectors) -> Json:
    mode = {"mode": choice.mode} if isinstance(choice, ToolSelectors) else {}
    return choice.model_dump(exclude_defaults=True) | mode


def _content(part: Part, text: str) -> Json:
    content = {"type": _STEMS[part.kind], "text": text}
    return {**content, "annotations": []} if part.kind is Kind.TEXT else content
