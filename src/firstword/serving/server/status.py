"""The routes that describe the server: /health, /metrics and /v1/models."""

from datetime import UTC, datetime

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response

from firstword.serving.server.bodies import Json
from firstword.serving.server.delivery import json_response
from firstword.serving.server.service import Service


async def health(service: Service, _: Request) -> Response:
    """Say whether the engine is running."""
    if stopped := service.runtime.driver.stopped:
        raise stopped
    return json_response({"status": "ok"})


async def metrics(service: Service, _: Request) -> Response:
    """Give Prometheus metrics."""
    return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)


async def model(service: Service, _: Request) -> Response:
    """Describe the model, by any name."""
    return json_response(_describe(service))


async def models(service: Service, _: Request) -> Response:
    """List the one model."""
    only = _describe(service)
    page = {"has_more": False, "first_id": only["id"], "last_id": only["id"]}
    return json_response({"object": "list", "data": [only], **page})


def _describe(service: Service) -> Json:
    """With the fields of both OpenAI and Anthropic, whose clients ask at the same path."""
    name = service.processor.checkpoint.name
    return {
        "id": name,
        "object": "model",
        "created": service.started_s,
        "owned_by": "firstword",
        "max_model_len": service.processor.context_tokens,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started_s, UTC),
    }
