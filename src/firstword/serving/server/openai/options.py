"""What requests for chat and for completions have in common."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from firstword.errors import InvalidRequest
from firstword.serving.server import limits
from firstword.serving.server.bodies import Body, Json
from firstword.serving.server.options import (
    GenerationOptions,
    KnowsForeignOptions,
    Limit,
    Stop,
    Stops,
)
from firstword.serving.text.layout import Schema

TopLogprobs = Annotated[int, Field(ge=0, le=20)]


class PlainFormat(Body):
    type: Literal["text", "json_object"]
    definition: Json | None = Field(None, alias="schema")

    def answer(self) -> Schema | None:
        if self.definition:
            return Schema(self.definition, strict=False)
        return Schema({"type": "object"}) if self.type == "json_object" else None


class NamedSchema(Body):
    name: str = ""
    definition: Json = Field({}, alias="schema")
    strict: bool = False

    def answer(self) -> Schema:
        return Schema(self.definition, self.strict)


class SchemaFormat(NamedSchema):
    """The schema is in `json_schema`, with or without its wrapper, or beside `type`."""

    type: Literal["json_schema"]
    json_schema: NamedSchema | None = None

    @field_validator("json_schema", mode="before")
    @classmethod
    def _wrap(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("schema") is not None:
            return given
        bare = {key: given[key] for key in given if key not in ("name", "strict", "schema")}
        return {"schema": bare, "strict": given.get("strict")}

    def answer(self) -> Schema:
        inner = self.json_schema or self
        if not {"json_schema", "definition"} & self.model_fields_set:
            param = "response_format.json_schema"
            raise InvalidRequest(f"{param}: is required.", param=param)
        beside = self.definition or inner.definition
        definition = inner.definition if inner.definition.keys() - {"description"} else beside
        return Schema(definition, inner.strict or self.strict)


class StreamOptions(Body):
    include_usage: bool = False


class ChoiceOptions(GenerationOptions, KnowsForeignOptions):
    n: int = Field(1, ge=1, le=limits.CHOICES)
    max_tokens: Limit | None = None
    stop: Stop | Stops = ""
    stream_options: StreamOptions | None = None
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = (
        None
    )

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def answer(self) -> Schema | None:
        return self.response_format.answer() if self.response_format else None
