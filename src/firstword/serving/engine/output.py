"""Turns one task's samples into text, and accounts for its time."""

from collections.abc import Sequence

from firstword.records.record import ServerTimings
from firstword.serving.engine.job import Delta, Listener, ReplySummary
from firstword.serving.scheduling.scheduler import Progress
from firstword.serving.scheduling.task import Finish, Task
from firstword.serving.text.detokenizer import Detokenizer
from firstword.serving.text.stops import StopFilter


class OutputProcessor:
    def __init__(
        self, listener: Listener, detokenizer: Detokenizer, stops: Sequence[str], tokenize_s: float
    ) -> None:
        self.listener = listener
        self._detokenizer = detokenizer
        self._stops = StopFilter(stops)
        self._tokenize_s = tokenize_s
        self._output_tokens = self._drafted = self._accepted = 0
        self._last_token_s = 0.0

    def advance(self, progress: Progress, now_s: float) -> Delta:
        task, finish, text, used = progress.task, progress.finish, "", 0
        for sample in progress.samples:
            used += 1
            piece = (
                ""
                if sample.token in task.request.end_tokens
                else self._detokenizer.add(sample.token)
            )
            too_early = self._output_tokens + used < task.request.min_tokens
            text += piece if too_early else self._stops.add(piece)
            if self._stops.matched is not None:
                break
        if finish and self._stops.matched is None:
            text += self._stops.add(self._detokenizer.finish()) + self._stops.finish()
        if self._stops.matched is not None:
            finish = Finish.STOP
        if used:
            self._output_tokens += used
            self._drafted += progress.drafted
            self._accepted += used - 1
            self._last_token_s = now_s
        return Delta(
            text=text,
            samples=progress.samples[:used],
            scores=progress.scores,
            summary=self.summarize(task, finish, now_s) if finish else None,
        )

    def summarize(self, task: Task, finish: Finish | None, now_s: float) -> ReplySummary:
        arrival_s, first_s = task.request.arrival_s, task.first_token_s or now_s
        tokenize_ms, prefill_ms = _ms(self._tokenize_s), _ms(task.prefill_s)
        queue_ms = max(0.0, _ms(first_s - arrival_s - self._tokenize_s - task.prefill_s))
        later_tokens = self._output_tokens - 1
        return ReplySummary(
            finish=finish,
            matched_stop=self._stops.matched,
            prompt_tokens=len(task.request.prompt),
            cached_tokens=task.cached_tokens if finish or task.generated else 0,
            output_tokens=self._output_tokens,
            total_s=now_s - arrival_s,
            timings=ServerTimings(
                ttft_ms=round(tokenize_ms + queue_ms + prefill_ms, 2),
                tokenize_ms=tokenize_ms,
                queue_ms=queue_ms,
                prefill_ms=prefill_ms,
                tpot_ms=_ms((self._last_token_s - first_s) / later_tokens)
                if later_tokens > 0
                else None,
                drafted_tokens=self._drafted,
                accepted_tokens=self._accepted,
            ),
        )


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
