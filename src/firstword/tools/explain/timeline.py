"""When each token of a reply comes. The command and the page both draw this."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, slots=True, kw_only=True)
class Timeline:
    queue_ms: float
    prefill_ms: float
    first_step_ms: float  # Zero where the first token is sampled at the end of prefill.
    step_ms: float
    output_tokens: int

    @classmethod
    def given(
        cls, queue_ms: float, prefill_ms: float, step_ms: float, tokens: int, cached: float = 0.0
    ) -> Self:
        """`prefill_ms` is for the whole prompt, and every token takes a step, the first too."""
        return cls(
            queue_ms=queue_ms,
            prefill_ms=prefill_ms * (1 - cached),
            first_step_ms=step_ms,
            step_ms=step_ms,
            output_tokens=tokens,
        )

    @property
    def ttft_ms(self) -> float:
        return self.queue_ms + self.prefill_ms + self.first_step_ms

    @property
    def total_ms(self) -> float:
        return self.ttft_ms + (self.output_tokens - 1) * self.step_ms

    @property
    def tokens_per_s(self) -> float | None:
        return 1000 / self.step_ms if self.step_ms else None

    @property
    def spans(self) -> dict[str, tuple[float, float]]:
        """The start and the end of each phase, in ms."""
        prefilled_ms = self.queue_ms + self.prefill_ms
        return {
            "queue": (0, self.queue_ms),
            "prefill": (self.queue_ms, prefilled_ms),
            "first": (prefilled_ms, self.ttft_ms),
            "stream": (self.ttft_ms, self.total_ms),
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "ttft_ms": round(self.ttft_ms, 3),
            "total_ms": round(self.total_ms, 3),
            "queue_ms": round(self.queue_ms, 3),
            "prefill_ms": round(self.prefill_ms, 3),
            "step_ms": round(self.step_ms, 3),
            "output_tokens": self.output_tokens,
            "tokens_per_s": self.tokens_per_s and round(self.tokens_per_s, 3),
            "spans": [
                {"name": name, "start_ms": round(start_ms, 3), "end_ms": round(end_ms, 3)}
                for name, (start_ms, end_ms) in self.spans.items()
            ],
        }
