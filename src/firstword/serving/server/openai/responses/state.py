"""Gives state to a route that has none: puts stored items into a request, and stores its reply.

It works on the JSON as it travels, so it stands before one server's route or a fleet's alike.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, takewhile
from typing import Any, TypeVar

from pydantic_core import from_json, to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from firstword.errors import InvalidRequest
from firstword.serving.server import limits
from firstword.serving.server.bodies import Body, Json, parse_body, read_content
from firstword.serving.server.openai.responses.items import item_type
from firstword.serving.server.openai.responses.store import (
    ItemChain,
    ResponseStore,
    StoredItem,
    StoredResponse,
)
from firstword.serving.server.refusals import NotFound

T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Response]]

_INLINE_BODY_BYTES = 100_000  # Parsed and written again in about a millisecond.
_LAST_EVENTS = (b"event: response.completed\n", b"event: response.incomplete\n")


@dataclass(frozen=True, slots=True)
class Submitted:
    """A request's body, cut up as far as its state needs. The route checks the rest."""

    options: bytes  # A JSON object, with every field but the items.
    items: Sequence[StoredItem | str]  # A string is the id of a stored item.
    previous_id: str | None
    store: bool


class _StateFields(Body):
    model_config = {"extra": "allow"}  # noqa: RUF012

    input: Any = None
    previous_items: None = None  # No caller's to send.
    previous_response_id: str | None = None
    store: bool = True


class ResponseState:
    def __init__(self, store: ResponseStore, stateless: Handler) -> None:
        self._store, self._stateless = store, stateless
        self._large = ThreadPoolExecutor(1, "responses")
        _StateFields.model_rebuild()  # Or the first request would wait for its validator.

    async def answer(self, request: Request) -> ASGIApp:
        content = await read_content(request)
        submitted = await self.work(len(content), partial(self.cut_up, content))
        del content  # The request may now wait long.
        return await self.respond(request.scope, request.receive, submitted, {}, lambda _: None)

    async def work(self, size_bytes: int, work: Callable[[], T]) -> T:
        """Large bodies take turns on one thread."""
        if size_bytes <= _INLINE_BODY_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._large, work)

    def cut_up(self, content: bytes, **overrides: object) -> Submitted:
        body = parse_body(content, _StateFields)
        store = body.store and self._store.most_bytes > 0
        state = {"previous_response_id": body.previous_response_id, "store": store}
        options = to_json((body.model_extra or {}) | state | overrides)
        return Submitted(options, _items(body.input), body.previous_response_id or None, store)

    async def respond(
        self,
        scope: Scope,
        receive: Receive,
        submitted: Submitted,
        unstored: Mapping[str, ItemChain],
        finished: Callable[[StoredResponse], None],
    ) -> ASGIApp:
        """`unstored` is what can be continued besides the store's. `finished` hears of the
        response before its last event is sent."""
        tenant = scope["state"]["tenant"]
        earlier = self._earlier(tenant, submitted.previous_id, unstored)
        items = [self._item(tenant, i) if isinstance(i, str) else i for i in submitted.items]
        items = _without_repeats(earlier.items, items) if earlier else items
        content = _whole_body(submitted.options, earlier.all_items() if earlier else [], items)
        reply = await self._stateless(_request(scope, content, receive))

        def keep(response: Json) -> None:
            output = [_stored(item["id"], item) for item in response["output"]]
            chain = ItemChain.after(earlier, [*items, *output])
            stored = StoredResponse(response["id"], to_json(response), chain, len(output))
            if submitted.store:
                self._store.add(tenant, stored)
            finished(stored)

        return partial(_watch, reply, keep)

    def _earlier(
        self, tenant: str, identifier: str | None, unstored: Mapping[str, ItemChain]
    ) -> ItemChain | None:
        if identifier is None:
            return None
        if identifier in unstored:
            return unstored[identifier]
        if stored := self._store.response(tenant, identifier):
            return stored.chain
        raise InvalidRequest(
            f"Previous response with id {identifier!r:.80} not found. It was not stored, or has "
            "expired. Send the whole conversation as input.",
            param="previous_response_id",
            code="previous_response_not_found",
        )

    def _item(self, tenant: str, identifier: str) -> StoredItem:
        if item := self._store.item(tenant, identifier):
            return item
        raise NotFound(
            f"Item with id {identifier!r:.80} not found. It was not stored, or has expired. "
            "Send the item itself.",
            param="input",
        )


def _items(given: Any) -> list[StoredItem | str]:
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list | None):
        raise InvalidRequest("input: should be a string or a list.", param="input")
    if len(given or ()) > limits.MESSAGES:
        raise InvalidRequest(f"input: past the limit of {limits.MESSAGES:,} items.", param="input")
    items: list[StoredItem | str] = []
    stem = secrets.token_hex(12)
    for index, item in enumerate(given or ()):
        if not isinstance(item, dict):
            raise InvalidRequest(f"input.{index}: should be an object.", param=f"input.{index}")
        identifier, kind = item.get("id"), item_type(item)
        if isinstance(identifier, str) and kind == "item_reference":
            items.append(identifier)
        elif isinstance(identifier, str) and identifier:
            items.append(_stored(identifier, item))
        else:
            prefix = "msg" if kind == "message" else "item"
            items.append(_stored(f"{prefix}_{stem}{index:x}", item))
    return items


def _stored(identifier: str, item: Json) -> StoredItem:
    said = None
    if item_type(item) in ("function_call", "custom_tool_call"):
        said = item.get("call_id")
    elif item_type(item) == "reasoning":
        said = identifier
    elif item.get("role") == "assistant":
        said = item.get("content")
        if isinstance(said, list):
            said = "".join(str(part.get("text")) for part in said if isinstance(part, dict))
    return StoredItem(identifier, to_json(item), hash(str(said).strip()) if said else None)


def _without_repeats(previous: Sequence[StoredItem], items: list[StoredItem]) -> list[StoredItem]:
    """LiveKit begins its input with the output of the response that it continues."""
    said = set(takewhile(bool, (item.fingerprint for item in reversed(previous))))
    return list(dropwhile(lambda item: item.fingerprint in said, items))


def _whole_body(options: bytes, earlier: list[StoredItem], items: list[StoredItem]) -> bytes:
    if len(options) + sum(len(item.json) + 1 for item in earlier + items) > limits.BODY_BYTES:
        raise HTTPException(
            413,
            f"With its stored items, the body is past the limit of {limits.BODY_BYTES:,} bytes.",
        )
    lists = (b",".join(item.json for item in each) for each in (earlier, items))
    return b'{"previous_items":[%b],"input":[%b],%b' % (*lists, options[1:])


def _request(scope: Scope, content: bytes, receive: Receive) -> Request:
    """The same caller, with another body."""
    unread = [{"type": "http.request", "body": content}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    headers = [header for header in scope["headers"] if header[0] != b"content-length"]
    return Request({**scope, "type": "http", "method": "POST", "headers": headers}, receive_again)


async def _watch(
    reply: ASGIApp, keep: Callable[[Json], None], scope: Scope, receive: Receive, send: Send
) -> None:
    """Passes a reply on. `keep` gets the finished response before the client does."""
    head: Message = {}
    whole = bytearray()

    async def pass_on(message: Message) -> None:
        if message["type"] == "http.response.start":
            head.update(message)
        elif b"event-stream" in dict(head["headers"]).get(b"content-type", b""):
            if (start := max(map(message["body"].rfind, _LAST_EVENTS))) >= 0:
                keep(from_json(message["body"][start:].partition(b"data: ")[2])["response"])
        elif head["status"] == 200:
            whole.extend(message["body"])
            if not message.get("more_body") and "output" in (response := from_json(whole)):
                keep(response)
        await send(message)

    await reply(scope, receive, pass_on)
