"""Renders a conversation with the model's own chat template."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from firstword.errors import InvalidRequest
from firstword.serving.text.bridges import STRICTEST, Bridge, bridged
from firstword.serving.text.calls import GENERIC, HERMES, SYNTAXES, CallSyntax
from firstword.serving.text.cancellation import Cancelled
from firstword.serving.text.jinja import JinjaTemplate
from firstword.serving.text.layout import REASONING_MARKERS, Layout, OutputConstraints
from firstword.serving.text.markers import tags_in
from firstword.serving.text.messages import Message, Tool, with_short_ids, with_tools_in_words
from firstword.serving.text.probes import PROBE_TOOL, conversation_of, find_bridges
from firstword.serving.text.vocabulary import Vocabulary

# Some coding agents start every system prompt with a line like this, different each time. It means
# nothing to a model, and would make every request miss the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_NEXT_WORDS = "\ufdd2"
_TAIL_TOKENS = 16  # Enough to spell a reasoning marker and the blanks after it.
_USUAL_TAGS = "<think> [THINK] <tool_call> <tool_response> [TOOL_CALLS] [TOOL_RESULTS] [ARGS]"


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # Further ones for the template.
    add_generation_prompt: bool = True
    unfinished: bool = False  # The reply is the rest of the last message.
    # Variables that a dialect implies. The server's defaults outrank them.
    implied: Mapping[str, Any] = field(default_factory=dict)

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
        self,
        source: str,
        named_tokens: Mapping[str, str],
        vocabulary: Vocabulary,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`defaults` are for the variables that a conversation does not set."""
        self._template = JinjaTemplate(source, named_tokens)
        self._vocabulary, self._defaults = vocabulary, defaults or {}
        self._reasoning = next((m for m in REASONING_MARKERS if m.is_in(source)), None)
        self._tags = vocabulary.escaper(tags_in(f"{source} {_USUAL_TAGS}"))
        self.own_syntax = self._find_syntax()
        # By whether tools are offered, since templates often take another path then.
        self.bridges = {False: self._find_bridges([]), True: self._find_bridges([PROBE_TOOL])}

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
        messages = list(map(self._with_tags_as_text, conversation.without_billing_line().messages))
        conversation, refusals = replace(conversation, messages=messages), []
        needed = self.bridges[bool(conversation.tools)]
        # A refusal may depend on something that no probe has.
        for bridges in dict.fromkeys(needed | more for more in (Bridge(0), *STRICTEST)):
            try:
                return self._render_with(bridges, conversation)
            except (InvalidRequest, Cancelled):
                raise
            except Exception as error:  # A template is a program, and can fail in any way.
                refusals.append(str(error))
        raise InvalidRequest(
            f"The model's chat template refused these messages: {refusals[0]}", param="messages"
        )

    def render_until_next_words(self, conversation: Conversation) -> str:
        """What the prompt will start with once the user, or a tool, has said something more."""
        following = {"role": "user", "content": _NEXT_WORDS}
        if conversation.messages and (calls := conversation.messages[-1].get("tool_calls")):
            following |= {"role": "tool", "tool_call_id": calls[0]["id"]}
        return self._until_next_words(conversation.followed_by(following))

    def layout(
        self, constraints: OutputConstraints, prompt: Sequence[int], begun: str = ""
    ) -> Layout:
        """For the reply to a prompt, whose end may have opened or closed the reasoning.

        `begun` is the text of the message that the reply continues.
        """
        layout, reasoning = (
            partial(Layout, constraints, self.own_syntax or GENERIC),
            self._reasoning,
        )
        if reasoning is None:
            return layout(written=begun)
        if begun.lstrip().startswith(reasoning.opening) and reasoning.closing not in begun:
            return layout(reasoning, starts_in_reasoning=True)
        if reasoning.closing in begun:
            return layout(written=begun.partition(reasoning.closing)[2].lstrip())
        tail = self._vocabulary.spell(prompt[-_TAIL_TOKENS:]).decode(errors="ignore").rstrip()
        if begun.strip() or tail.endswith(reasoning.closing):
            return layout(written=begun)
        return layout(reasoning, tail.endswith(reasoning.opening))

    def forbids_thinking(self, conversation: Conversation) -> bool:
        """Whether the caller or the server has switched it off, which some templates ignore."""
        return {**self._defaults, **conversation.variables}.get("enable_thinking") is False

    def _until_next_words(self, conversation: Conversation) -> str:
        return self.render(conversation).rpartition(_NEXT_WORDS)[0]

    def _with_tags_as_text(self, message: Message) -> Message:
        """The assistant's own tags keep their meaning, and so do those that the system teaches."""
        if message["role"] not in ("user", "tool") or not isinstance(message["content"], str):
            return message
        return {**message, "content": self._tags.escape(message["content"])}

    def _find_bridges(self, tools: Sequence[Tool]) -> Bridge:
        def render(bridges: Bridge, messages: Sequence[Message]) -> str:
            return self._render_with(bridges, Conversation(messages, tools))

        if self.own_syntax is None:
            return find_bridges(render, Bridge.CALLS_IN_WORDS, tools)
        one_call = self.own_syntax.to_next_name is None
        return find_bridges(render, Bridge.ONE_CALL_EACH if one_call else Bridge(0), tools)

    def _render_with(self, bridges: Bridge, conversation: Conversation) -> str:
        messages, tools, syntax = conversation.messages, conversation.tools, self.own_syntax
        if syntax is None:
            messages, tools = with_tools_in_words(messages, tools), ()
        if syntax and syntax.short_ids:
            messages = list(with_short_ids(messages))
        conversation = replace(conversation, messages=bridged(messages, bridges), tools=tools)
        run = partial(self._run, no_tools=[] if Bridge.EMPTY_TOOL_LIST in bridges else None)
        if syntax and Bridge.TEXT_BEFORE_CALLS in bridges:
            return self._with_text_before_calls(run, conversation, syntax)
        return run(conversation)

    def _with_text_before_calls(
        self, run: Callable[[Conversation], str], conversation: Conversation, syntax: CallSyntax
    ) -> str:
        """A label on each first call's name shows where, in the prompt, its text belongs."""
        label, texts, messages = secrets.token_hex(8), list[str](), []
        for message in conversation.messages:
            if (calls := message.get("tool_calls")) and message["content"].strip():
                function = calls[0]["function"]
                function = {**function, "name": f"{label}{len(texts)}_{function['name']}"}
                texts.append(self._escaped(message["content"]) + "\n" * (syntax is HERMES))
                calls = [{**calls[0], "function": function}, *calls[1:]]
                message = {**message, "content": "", "tool_calls": calls}
            messages.append(message)
        prompt = run(replace(conversation, messages=messages))
        if not texts:
            return prompt
        first, *rest = re.split(rf"{label}(\d+)_", prompt)
        pieces, opening = [first], syntax.literals[0]
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            if pieces[-1].endswith(opening):
                pieces[-1] = pieces[-1].removesuffix(opening) + texts[int(number)] + opening
            pieces.append(following)
        return "".join(pieces)

    def _find_syntax(self) -> CallSyntax | None:
        """A template has one if it lists a tool, and writes a call in a way that we can read."""
        with suppress(Exception):
            text = self._run(Conversation(conversation_of("ucr"), [PROBE_TOOL]))
            for syntax in SYNTAXES:
                signs = syntax.literals[0] + "called_tool", syntax.to_arguments + '{"key"'
                if all(sign in text for sign in ("listed_tool", *signs)):
                    return syntax
        return None

    def _run(self, conversation: Conversation, no_tools: Sequence[Tool] | None = None) -> str:
        variables = {**conversation.implied, **self._defaults, **conversation.variables}
        return self._template.render(
            {
                **self._escaped(variables),
                "messages": self._escaped(conversation.messages),
                "tools": self._escaped(conversation.tools) or no_tools,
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
