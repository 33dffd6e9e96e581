"""A request in the Responses dialect, and the job that it asks for."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from firstword.errors import InvalidRequest
from firstword.serving.engine.job import Job
from firstword.serving.engine.processor import Processor
from firstword.serving.server import limits
from firstword.serving.server.bodies import Body, Items, Json
from firstword.serving.server.openai.options import NamedSchema, PlainFormat
from firstword.serving.server.options import Caller, GenerationOptions, MaxTokens
from firstword.serving.server.tools import (
    Function,
    Mode,
    Name,
    output_constraints,
    thinking_variables,
)
from firstword.serving.text.chat import Conversation
from firstword.serving.text.layout import OutputConstraints
from firstword.serving.text.messages import assistant_message, past_call

_STATELESS = "Nothing is stored here: send the whole conversation as input."
_LOGPROBS = "Use logprobs, on /v1/chat/completions."


class ItemText(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[ItemText] = ""


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Items[ItemText] | None = None
    summary: Items[ItemText] | None = None


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str = ""
    name: str
    arguments: str = ""


class ResultItem(Body):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: str | Items[ItemText] = ""


def _typed(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class Typed(Body):
    type: Literal["function"]


class FunctionTool(Function, Typed):
    pass


class ChosenFunction(Typed):
    name: Name


class ChosenFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Mode = "auto"
    tools: Items[ChosenFunction]


class TextSchema(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Body):
    format: Annotated[PlainFormat | TextSchema, Field(discriminator="type")] | None = None


class Reasoning(Body):
    effort: str | None = None


class CacheOptions(Body):
    prewarm: bool = Field(False, description="Reads the prompt ahead, and generates nothing.")


class ResponsesRequest(GenerationOptions):
    unsupported = dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STATELESS) | {
        "background": "Use stream.",
        "context_management": "Shorten the input.",
        "moderation": "Leave it out.",
        "top_logprobs": _LOGPROBS,
    }

    input: str | Annotated[Items[Item], Field(min_length=1, max_length=limits.MESSAGES)]
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    tools: Annotated[Items[FunctionTool], Field(max_length=limits.TOOLS)] = Field([])
    tool_choice: Mode | Annotated[ChosenFunction | ChosenFunctions, Field(discriminator="type")] = (
        "auto"
    )
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: Json | None = None
    prompt_cache_options: CacheOptions | None = None
    truncation: Literal["disabled"] = "disabled"
    include: Items[str] | None = None
    metadata: Json | None = None

    def prompts(self) -> Sequence[Conversation]:
        return [self.conversation()]

    def jobs(self, processor: Processor, caller: Caller) -> Sequence[Job]:
        if "message.output_text.logprobs" in (self.include or ()):
            raise InvalidRequest(
                f"Including logprobs is not supported. {_LOGPROBS}", param="include"
            )
        prewarm = self.prompt_cache_options and self.prompt_cache_options.prewarm
        limit = 0 if prewarm else self.max_output_tokens
        prompt = self.conversation()
        return [
            self.job(processor, caller, prompt, max_tokens=limit, constraints=self._constraints())
        ]

    def conversation(self) -> Conversation:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            messages.append({"role": "user", "content": self.input})
        else:
            messages += _messages(self.input)
        variables = thinking_variables(self.reasoning.effort if self.reasoning else None)
        tools = [tool.for_template() for tool in self.tools]
        return Conversation(messages, tools, variables | (self.chat_template_kwargs or {}))

    def _constraints(self) -> OutputConstraints:
        answer = self.text.format.answer() if self.text and self.text.format else None
        ask = partial(output_constraints, self.tools, answer=answer)
        match self.tool_choice:
            case ChosenFunction(name=name):
                return ask("required", only=[name], parallel=False)
            case ChosenFunctions(mode=mode, tools=tools):
                names = [tool.name for tool in tools]
                return ask(mode, only=names, parallel=self.parallel_tool_calls)
            case mode:
                return ask(mode, parallel=self.parallel_tool_calls)


def _messages(items: Sequence[Item]) -> Iterator[Json]:
    """Reasoning, a message and calls are items of their own, and one turn of the assistant's."""
    for by_assistant, run in groupby(items, _by_assistant):
        if by_assistant:
            yield _turn(list(run))
            continue
        for item in run:
            if isinstance(item, ResultItem):
                yield {"role": "tool", "content": _text(item.output), "tool_call_id": item.call_id}
            elif isinstance(item, MessageItem):
                role = item.role.replace("developer", "system")
                yield {"role": role, "content": _text(item.content)}


def _by_assistant(item: Item) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return not isinstance(item, ResultItem)


def _turn(items: Sequence[Item]) -> Json:
    reasonings = (i.content or i.summary or "" for i in items if isinstance(i, ReasoningItem))
    return assistant_message(
        "\n".join(_text(item.content) for item in items if isinstance(item, MessageItem)),
        "\n".join(map(_text, reasonings)),
        [past_call(i.call_id, i.name, i.arguments) for i in items if isinstance(i, CallItem)],
    )


def _text(content: str | Sequence[ItemText]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
