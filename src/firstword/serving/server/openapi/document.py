"""Describes the routes in OpenAPI 3.1, from the very classes that check their requests."""

import re
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from firstword.serving.server.bodies import Body, Json
from firstword.serving.server.openai.responses.stored import MOST_PAGE_ITEMS, USUAL_PAGE_ITEMS
from firstword.serving.server.openapi import shapes
from firstword.serving.server.options import GenerationOptions
from firstword.serving.server.refusals import ErrorFormat
from firstword.serving.server.routes import ROUTES, STORE_ROUTES, ApiRoute

_REFUSALS = {
    400: "The request is wrong, or asks for what is not supported.",
    401: "The API key is missing or wrong.",
    403: "The Host or the Origin is foreign.",
    404: "No such response or item is stored.",
    413: "The body is too large.",
    429: "The server is overloaded. Retry-After says for how many seconds.",
    431: "The request line and headers are too large.",
    503: "The engine has stopped.",
}
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_TARGETS = {
    "x-slo-ttft-ms": "Target for the time to first token.",
    "x-slo-tpot-ms": "Target for the time per later token.",
}
_PAGING = {
    "after": {"type": "string"},
    "limit": {
        "type": "integer",
        "minimum": 1,
        "maximum": MOST_PAGE_ITEMS,
        "default": USUAL_PAGE_ITEMS,
    },
    "order": {"enum": ["asc", "desc"], "default": "desc"},
}
_REFERENCE = "#/components/schemas/{model}"


def describe_api(*, needs_key: bool) -> Json:
    kinds: list[type[BaseModel]] = [shapes.OpenAIError, shapes.AnthropicError]
    routes: list[ApiRoute[Any]] = [*ROUTES, *STORE_ROUTES]
    paths: dict[str, Json] = {}
    for route in routes:
        operations = paths.setdefault(route.path.replace(":path", ""), {})
        operations[route.method.lower()] = _operation(route)
    kinds += (kind for route in routes for kind in (route.body, route.reply) if kind)
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in kinds], ref_template=_REFERENCE, schema_generator=_Schemas
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Firstword", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": _KEY_SCHEMES},
        "security": [{name: []} for name in _KEY_SCHEMES if needs_key],
    }


def _operation(route: ApiRoute[Any]) -> Json:
    body, reply = route.body, route.reply
    content = _json(reply) if reply else {"text/plain": {"schema": {"type": "string"}}}
    anthropic = route.errors is ErrorFormat.ANTHROPIC
    error = _json(shapes.AnthropicError if anthropic else shapes.OpenAIError)
    operation: Json = {"summary": (route.answer.__doc__ or "").rstrip(".")}
    if body:
        operation["requestBody"] = {"required": True, "content": _json(body)}
        if body.unsupported:
            operation["description"] = f"Refused with a 400: {', '.join(body.unsupported)}."
    if body and issubclass(body, GenerationOptions):
        content["text/event-stream"] = {}
        positive = {"type": "number", "exclusiveMinimum": 0}
        operation["parameters"] = [
            {"name": name, "in": "header", "description": meaning, "schema": positive}
            for name, meaning in _TARGETS.items()
        ]
    if named := re.search(r"\{(\w+)", route.path):
        line = {"type": "string", "pattern": r"^[^\n]+$"}
        operation["parameters"] = [
            {"name": named[1], "in": "path", "required": True, "schema": line}
        ]
    if reply is shapes.InputItems:
        operation["parameters"] += (
            {"name": name, "in": "query", "schema": schema} for name, schema in _PAGING.items()
        )
    stateful = route.path.startswith("/v1/responses")
    possible = {400: body or stateful, 401: route.needs_key, 404: stateful, 413: body}
    if not route.needs_key:
        operation["security"] = []
    operation["responses"] = {"200": {"description": "The reply.", "content": content}} | {
        str(status): {"description": meaning, "content": error}
        for status, meaning in _REFUSALS.items()
        if possible.get(status, True)
    }
    return operation


def _json(kind: type[BaseModel]) -> Json:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=kind.__name__)}}}


class _Schemas(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        """In a request, a null stands for the default."""
        described = super().model_schema(schema)
        if issubclass(schema["cls"], Body):
            for name, field in described["properties"].items():
                if name not in described.get("required", ()):
                    described["properties"][name] = _nullable(field)
        return described

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """OpenAPI's discriminator must be present in every item, and ours may have a default."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        described = super().dict_schema(schema)
        if "patternProperties" in described:
            described["additionalProperties"] = False
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _nullable(field: Json) -> Json:
    notes: Json = {name: field.pop(name) for name in ("default", "description") if name in field}
    branches, null = field.get("anyOf", [field]), {"type": "null"}
    return {"anyOf": branches if null in branches else [*branches, null], **notes}
