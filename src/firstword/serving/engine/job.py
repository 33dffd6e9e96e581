"""The one internal request, which every API is translated to, and what comes back for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from firstword.errors import EngineStopped
from firstword.records.record import ServerTimings
from firstword.serving.scheduling.request import Constraint, Targets
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Sample
from firstword.serving.scheduling.task import Finish
from firstword.serving.text.chat import Conversation
from firstword.serving.text.layout import OutputConstraints

Prompt = Conversation | str | Sequence[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    prompt: Prompt
    max_tokens: int | None = None  # None for as many as fit. Zero only reads the prompt ahead.
    sampling: Sampling = field(default_factory=Sampling)
    stops: Sequence[str] = ()
    stop_tokens: frozenset[int] = frozenset()  # These end it too, as the model's own do.
    shown_tokens: frozenset[int] = frozenset()  # Control tokens whose markers its text keeps.
    min_tokens: int = 0
    ignore_eos: bool = False
    score_prompt: bool = False
    demands: OutputConstraints = field(default_factory=OutputConstraints)
    constraint: Constraint | None = None  # Holds it to those demands.
    targets: Targets = field(default_factory=Targets)
    priority: int = 0
    partition: str = ""
    cache_key: str | None = None  # A job replaces the read-ahead that has its key.

    @property
    def reads_ahead(self) -> bool:
        return self.max_tokens == 0 and not self.score_prompt


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplySummary:
    finish: Finish | None  # None if it was cancelled.
    matched_stop: str | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    timings: ServerTimings
    total_s: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """What one step added to a reply. The text lags behind the samples while it may be a stop."""

    text: str = ""
    samples: Sequence[Sample] = ()
    scores: Sequence[Sample] = ()  # Of the prompt's tokens, from its second on.
    summary: ReplySummary | None = None  # Only the last has one.


Listener = Callable[[Delta | EngineStopped], None]  # Called on the engine's thread: be quick.
