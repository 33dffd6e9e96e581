"""The routes."""

from collections.abc import Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from firstword.errors import FirstwordError
from firstword.serving.server import status, tokens
from firstword.serving.server.access import Access
from firstword.serving.server.anthropic import reply as messages
from firstword.serving.server.anthropic.request import CountRequest, MessagesRequest
from firstword.serving.server.delivery import json_response
from firstword.serving.server.openai import chat, completions
from firstword.serving.server.openai.responses import reply as responses
from firstword.serving.server.openai.responses.request import ResponsesRequest
from firstword.serving.server.refusals import refuse
from firstword.serving.server.service import Service

_POSTS = (
    ("/v1/chat/completions", chat.create, chat.ChatRequest),
    ("/v1/completions", completions.create, completions.CompletionRequest),
    ("/v1/responses", responses.create, ResponsesRequest),
    ("/v1/messages", messages.create, MessagesRequest),
    ("/v1/messages/count_tokens", messages.count_tokens, CountRequest),
    ("/tokenize", tokens.tokenize, tokens.TokenizeRequest),
    ("/detokenize", tokens.detokenize, tokens.DetokenizeRequest),
)
_GETS = (
    ("/tokenizer_info", tokens.tokenizer_info),
    ("/v1/models", status.models),
    ("/v1/models/{model:path}", status.model),
    ("/health", status.health),
    ("/metrics", status.metrics),
)


def create_app(service: Service, access: Access, pages: Sequence[Route]) -> ASGIApp:
    def openapi(_: Request) -> Response:
        from firstword.serving.server.openapi.document import describe_api

        bodies = {path: kind for path, _, kind in _POSTS}
        return json_response(describe_api(bodies, needs_key=bool(access.key_digests)))

    for _, _, kind in _POSTS:
        kind.model_rebuild()  # Or the first request would wait for its validator.
    routes = [
        *(Route(path, partial(answer, service), methods=["POST"]) for path, answer, _ in _POSTS),
        *(Route(path, partial(answer, service)) for path, answer in _GETS),
        Route("/openapi.json", openapi),
        *pages,
    ]
    faults = (FirstwordError, HTTPException, ClientDisconnect, Exception)
    handlers = dict.fromkeys(faults, refuse) | dict.fromkeys((404, 405), _no_such_route)
    return access.guard(Starlette(routes=routes, exception_handlers=handlers))


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    asked = f"{request.method} {request.scope['path']}"
    message = f"{asked} is not supported. GET /openapi.json lists what is."
    return await refuse(request, HTTPException(error.status_code, message, error.headers))
