"""Joins the routes, the pages and the guards into one ASGI app."""

from collections.abc import Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp

from firstword.errors import FirstwordError
from firstword.serving.server.access import Access
from firstword.serving.server.delivery import json_response
from firstword.serving.server.openai.responses import reply as responses
from firstword.serving.server.openai.responses.store import ResponseStore
from firstword.serving.server.routes import ROUTES, refuse, stateful_routes
from firstword.serving.server.service import Service


def create_app(
    service: Service, access: Access, pages: Sequence[Route], store: ResponseStore | None = None
) -> ASGIApp:
    create, count = partial(responses.create, service), partial(responses.count_tokens, service)
    stateful = stateful_routes(store or ResponseStore(), create, count)
    return access.guard(create_api(service, [*stateful, *pages], keyed=bool(access.key_digests)))


def create_api(service: Service, more: Sequence[BaseRoute], *, keyed: bool) -> ASGIApp:
    """Without guards or state, which a fleet has in its gateway. `more` routes come first."""

    def openapi(_: Request) -> Response:
        from firstword.serving.server.openapi.document import describe_api

        return json_response(describe_api(needs_key=keyed))

    for body in filter(None, (route.body for route in ROUTES)):
        body.model_rebuild()  # Or the first request would wait for its validator.
    routes = [
        *more,
        *(route.bound_to(service) for route in ROUTES),
        Route("/openapi.json", openapi),
    ]
    faults = (FirstwordError, HTTPException, ClientDisconnect, Exception)
    handlers = dict.fromkeys(faults, refuse) | dict.fromkeys((404, 405), _no_such_route)
    return Starlette(routes=routes, exception_handlers=handlers)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    asked = f"{request.method} {request.scope['path']}"
    message = f"{asked} is not supported. GET /openapi.json lists what is."
    return await refuse(request, HTTPException(error.status_code, message, error.headers))
