"""What a load test asks, before any of it is written out for one endpoint."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

TAG_TOKENS = 4


@dataclass(frozen=True, slots=True)
class Passage:
    """So many tokens of prose. Within a run, passages with one key begin alike, and no others do.

    Its first `TAG_TOKENS` words come from the key and the run's salt, so one that short is a tag.
    """

    key: str
    tokens: float = TAG_TOKENS


Part = str | Passage


@dataclass(frozen=True, slots=True)
class PlannedMessage:
    role: str
    parts: tuple[Part, ...]
    fields: Mapping[str, Any] = field(default_factory=dict)  # Such as `tool_calls`.


@dataclass(frozen=True, slots=True)
class Turn:
    """One request: the conversation so far, with the server's own answers, and then `messages`."""

    messages: tuple[PlannedMessage, ...]
    output_tokens: int
    pause_s: float = 0.0  # The least time since the turn before.
    prompt_tokens: int | None = None  # A length to hit, the chat template included.


@dataclass(frozen=True, slots=True)
class PlannedConversation:
    kind: str
    turns: tuple[Turn, ...]
    options: Mapping[str, Any] = field(default_factory=dict)  # Such as `tools`, in OpenAI's shape.
    start_s: float = 0.0  # Its place in a trace.


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    name: str
    conversations: Callable[
        [], Iterator[PlannedConversation]
    ]  # Endless, and the same at every call.
    shared: tuple[
        PlannedMessage, ...
    ] = ()  # System prompts that a server in steady use has already seen.
    sized: bool = True  # Prompts are cut to lengths in tokens, not written by the user.
    forces_output: bool = True  # Output lengths are to be met, not only kept under.
    requests: int | None = None  # How many there are before a file starts again.
    span_s: float | None = None  # Only a trace has times of its own.
    notes: tuple[str, ...] = ()
    earlier: tuple[
        PlannedConversation, ...
    ] = ()  # For part of a trace: prefixes that came before it.

    @property
    def primers(self) -> list[PlannedConversation]:
        """What brings a fresh server's cache to where this traffic would find it."""
        greetings = (Turn((message, user("Hello.")), 1) for message in self.shared)
        return [*(PlannedConversation("", (turn,)) for turn in greetings), *self.earlier]


def user(*parts: Part) -> PlannedMessage:
    return PlannedMessage("user", parts)


def system(*parts: Part) -> PlannedMessage:
    return PlannedMessage("system", parts)
