"""A conversation as OpenAI's chat API writes it."""

from typing import Annotated, Literal

from pydantic import Field

from firstword.errors import InvalidRequest
from firstword.serving.server import limits
from firstword.serving.server.bodies import Body, Items, Json
from firstword.serving.server.tools import (
    Function,
    thinking_variables,
)
from firstword.serving.text.chat import Conversation
from firstword.serving.text.messages import assistant_message, past_call


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    name: str
    arguments: str | Json = ""


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] = ""
    name: str = ""
    reasoning_content: str = ""
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str = ""

    def for_template(self) -> Json:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        message = {"role": self.role.replace("developer", "system"), "content": text}
        if self.role == "assistant":
            calls = [
                past_call(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls or ()
            ]
            message = assistant_message(text, self.reasoning_content, calls)
        elif self.role == "tool":
            message["tool_call_id"] = self.tool_call_id
        return message | {"name": self.name} if self.name else message


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Chat(Body):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=limits.TOOLS)] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def functions(self) -> list[Function]:
        return [tool.function for tool in self.tools or ()]

    def conversation(self) -> Conversation:
        if self.continue_final_message and self.messages[-1].tool_calls:
            raise InvalidRequest(
                "A message with tool calls cannot be continued.", param="continue_final_message"
            )
        return Conversation(
            [message.for_template() for message in self.messages],
            [function.for_template() for function in self.functions],
            thinking_variables(self.reasoning_effort) | (self.chat_template_kwargs or {}),
            add_generation_prompt=self.add_generation_prompt,
            unfinished=self.continue_final_message,
        )
