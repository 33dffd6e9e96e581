"""A request in the Messages dialect, and the job that it asks for."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from firstword.serving.engine.job import Job
from firstword.serving.engine.processor import Processor
from firstword.serving.server import limits
from firstword.serving.server.bodies import Body, Items, Json
from firstword.serving.server.options import Caller, GenerationOptions, MaxTokens, Stops
from firstword.serving.server.tools import Function, Name, output_constraints
from firstword.serving.text.chat import Conversation
from firstword.serving.text.layout import OutputConstraints, Schema
from firstword.serving.text.messages import assistant_message, past_call


class TextBlock(Body):
    type: Literal["text"]
    text: str


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str = ""
    name: str
    input: Json = Field({})


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str = ""
    content: str | Items[TextBlock] = ""
    is_error: bool = False

    def for_template(self) -> Json:
        text = ("Error: " if self.is_error else "") + _text(self.content)
        return {"role": "tool", "content": text, "tool_call_id": self.tool_use_id}


class UserTurn(Body):
    role: Literal["user", "system"]
    content: str | Items[Annotated[TextBlock | ToolResultBlock, Field(discriminator="type")]] = ""

    def for_template(self) -> Iterator[Json]:
        """A tool's result is a message of its own, and comes before the user's words."""
        results = [
            b.for_template() for b in _blocks(self.content) if isinstance(b, ToolResultBlock)
        ]
        yield from results
        if (text := _text(self.content)) or not results:
            yield {"role": self.role, "content": text}


class AssistantTurn(Body):
    role: Literal["assistant"]
    content: (
        str
        | Items[Annotated[TextBlock | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]]
    ) = ""

    def for_template(self) -> Iterator[Json]:
        blocks = _blocks(self.content)
        yield assistant_message(
            _text(self.content),
            "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)),
            [past_call(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUseBlock)],
        )


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: Name
    description: str = ""
    input_schema: Json
    strict: bool = False

    def function(self) -> Function:
        fields = {"name": self.name, "description": self.description, "strict": self.strict}
        return Function.model_construct(None, parameters=self.input_schema, **fields)


class ToolMode(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class ChosenTool(Body):
    type: Literal["tool"]
    name: Name


class Thinking(Body):
    type: str = Field(description='Any but "disabled" lets the model think.')


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: str | None = None


class CountRequest(Body):
    unsupported = {  # noqa: RUF012
        "container": "Run tools in the client.",
        "mcp_servers": "Run tools in the client.",
        "output_format": "Use output_config.format.",
    }

    messages: Annotated[
        Items[Annotated[UserTurn | AssistantTurn, Field(discriminator="role")]],
        Field(min_length=1, max_length=limits.MESSAGES),
    ]
    system: str | Items[TextBlock] = ""
    tools: Annotated[Items[ClientTool], Field(max_length=limits.TOOLS)] = Field([])
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: Json | None = None

    def conversation(self) -> Conversation:
        """A last message of the assistant's is continued."""
        messages: list[Json] = []
        if system := _text(self.system):
            messages.append({"role": "system", "content": system})
        messages += [message for turn in self.messages for message in turn.for_template()]
        variables: Json = {
            "enable_thinking": bool(self.thinking and self.thinking.type != "disabled")
        }
        if self.output_config and self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return Conversation(
            messages,
            [tool.function().for_template() for tool in self.tools],
            variables | (self.chat_template_kwargs or {}),
            unfinished=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
        )


class MessagesRequest(CountRequest, GenerationOptions):
    max_tokens: MaxTokens | None = None
    stop_sequences: Stops = Field([])
    tool_choice: Annotated[ToolMode | ChosenTool, Field(discriminator="type")] | None = None

    def prompts(self) -> Sequence[Conversation]:
        return [self.conversation()]

    def jobs(self, processor: Processor, caller: Caller) -> Sequence[Job]:
        job = self.job(
            processor,
            caller,
            self.conversation(),
            max_tokens=self.max_tokens,
            stops=self.stop_sequences,
            constraints=self._constraints(),
        )
        return [job]

    def _constraints(self) -> OutputConstraints:
        functions, config = [tool.function() for tool in self.tools], self.output_config
        answer = Schema(config.format.definition) if config and config.format else None
        match self.tool_choice:
            case ChosenTool(name=name):
                return output_constraints(functions, "required", only=[name], parallel=False)
            case ToolMode(type=mode, disable_parallel_tool_use=alone):
                if mode == "any":
                    return output_constraints(functions, "required", parallel=not alone)
                return output_constraints(functions, mode, parallel=not alone, answer=answer)
        return output_constraints(functions, "auto", answer=answer)


def _blocks(content: str | Sequence[Body]) -> Sequence[Body]:
    return () if isinstance(content, str) else content


def _text(content: str | Sequence[Body]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block.text for block in content if isinstance(block, TextBlock))
