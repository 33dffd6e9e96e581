"""Every route of the API, once. The app, the OpenAPI document and the fleet's gateway read this."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response

from firstword.serving.server import status, tokens
from firstword.serving.server.anthropic import reply as messages
from firstword.serving.server.anthropic.request import CountRequest, MessagesRequest
from firstword.serving.server.bodies import Body
from firstword.serving.server.delivery import json_response
from firstword.serving.server.openai import chat, completions
from firstword.serving.server.openai.completions import CompletionRequest
from firstword.serving.server.openai.responses import reply as responses
from firstword.serving.server.openai.responses.request import ResponsesRequest
from firstword.serving.server.openapi import shapes
from firstword.serving.server.refusals import ErrorFormat, Refusal
from firstword.serving.server.service import Service

_RESPONSES, _ANTHROPIC = ErrorFormat.RESPONSES, ErrorFormat.ANTHROPIC


@dataclass(frozen=True, slots=True)
class ApiRoute:
    path: str
    answer: Callable[[Service, Request], Awaitable[Response]]  # Its docstring is the summary.
    reply: type[shapes.Shape] | None  # None for plain text.
    body: type[Body] | None = None  # None for a GET.
    errors: ErrorFormat = ErrorFormat.OPENAI
    needs_key: bool = True

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"


ROUTES = (
    ApiRoute("/v1/chat/completions", chat.create, shapes.ChatCompletion, chat.ChatRequest),
    ApiRoute("/v1/completions", completions.create, shapes.Completion, CompletionRequest),
    ApiRoute("/v1/responses", responses.create, shapes.Response, ResponsesRequest, _RESPONSES),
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


def error_format(path: str) -> ErrorFormat:
    """That of the route at this path or above it."""
    return next((route.errors for route in ROUTES if route.path in path), ErrorFormat.OPENAI)


async def refuse(request: Request, error: Exception) -> Response:
    refusal, errors = Refusal.of(error), error_format(request.scope["path"])
    if "anthropic-version" in request.headers:
        errors = ErrorFormat.ANTHROPIC
    return json_response(refusal.body(errors), refusal.status, refusal.headers)
