"""Renders a conversation with the model's own chat template."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from firstword.errors import FirstwordError, InvalidRequest
from firstword.serving.text.calls import GENERIC, SYNTAXES, CallSyntax
from firstword.serving.text.layout import REASONING_MARKERS, Layout, OutputConstraints
from firstword.serving.text.messages import (
    Message,
    Tool,
    taking_turns,
    with_one_call_each,
    with_short_ids,
    with_tools_in_words,
)
from firstword.serving.text.vocabulary import Vocabulary

# Some coding agents start every system prompt with a line like this, different each time. It means
# nothing to a model, and would make every request miss the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_NEXT_WORDS = "\ufdd2"
_TAIL_TOKENS = 16  # Enough to spell a reasoning marker and the blanks after it.


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # Further ones for the template.
    add_generation_prompt: bool = True
    unfinished: bool = False  # The reply is the rest of the last message.

    def followed_by(self, *messages: Message) -> "Conversation":
        return replace(self, messages=[*self.messages, *messages], unfinished=False)

    def extended_by(self, text: str) -> "Conversation":
        *earlier, last = self.messages
        longer = {**last, "content": last["content"] + text}
        return replace(self, messages=[*earlier, longer], unfinished=False)

    def without_billing_line(self) -> "Conversation":
        if not self.messages or (first := self.messages[0])["role"] != "system":
            return self
        cleaned = {**first, "content": _BILLING_LINE.sub("", first["content"])}
        return replace(self, messages=[cleaned, *self.messages[1:]])


class ChatTemplate:
    def __init__(
        self, source: str, named_tokens: Mapping[str, str], vocabulary: Vocabulary
    ) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _format_now}
        try:
            self._template = sandbox.from_string(source, {**named_tokens, **helpers})
        except TemplateError as error:
            raise FirstwordError(f"The model's chat template is broken: {error}.") from None
        self._vocabulary = vocabulary
        self._reasoning = next((m for m in REASONING_MARKERS if m.is_in(source)), None)
        self.own_syntax = self._find_syntax()

    @property
    def markers(self) -> frozenset[int]:
        """The control tokens that a reply's text must keep, to be parsed as reasoning and calls."""
        literals = list((self.own_syntax or GENERIC).literals)
        if self._reasoning:
            literals += [self._reasoning.opening, self._reasoning.closing]
        tokens = self._vocabulary.encode(" ".join(literals))
        return frozenset(filter(self._vocabulary.is_control, tokens))

    def render(self, conversation: Conversation) -> str:
        if conversation.unfinished:
            return self._until_next_words(conversation.extended_by(_NEXT_WORDS))
        refusals = []
        for attempt in self._arrangements(conversation.without_billing_line()):
            try:
                return self._run(attempt)
            except Exception as error:  # A template is a program, and can fail in any way.
                refusals.append(error)
        raise InvalidRequest(
            f"The model's chat template refused these messages: {refusals[0]}", param="messages"
        )

    def render_until_next_words(self, conversation: Conversation) -> str:
        """What the prompt will start with once the user, or a tool, has said something more."""
        following = {"role": "user", "content": _NEXT_WORDS}
        if conversation.messages and (calls := conversation.messages[-1].get("tool_calls")):
            following |= {"role": "tool", "tool_call_id": calls[0]["id"]}
        return self._until_next_words(conversation.followed_by(following))

    def layout(self, constraints: OutputConstraints, prompt: Sequence[int]) -> Layout:
        """For the reply to a prompt, whose end may have opened or closed the reasoning."""
        syntax, reasoning = self.own_syntax or GENERIC, self._reasoning
        if reasoning is None:
            return Layout(constraints, syntax)
        tail = self._vocabulary.spell(prompt[-_TAIL_TOKENS:]).decode(errors="ignore").rstrip()
        if tail.endswith(reasoning.closing):
            return Layout(constraints, syntax)
        return Layout(constraints, syntax, reasoning, tail.endswith(reasoning.opening))

    def _until_next_words(self, conversation: Conversation) -> str:
        return self.render(conversation).rpartition(_NEXT_WORDS)[0]

    def _arrangements(self, conversation: Conversation) -> Iterator[Conversation]:
        """The conversation as nearly as given, and then as stricter templates want it."""
        messages, tools, syntax = conversation.messages, conversation.tools, self.own_syntax
        if syntax is None:
            messages, tools = with_tools_in_words(messages, tools), ()
        if syntax and syntax.short_ids:
            messages = list(with_short_ids(messages))
        if syntax and syntax.to_next_name is None:
            messages = list(with_one_call_each(messages))
        yield replace(conversation, messages=messages, tools=tools)
        for system in (True, False):
            yield replace(conversation, messages=taking_turns(messages, system=system), tools=tools)

    def _find_syntax(self) -> CallSyntax | None:
        """A template has one if it lists a tool, and writes a call in a way that we can read."""
        parameters = {"type": "object", "properties": {}}
        function = {"name": "listed_tool", "description": "", "parameters": parameters}
        called = {"name": "called_tool", "arguments": {"argument": 1}}
        call = {"id": "123456789", "type": "function", "function": called}
        messages: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "!", "tool_call_id": call["id"]},
        ]
        with suppress(Exception):
            text = self._run(Conversation(messages, [{"type": "function", "function": function}]))
            for syntax in SYNTAXES:
                signs = syntax.literals[0] + "called_tool", syntax.to_arguments + '{"argument"'
                if all(sign in text for sign in ("listed_tool", *signs)):
                    return syntax
        return None

    def _run(self, conversation: Conversation) -> str:
        return self._template.render(
            {
                **self._escaped(conversation.variables),
                "messages": self._escaped(conversation.messages),
                "tools": self._escaped(conversation.tools) or None,
                "add_generation_prompt": conversation.add_generation_prompt,
            }
        )

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._vocabulary.escape(value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item) for item in value]
        return value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
