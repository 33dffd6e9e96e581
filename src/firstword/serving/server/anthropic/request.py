"""A request in the Messages dialect, and the job that it asks for."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from firstword.errors import InvalidRequest
from firstword.serving.engine.job import Job
from firstword.serving.engine.processor import Processor
from firstword.serving.server import limits
from firstword.serving.server.anthropic.blocks import (
    AssistantBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserBlock,
    text_of,
)
from firstword.serving.server.bodies import Body, Items, Json
from firstword.serving.server.options import (
    Caller,
    GenerationOptions,
    KnowsForeignOptions,
    Limit,
    Stops,
    Thinking,
    if_limited,
)
from firstword.serving.server.tools import Function, Name, output_constraints
from firstword.serving.text.chat import Conversation
from firstword.serving.text.layout import OutputConstraints, Schema
from firstword.serving.text.messages import assistant_message, joined, past_call


class UserTurn(Body):
    role: Literal["user", "system"]
    content: str | Items[UserBlock] = ""

    def for_template(self) -> Iterator[Json]:
        """A tool's result is a message of its own, and comes before the user's words."""
        results = [
            b.for_template() for b in _blocks(self.content) if isinstance(b, ToolResultBlock)
        ]
        yield from results
        if (text := text_of(self.content)) or not results:
            yield {"role": self.role, "content": text}


class AssistantTurn(Body):
    role: Literal["assistant"]
    content: str | Items[AssistantBlock] = ""

    def for_template(self) -> Iterator[Json]:
        blocks = _blocks(self.content)
        yield assistant_message(
            text_of(self.content),
            "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)),
            [past_call(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUseBlock)],
        )


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: Name
    description: str = ""
    input_schema: Json
    input_examples: Items[Json] = Field([])
    strict: bool = False

    def function(self) -> Function:
        examples = (f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        description = joined(self.description, *examples, by="\n")
        fields = {"name": self.name, "description": description, "strict": self.strict}
        return Function.model_construct(None, parameters=self.input_schema, **fields)


class AnthropicTool(Body):
    """One that Anthropic runs, or whose schema only its models know. It is left out."""

    type: str
    name: str = ""


def _whose(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    is_clients = kind in (None, "custom", "function") or not isinstance(kind, str)
    return "client" if is_clients else "anthropic"


_Tool = Annotated[
    Annotated[ClientTool, Tag("client")] | Annotated[AnthropicTool, Tag("anthropic")],
    Discriminator(_whose),
]


class ToolMode(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class ChosenTool(Body):
    type: Literal["tool"]
    name: Name


class ShownThinking(Thinking):
    display: str = Field("summarized", description='"omitted" leaves a thinking block empty.')


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Body):
    unsupported = {"task_budget": "Use max_tokens."}  # noqa: RUF012

    format: OutputFormat | None = None
    effort: str | None = None


class CountRequest(Body):
    unsupported = {  # noqa: RUF012
        "container": "Run tools in the client.",
        "mcp_servers": "Run tools in the client.",
        "compaction": "Shorten the messages.",
        "thread": "Send the whole conversation.",
        "output_format": "Use output_config.format.",
    }

    messages: Annotated[
        Items[Annotated[UserTurn | AssistantTurn, Field(discriminator="role")]],
        Field(min_length=1, max_length=limits.MESSAGES),
    ]
    system: str | Items[TextBlock] = ""
    tools: Annotated[Items[_Tool], Field(max_length=limits.TOOLS)] = Field([])
    thinking: ShownThinking | None = None
    enable_thinking: bool | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: Json | None = None

    @property
    def functions(self) -> list[Function]:
        return [tool.function() for tool in self.tools if isinstance(tool, ClientTool)]

    @property
    def ignored_tools(self) -> list[AnthropicTool]:
        return [tool for tool in self.tools if isinstance(tool, AnthropicTool)]

    def conversation(self) -> Conversation:
        """A last message of the assistant's is continued."""
        messages: list[Json] = []
        if system := text_of(self.system):
            messages.append({"role": "system", "content": system})
        messages += [message for turn in self.messages for message in turn.for_template()]
        variables: Json = {}
        for enabled in (self.thinking and self.thinking.enabled, self.enable_thinking):
            if enabled is not None:
                variables["enable_thinking"] = enabled
        if self.output_config and self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return Conversation(
            messages,
            [function.for_template() for function in self.functions],
            variables | (self.chat_template_kwargs or {}),
            unfinished=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
            implied={"enable_thinking": False},
        )


class MessagesRequest(CountRequest, GenerationOptions, KnowsForeignOptions):
    max_tokens: Limit | None = None
    stop_sequences: Stops = Field([])
    tool_choice: Annotated[ToolMode | ChosenTool, Field(discriminator="type")] | None = None

    def reasoning_budget(self) -> int | None:
        budget_tokens = self.thinking.budget_tokens if self.thinking else None
        return if_limited(budget_tokens, self.thinking_token_budget)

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
        functions, config = self.functions, self.output_config
        answer = Schema(config.format.definition) if config and config.format else None
        ignored = {tool.name: tool.type for tool in self.ignored_tools}
        match self.tool_choice:
            case ChosenTool(name=name) if name in ignored:
                raise _cannot_call(ignored[name])
            case ToolMode(type="any") if ignored and not functions:
                raise _cannot_call(self.ignored_tools[0].type)
            case ChosenTool(name=name):
                return output_constraints(functions, "required", only=[name], parallel=False)
            case ToolMode(type=mode, disable_parallel_tool_use=alone):
                if mode == "any":
                    return output_constraints(functions, "required", parallel=not alone)
                return output_constraints(functions, mode, parallel=not alone, answer=answer)
        return output_constraints(functions, "auto", answer=answer)


def _blocks(content: str | Sequence[Body]) -> Sequence[Body]:
    return () if isinstance(content, str) else content


def _cannot_call(kind: str) -> InvalidRequest:
    return InvalidRequest(
        f"tool_choice asks for {kind[:80]}, which is not supported. Offer a tool with a schema.",
        param="tool_choice",
    )
