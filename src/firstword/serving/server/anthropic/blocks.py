"""The blocks that a message of the Messages dialect is made of, and their text."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from firstword.serving.server.bodies import Body, Items, Json
from firstword.serving.text.messages import joined


class Readable(Body):
    """A block that the model reads as a part of its message's text."""

    @abstractmethod
    def as_text(self) -> str: ...


class TextBlock(Readable):
    type: Literal["text"]
    text: str

    def as_text(self) -> str:
        return self.text


class TextSource(Body):
    type: Literal["text"]
    content: str = Field(alias="data")


class ContentSource(Body):
    type: Literal["content"]
    content: str | Items[TextBlock]


class DocumentBlock(Readable):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, Field(discriminator="type")]
    title: str = ""
    context: str = ""

    def as_text(self) -> str:
        return joined(self.title, self.context, text_of(self.source.content), by="\n")


class SearchResultBlock(Readable):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: str | Items[TextBlock] = ""

    def as_text(self) -> str:
        return joined(self.title, self.source, text_of(self.content), by="\n")


class ToolReferenceBlock(Readable):
    type: Literal["tool_reference"]
    tool_name: str

    def as_text(self) -> str:
        return f"The tool {self.tool_name} is available."


class HostedUseBlock(Readable):
    """From a turn that another server wrote."""

    type: Literal["server_tool_use", "mcp_tool_use"]
    name: str
    input: Json = Field({})

    def as_text(self) -> str:
        return f"{self.name}: {json.dumps(self.input, ensure_ascii=False)}"


class HostedResultBlock(Readable):
    type: Literal[
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "mcp_tool_result",
    ]
    content: Any = ""

    def as_text(self) -> str:
        return json.dumps(_legible(self.content), ensure_ascii=False)


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str = ""
    name: str
    input: Json = Field({})


_Passage = TextBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str = ""
    content: str | Items[Annotated[_Passage, Field(discriminator="type")]] = ""
    is_error: bool = False

    def for_template(self) -> Json:
        text = ("Error: " if self.is_error else "") + text_of(self.content)
        return {"role": "tool", "content": text, "tool_call_id": self.tool_use_id}


UserBlock = Annotated[_Passage | ToolResultBlock, Field(discriminator="type")]
AssistantBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | HostedUseBlock | HostedResultBlock,
    Field(discriminator="type"),
]


def text_of(content: str | Sequence[Body]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block.as_text() for block in content if isinstance(block, Readable))


def _legible(value: Any) -> Any:
    """Without what is encrypted, or in base64."""
    if isinstance(value, list):
        return list(map(_legible, value))
    if not isinstance(value, dict):
        return value
    hidden = ("encrypted_", "data") if value.get("type") == "base64" else "encrypted_"
    return {key: _legible(item) for key, item in value.items() if not key.startswith(hidden)}
