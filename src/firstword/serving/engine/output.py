"""Turns one task's samples into deltas: tokens to text, up to a stop, parsed into parts."""

from dataclasses import dataclass, field

from firstword.serving.engine.account import ReplyAccount
from firstword.serving.engine.grammars import AsyncGrammar
from firstword.serving.engine.job import Delta, ReplySummary
from firstword.serving.scheduling.scheduler import Progress
from firstword.serving.scheduling.task import Finish, Task
from firstword.serving.text.detokenizer import Detokenizer
from firstword.serving.text.parser import ReplyParser
from firstword.serving.text.reasoning import ReasoningState, Stage
from firstword.serving.text.stops import StopFilter


@dataclass(slots=True, eq=False)
class OutputProcessor:
    index: int
    detokenizer: Detokenizer
    stops: StopFilter
    parser: ReplyParser
    account: ReplyAccount
    grammar: AsyncGrammar | None = None
    _reasoning: ReasoningState = field(init=False)
    _reasoning_tokens: int = 0

    def __post_init__(self) -> None:
        self._reasoning = ReasoningState.at_start(self.parser.layout)

    def advance(self, progress: Progress, now_s: float) -> Delta:
        task = progress.task
        text, used = self._detokenize(progress)
        finish = progress.finish if self.stops.matched is None else Finish.STOP
        if finish and self.grammar and self.grammar.failure:
            return Delta(index=self.index, error=self.grammar.failure)
        pieces = self.parser.add(text, last=finish is not None)
        self.account.add_step(used, progress.drafted, now_s)
        return Delta(
            index=self.index,
            pieces=pieces,
            samples=progress.samples[:used],
            scores=progress.scores,
            cached_tokens=task.cached_tokens,
            summary=self._summarize(task, finish, now_s) if finish else None,
        )

    def cut_off(self, task: Task, finish: Finish | None, now_s: float) -> Delta:
        """The last delta of a task that was cancelled or replaced."""
        summary = self._summarize(task, finish, now_s)
        return Delta(index=self.index, cached_tokens=summary.cached_tokens, summary=summary)

    def close(self) -> None:
        if self.grammar:
            self.grammar.close()

    def _detokenize(self, progress: Progress) -> tuple[str, int]:
        """The text that is certain to come before a stop in the answer, and the samples used."""
        request, text, used = progress.task.request, "", 0
        for used, sample in enumerate(progress.samples, 1):
            piece = "" if sample.token in request.end_tokens else self.detokenizer.add(sample.token)
            too_early = self.account.output_tokens + used < request.min_tokens
            was_inside = self._reasoning.stage is Stage.INSIDE
            self._reasoning, reasoning, answer = self._reasoning.after(piece)
            self._reasoning_tokens += was_inside or self._reasoning.stage is Stage.INSIDE
            text += reasoning + (answer if too_early else self.stops.add(answer))
            if self.stops.matched is not None:
                return text, used
        if progress.finish:
            rest = self._reasoning.held + self.detokenizer.finish()
            is_inside = self._reasoning.stage is Stage.INSIDE
            text += rest if is_inside else self.stops.add(rest) + self.stops.finish()
        return text, used

    def _summarize(self, task: Task, finish: Finish | None, now_s: float) -> ReplySummary:
        return ReplySummary(
            finish=finish,
            matched_stop=self.stops.matched,
            prompt=task.request.prompt,
            prompt_tokens=len(task.request.prompt),
            cached_tokens=task.cached_tokens if finish or task.generated else 0,
            output_tokens=self.account.output_tokens,
            reasoning_tokens=self._reasoning_tokens,
            total_s=now_s - task.request.arrival_s,
            timings=self.account.timings(task, now_s),
        )
