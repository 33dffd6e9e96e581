"""A request in the Responses dialect, and the job that it asks for."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from firstword.errors import InvalidRequest
from firstword.serving.engine.job import Job
from firstword.serving.engine.processor import Processor
from firstword.serving.server import limits
from firstword.serving.server.bodies import Body, Items, Json
from firstword.serving.server.openai.responses.items import (
    Item,
    MessageItem,
    Reasoning,
    TextOptions,
    ToolsItem,
    UpdateItem,
    messages_of,
)
from firstword.serving.server.openai.responses.toolset import OfferedTools, ToolChoice, Toolset
from firstword.serving.server.options import (
    Caller,
    GenerationOptions,
    KnowsForeignOptions,
    Limit,
    Stop,
    Stops,
    if_limited,
)
from firstword.serving.server.tools import thinking_variables
from firstword.serving.text.chat import Conversation

_Input = Annotated[Items[Item], Field(max_length=limits.MESSAGES)]
_LOGPROBS = "Use logprobs, on /v1/chat/completions."


class ResponsesInput(Body):
    """What makes the prompt. By the time it is parsed, `state` has put stored items into it."""

    unsupported = {  # noqa: RUF012
        "conversation": "Use previous_response_id.",
        "prompt": "Send instructions and input.",
        "personality": "Describe it in instructions.",
        "messages": "Send them as input.",
    }

    input: str | _Input = Field([])
    previous_items: SkipJsonSchema[_Input] = Field([])  # Those of the previous response.
    previous_response_id: str | None = Field(None, description="Its instructions are not kept.")
    instructions: str | None = None
    tools: OfferedTools = Field([])
    reasoning: Reasoning | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @cached_property
    def items(self) -> Sequence[Item]:
        if isinstance(self.input, str):
            return [*self.previous_items, MessageItem(role="user", content=self.input)]
        return self.previous_items + self.input

    @cached_property
    def toolset(self) -> Toolset:
        return Toolset([*(i.tools for i in self.items if isinstance(i, ToolsItem)), self.tools])

    @property
    def needs_input(self) -> bool:
        return True

    def conversation(self) -> Conversation:
        messages = list(messages_of(self.items))
        if not messages and self.needs_input:
            raise InvalidRequest("input: is required, and must not be empty.", param="input")
        messages = messages or [{"role": "user", "content": ""}]
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        if self.continue_final_message and "tool_calls" in messages[-1]:
            raise InvalidRequest("A tool call cannot be continued.", param="continue_final_message")
        reasonings = (self.reasoning, *(update.reasoning for update in self._updates()))
        *_, effort = self.reasoning_effort, *(r.effort for r in reasonings if r and r.effort)
        switch = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return Conversation(
            messages,
            [function.for_template() for function in self.toolset.functions],
            thinking_variables(effort) | switch | (self.chat_template_kwargs or {}),
            add_generation_prompt=self.add_generation_prompt,
            unfinished=self.continue_final_message,
        )

    def _updates(self) -> list[UpdateItem]:
        return [item for item in self.items if isinstance(item, UpdateItem)]


class CacheOptions(Body):
    prewarm: bool = Field(False, description="Reads the prompt ahead, and generates nothing.")


class ResponsesRequest(ResponsesInput, GenerationOptions, KnowsForeignOptions):
    unsupported = {  # noqa: RUF012
        **ResponsesInput.unsupported,
        "background": "Use stream.",
        "context_management": "Shorten the input.",
        "moderation": "Leave it out.",
        "top_logprobs": _LOGPROBS,
    }

    max_output_tokens: Limit | None = None
    stop: Stop | Stops = ""
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    store: bool = True
    generate: bool = Field(True, description="If false, the prompt is only read ahead.")
    prompt_cache_options: CacheOptions | None = None
    truncation: Literal["auto", "disabled"] = Field(
        "disabled", description="Nothing is ever dropped: a prompt past the context is refused."
    )
    include: Items[str] | None = None
    metadata: Json | None = None

    @property
    def needs_input(self) -> bool:
        return self._most_tokens() != 0

    def prompts(self) -> Sequence[Conversation]:
        return [self.conversation()]

    def jobs(self, processor: Processor, caller: Caller) -> Sequence[Job]:
        if "message.output_text.logprobs" in (self.include or ()):
            raise InvalidRequest(
                f"Including logprobs is not supported. {_LOGPROBS}", param="include"
            )
        texts = (self.text, *(update.text for update in self._updates()))
        formats = [text.format for text in texts if text and text.format]
        constraints = self.toolset.constraints(
            self.tool_choice,
            parallel=self.parallel_tool_calls,
            answer=formats[-1].answer() if formats else None,
        )
        job = self.job(
            processor,
            caller,
            self.conversation(),
            max_tokens=self._most_tokens(),
            stops=[self.stop] if isinstance(self.stop, str) else self.stop,
            constraints=constraints,
        )
        return [job]

    def _most_tokens(self) -> int | None:
        if not self.generate or (self.prompt_cache_options and self.prompt_cache_options.prewarm):
            return 0
        return if_limited(self.max_output_tokens)
