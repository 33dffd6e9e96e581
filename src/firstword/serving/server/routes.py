"""Every route of the API, once. The app, the OpenAPI document and the fleet's gateway read this."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute

from firstword.serving.server import status, tokens
from firstword.serving.server.anthropic import reply as messages
from firstword.serving.server.anthropic.request import CountRequest, MessagesRequest
from firstword.serving.server.bodies import Body
from firstword.serving.server.delivery import json_response
from firstword.serving.server.openai import chat, completions
from firstword.serving.server.openai.completions import CompletionRequest
from firstword.serving.server.openai.responses import reply as responses
from firstword.serving.server.openai.responses import stored
from firstword.serving.server.openai.responses.request import ResponsesInput, ResponsesRequest
from firstword.serving.server.openai.responses.state import Handler, ResponseState
from firstword.serving.server.openai.responses.store import ResponseStore
from firstword.serving.server.openai.responses.websocket import serve_socket
from firstword.serving.server.openapi import shapes
from firstword.serving.server.refusals import ErrorFormat, Refusal
from firstword.serving.server.service import Service

Owner = TypeVar("Owner")

SOCKET_PATH = "/v1/responses"
_RESPONSES, _ANTHROPIC = ErrorFormat.RESPONSES, ErrorFormat.ANTHROPIC


@dataclass(frozen=True, slots=True)
class ApiRoute(Generic[Owner]):
    path: str
    answer: Callable[[Owner, Request], Awaitable[Response]]  # Its docstring is the summary.
    reply: type[shapes.Shape] | None  # None for plain text.
    body: type[Body] | None = None  # Only a POST has one.
    errors: ErrorFormat = ErrorFormat.OPENAI
    needs_key: bool = True
    deletes: bool = False

    @property
    def method(self) -> str:
        return "POST" if self.body else "DELETE" if self.deletes else "GET"

    def bound_to(self, owner: Owner) -> Route:
        return Route(self.path, partial(self.answer, owner), methods=[self.method])


ROUTES: tuple[ApiRoute[Service], ...] = (
    ApiRoute("/v1/chat/completions", chat.create, shapes.ChatCompletion, chat.ChatRequest),
    ApiRoute("/v1/completions", completions.create, shapes.Completion, CompletionRequest),
    ApiRoute("/v1/responses", responses.create, shapes.Response, ResponsesRequest, _RESPONSES),
    ApiRoute(
        "/v1/responses/input_tokens", responses.count_tokens, shapes.InputTokens, ResponsesInput
    ),
    ApiRoute("/v1/messages", messages.create, shapes.AnthropicMessage, MessagesRequest, _ANTHROPIC),
    ApiRoute(
        "/v1/messages/count_tokens",
        messages.count_tokens,
        shapes.TokenCount,
        CountRequest,
        _ANTHROPIC,
    ),
    ApiRoute("/tokenize", tokens.tokenize, shapes.Tokens, tokens.TokenizeRequest),
    ApiRoute("/detokenize", tokens.detokenize, shapes.Text, tokens.DetokenizeRequest),
    ApiRoute("/tokenizer_info", tokens.tokenizer_info, shapes.TokenizerInfo),
    ApiRoute("/v1/models", status.models, shapes.Models),
    ApiRoute("/v1/models/{model:path}", status.model, shapes.Model),
    ApiRoute("/health", status.health, shapes.Health, needs_key=False),
    ApiRoute("/metrics", status.metrics, None),
)
STORE_ROUTES: tuple[ApiRoute[ResponseStore], ...] = (
    ApiRoute("/v1/responses/{response_id}", stored.fetch, shapes.Response),
    ApiRoute("/v1/responses/{response_id}", stored.delete, shapes.Deleted, deletes=True),
    ApiRoute("/v1/responses/{response_id}/input_items", stored.input_items, shapes.InputItems),
)


def stateful_routes(store: ResponseStore, create: Handler, count: Handler) -> list[BaseRoute]:
    """They go before ROUTES, whose handlers for Responses they call with whole conversations."""
    creating, counting = ResponseState(store, create), ResponseState(store, count)
    return [
        Route("/v1/responses", creating.answer, methods=["POST"]),
        WebSocketRoute(SOCKET_PATH, partial(serve_socket, creating)),
        Route("/v1/responses/input_tokens", counting.answer, methods=["POST"]),
        *(route.bound_to(store) for route in STORE_ROUTES),
    ]


def error_format(path: str) -> ErrorFormat:
    """That of the route at this path or above it."""
    return next((route.errors for route in ROUTES if route.path in path), ErrorFormat.OPENAI)


async def refuse(request: HTTPConnection, error: Exception) -> Response:
    refusal, errors = Refusal.of(error), error_format(request.scope["path"])
    if "anthropic-version" in request.headers:
        errors = ErrorFormat.ANTHROPIC
    return json_response(refusal.body(errors), refusal.status, refusal.headers)
