"""The items of a conversation in the Responses dialect, and the messages that they come to."""

import base64
import binascii
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal
from urllib.parse import unquote_to_bytes

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag
from pydantic_core import to_json

from firstword.errors import InvalidRequest
from firstword.serving.server.bodies import Body, Items, Json
from firstword.serving.server.openai.options import NamedSchema, PlainFormat
from firstword.serving.server.openai.responses.toolset import OfferedTools, Toolset, qualified
from firstword.serving.server.tools import past_custom_call
from firstword.serving.text.messages import assistant_message, past_call

# Records of built-in tools, besides those whose type ends in _call or _call_output.
_ASKED = ("mcp_approval_request", "mcp_list_tools", "program")
_ANSWERED = ("mcp_approval_response", "program_output", "current_time_reminder", "agent_message")


class ItemText(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ItemRefusal(Body):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class ItemFile(Body):
    unsupported = dict.fromkeys(("file_id", "file_url"), "Send a text file as file_data.")

    type: Literal["input_file"]
    filename: str = ""
    file_data: str = Field(description="UTF-8 text, in base64 or as a data URL.")

    @property
    def text(self) -> str:
        head, _, data = self.file_data.rpartition("base64,")
        try:
            if not head and data.startswith("data:"):
                content = unquote_to_bytes(data.partition(",")[2])
            else:
                content = base64.b64decode("".join(data.split()), validate=True)
            text = content.decode("utf-8-sig")
        except (binascii.Error, ValueError):
            text = None
        if text is None or "\0" in text or text.startswith("%PDF-") or "application/pdf" in head:
            raise InvalidRequest(
                "An input_file that is not UTF-8 text, in base64 or as a data URL, is not "
                "supported. Send the text that it holds.",
                param="input",
            )
        return f"{self.filename}\n{text}" if self.filename else text


Content = str | Items[Annotated[ItemText | ItemRefusal | ItemFile, Field(discriminator="type")]]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Items[ItemText] | None = None
    summary: Items[ItemText] | None = None


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = Field("", description="Of a custom tool.")

    def for_template(self) -> Json:
        name = qualified(self.namespace, self.name)
        if self.type == "custom_tool_call":
            return past_custom_call(self.call_id, name, self.input)
        return past_call(self.call_id, name, self.arguments)


class ResultItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content = ""
    status: str = Field("completed", description="The model is told of any other.")

    def for_template(self) -> Json:
        labels = {"completed": "", "": "", "failed": "Error: "}
        label = labels.get(self.status, f"{self.status.replace('_', ' ').capitalize()}: ")
        return {"role": "tool", "content": label + _text(self.output), "tool_call_id": self.call_id}


class ToolsItem(Body):
    """Offers more tools."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: OfferedTools

    def for_template(self) -> Json:
        names = ", ".join(Toolset([self.tools]).callees) or "none"
        return {"role": "user", "content": f"Tools found: {names}"}


class TextSchema(NamedSchema):
    type: Literal["json_schema"]


def _unwrapped(given: Any) -> Any:
    """Chat's way to write a schema is understood too."""
    wrapped = isinstance(given, dict) and isinstance(given.get("json_schema"), dict)
    return given["json_schema"] | {"type": "json_schema"} if wrapped else given


class TextOptions(Body):
    format: (
        Annotated[
            PlainFormat | TextSchema, Field(discriminator="type"), BeforeValidator(_unwrapped)
        ]
        | None
    ) = None


class Reasoning(Body):
    effort: str | None = None


class UpdateItem(Body):
    """Replaces the request's own options."""

    unsupported = {"tools": "Send an additional_tools item, or tools."}  # noqa: RUF012

    type: Literal["configuration_update"]
    reasoning: Reasoning | None = None
    text: TextOptions | None = None


class ReferenceItem(Body):
    """Stands for an item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str


class BuiltInItem(Body):
    """A built-in tool's call or result, which the model reads as text."""

    model_config = ConfigDict(extra="allow")

    type: str

    @property
    def content(self) -> str:
        image = {"result"} if self.type == "image_generation_call" else set()
        return to_json(self.model_dump(exclude={"id", *image})).decode()

    @property
    def role(self) -> str:
        return "assistant" if self.type.endswith("_call") or self.type in _ASKED else "user"


def item_type(item: Json) -> Any:
    """A message and a reference may each leave it out."""
    return item.get("type") or (
        "item_reference" if "id" in item and "role" not in item else "message"
    )


_BUILT_IN = "a built-in tool's call"
_KINDS = {
    "custom_tool_call": "function_call",
    "custom_tool_call_output": "function_call_output",
    "tool_search_output": "additional_tools",
    "computer_call_output": "computer_call_output",  # A screenshot, and so refused.
    **dict.fromkeys(_ASKED + _ANSWERED, _BUILT_IN),
    **{kind: kind for kind in ("function_call", "function_call_output")},
}


def _item_kind(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    kind = str(item_type(item))
    built_in = kind.endswith(("_call", "_call_output"))
    return _KINDS.get(kind, _BUILT_IN if built_in else kind)


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ToolsItem, Tag("additional_tools")]
    | Annotated[UpdateItem, Tag("configuration_update")]
    | Annotated[ReferenceItem, Tag("item_reference")]
    | Annotated[BuiltInItem, Tag(_BUILT_IN)],
    Discriminator(_item_kind),
]


def messages_of(items: Sequence[Item]) -> Iterator[Json]:
    """Reasoning, a message and calls are items of their own, and one turn of the assistant's."""
    spoken = (
        item for item in items if item.type not in ("additional_tools", "configuration_update")
    )
    for by_assistant, run in groupby(spoken, _by_assistant):
        if by_assistant:
            yield _turn(list(run))
            continue
        for item in run:
            if isinstance(item, ResultItem | ToolsItem):
                yield item.for_template()
            elif isinstance(item, MessageItem | BuiltInItem):
                role = item.role.replace("developer", "system")
                yield {"role": role, "content": _text(item.content)}


def _by_assistant(item: Item) -> bool:
    if isinstance(item, MessageItem | BuiltInItem):
        return item.role == "assistant"
    return isinstance(item, ReasoningItem | CallItem)


def _turn(items: Sequence[Item]) -> Json:
    reasonings = (i.content or i.summary or "" for i in items if isinstance(i, ReasoningItem))
    return assistant_message(
        "\n".join(_text(i.content) for i in items if isinstance(i, MessageItem | BuiltInItem)),
        "\n".join(map(_text, reasonings)),
        [item.for_template() for item in items if isinstance(item, CallItem)],
    )


def _text(content: str | Sequence[ItemText | ItemRefusal | ItemFile]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
