"""What requests for chat and for completions have in common."""

from typing import Annotated, Literal

from pydantic import Field

from firstword.serving.server import limits
from firstword.serving.server.bodies import Body, Json
from firstword.serving.server.options import GenerationOptions, MaxTokens, Stop, Stops
from firstword.serving.text.layout import Schema

TopLogprobs = Annotated[int, Field(ge=0, le=20)]

# Other servers' extensions. A caller who sends one counts on it.
FOREIGN_OPTIONS = {
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
        "Use response_format.",
    ),
    **dict.fromkeys(("grammar", "json_schema"), "Use response_format."),
    **dict.fromkeys(("allowed_token_ids", "bad_words"), "Use logit_bias."),
    "prompt_logprobs": "Use echo and logprobs, on /v1/completions.",
    "truncate_prompt_tokens": "Shorten the prompt.",
    "use_beam_search": "Use n.",
}


class PlainFormat(Body):
    type: Literal["text", "json_object"]

    def answer(self) -> Schema | None:
        return Schema({"type": "object"}) if self.type == "json_object" else None


class NamedSchema(Body):
    name: str = ""
    definition: Json = Field({}, alias="schema")
    strict: bool = False

    def answer(self) -> Schema:
        return Schema(self.definition, self.strict)


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def answer(self) -> Schema:
        return self.json_schema.answer()


class StreamOptions(Body):
    include_usage: bool = False


class ChoiceOptions(GenerationOptions):
    n: int = Field(1, ge=1, le=limits.CHOICES)
    max_tokens: MaxTokens | None = None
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
