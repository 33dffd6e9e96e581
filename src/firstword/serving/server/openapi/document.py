"""Describes the routes in OpenAPI 3.1, from the very classes that check their requests."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from firstword.serving.server.bodies import Body, Json
from firstword.serving.server.openapi import shapes
from firstword.serving.server.options import GenerationOptions

_OPERATIONS: Mapping[str, tuple[str, type[BaseModel] | None]] = {
    "/v1/chat/completions": ("Answer a conversation", shapes.ChatCompletion),
    "/v1/completions": ("Continue, score or fill in a text", shapes.Completion),
    "/v1/responses": ("Answer a conversation, in the Responses dialect", shapes.Response),
    "/v1/messages": ("Answer a conversation, in Anthropic's dialect", shapes.AnthropicMessage),
    "/v1/messages/count_tokens": ("Count a conversation's tokens", shapes.TokenCount),
    "/tokenize": ("Turn a text or a conversation into tokens", shapes.Tokens),
    "/detokenize": ("Turn tokens into text", shapes.Text),
    "/tokenizer_info": ("Give the named tokens and the chat template", shapes.TokenizerInfo),
    "/v1/models": ("List the one model", shapes.Models),
    "/v1/models/{model}": ("Describe the model, by any name", shapes.Model),
    "/health": ("Say whether the engine is running", shapes.Health),
    "/metrics": ("Give Prometheus metrics", None),
}
_REFUSALS = {
    400: "The request is wrong, or asks for what is not supported.",
    401: "The API key is missing or wrong.",
    403: "The Host or the Origin is foreign.",
    413: "The body is too large.",
    429: "The server is overloaded. Retry-After says for how many seconds.",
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
_REFERENCE = "#/components/schemas/{model}"


def describe_api(bodies: Mapping[str, type[Body]], *, needs_key: bool) -> Json:
    """`bodies` has the request of each route that takes a POST."""
    replies = [reply for _, reply in _OPERATIONS.values() if reply]
    kinds: list[type[BaseModel]] = [
        *bodies.values(),
        *replies,
        shapes.OpenAIError,
        shapes.AnthropicError,
    ]
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in kinds], ref_template=_REFERENCE, schema_generator=_Schemas
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Firstword", "version": "1"},
        "paths": {
            path: {"post" if path in bodies else "get": _operation(path, bodies.get(path))}
            for path in _OPERATIONS
        },
        "components": {"schemas": schemas["$defs"], "securitySchemes": _KEY_SCHEMES},
        "security": [{name: []} for name in _KEY_SCHEMES if needs_key],
    }


def _operation(path: str, body: type[Body] | None) -> Json:
    summary, reply = _OPERATIONS[path]
    content = _json(reply) if reply else {"text/plain": {"schema": {"type": "string"}}}
    error = _json(shapes.AnthropicError if "/messages" in path else shapes.OpenAIError)
    operation: Json = {"summary": summary}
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
    if "{model}" in path:
        line = {"type": "string", "pattern": r"^[^\n]+$"}
        operation["parameters"] = [
            {"name": "model", "in": "path", "required": True, "schema": line}
        ]
    if path == "/health":
        operation["security"] = []
    operation["responses"] = {"200": {"description": "The reply.", "content": content}} | {
        str(status): {"description": meaning, "content": error}
        for status, meaning in _REFUSALS.items()
        if (body or status not in (400, 413)) and (path, status) != ("/health", 401)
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
