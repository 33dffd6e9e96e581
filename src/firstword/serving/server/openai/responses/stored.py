"""The routes that fetch and delete stored responses."""

from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import Response

from firstword.errors import InvalidRequest
from firstword.serving.server.bodies import Json
from firstword.serving.server.delivery import json_response
from firstword.serving.server.openai.responses.items import item_type
from firstword.serving.server.openai.responses.store import (
    ResponseStore,
    StoredItem,
    StoredResponse,
)
from firstword.serving.server.refusals import NotFound

USUAL_PAGE_ITEMS, MOST_PAGE_ITEMS = 20, 100


async def fetch(store: ResponseStore, request: Request) -> Response:
    """Fetch a stored response."""
    if request.query_params.get("stream", "false").lower() != "false":
        raise InvalidRequest(
            "stream is not supported for a stored response. Fetch it whole.",
            param="stream",
            code="unsupported_parameter",
        )
    return Response(_find(store, request).json, media_type="application/json")


async def delete(store: ResponseStore, request: Request) -> Response:
    """Delete a stored response."""
    identifier = _find(store, request).id
    store.remove(request.state.tenant, identifier)
    return json_response({"id": identifier, "object": "response.deleted", "deleted": True})


async def input_items(store: ResponseStore, request: Request) -> Response:
    """List the items that a stored response answered."""
    response, query = _find(store, request), request.query_params
    limit, order = query.get("limit", str(USUAL_PAGE_ITEMS)), query.get("order", "desc")
    if limit not in map(str, range(1, MOST_PAGE_ITEMS + 1)):
        raise InvalidRequest(f"limit: should be from 1 to {MOST_PAGE_ITEMS}.", param="limit")
    if order not in ("asc", "desc"):
        raise InvalidRequest("order: should be 'asc' or 'desc'.", param="order")
    items = response.chain.all_items()[: -response.outputs or None]
    if order == "desc":
        items.reverse()
    if after := query.get("after"):
        # An id may be there twice. To go on from its last place always makes progress.
        places = {item.id: place for place, item in enumerate(items)}
        if after not in places:
            raise NotFound(f"Item with id {after!r:.80} not found.", param="after")
        items = items[places[after] + 1 :]
    page = items[: int(limit)]
    return json_response(
        {
            "object": "list",
            "data": list(map(_listed, page)),
            "first_id": page[0].id if page else "",
            "last_id": page[-1].id if page else "",
            "has_more": len(items) > len(page),
        }
    )


def _find(store: ResponseStore, request: Request) -> StoredResponse:
    identifier = request.path_params["response_id"]
    if response := store.response(request.state.tenant, identifier):
        return response
    raise NotFound(f"Response with id {identifier!r:.80} not found.")


def _listed(stored: StoredItem) -> Json:
    """With all that a request may leave out."""
    given = {name: value for name, value in from_json(stored.json).items() if value is not None}
    item: Json = {"status": "completed", **given, "id": stored.id, "type": item_type(given)}
    if item["type"] == "message":
        content = item.get("content", "")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        said = {"type": "output_text", "annotations": []}
        form = said if item["role"] == "assistant" else {"type": "input_text"}
        item["content"] = [
            form | part | {"type": form["type"]} if "text" in part else part for part in parts
        ]
    return item
