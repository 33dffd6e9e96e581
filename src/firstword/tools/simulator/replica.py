"""One engine's loop, over a backend that only takes time."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from firstword.serving.engine.rules import Rules
from firstword.serving.engine.speculation.speculator import Speculator
from firstword.serving.scheduling.cost import StepShape
from firstword.serving.scheduling.policies import streaming_load
from firstword.serving.scheduling.request import Purpose, Request
from firstword.serving.scheduling.step import Sample, Step, StepResult
from firstword.serving.scheduling.task import Task
from firstword.tools.simulator.clock import Clock
from firstword.tools.simulator.drafting import ChanceDrafter
from firstword.tools.simulator.prompts import REPLY_TOKEN
from firstword.tools.simulator.speed import Speed

_SAMPLE = Sample(REPLY_TOKEN)
_DRIFT_MEMORY_S = 5.0
_LEAST_CRUISE_STEPS = 3


@dataclass(slots=True)
class SimulatedReply:
    task: Task
    on_end: Callable[["SimulatedReply"], None]
    last_token_s: float = 0.0
    gaps_ms: list[float] = field(default_factory=list)
    drafted_tokens: int = 0


@dataclass(frozen=True, slots=True)
class _Cruise:
    """Steps that only stream are all alike, so those up to the next event are taken as one."""

    began_s: float
    step_s: float
    steps: int


class SimulatedReplica:
    def __init__(self, speed: Speed, rules: Rules, clock: Clock, chance: random.Random) -> None:
        self.scheduler = rules.scheduler(speed.pages, speed.page_tokens, speed.steps.estimate())
        self._speed, self._clock, self._chance = speed, clock, chance
        self._speculates = rules.speculates and speed.speculation.accepted_share > 0
        self._speculator = Speculator(self.scheduler, [ChanceDrafter(speed.speculation, chance)])
        self._replies: dict[int, SimulatedReply] = {}
        self._work: Step | _Cruise | None = None
        self._drift, self._drifted_s = chance.gauss(), 0.0

    def submit(self, request: Request, on_end: Callable[[SimulatedReply], None]) -> None:
        """Raises Overloaded."""
        task = self.scheduler.add(request, self._clock.now_s)
        self._replies[task.id] = SimulatedReply(task, on_end)
        match self._work:
            case _Cruise(began_s, step_s, steps):
                begun = math.floor((self._clock.now_s - began_s) / step_s) + 1
                self._cruise(_Cruise(began_s, step_s, min(steps, begun)))
            case None | Step(abandonable=True):
                self._advance()

    def read_ahead(self, prompt: list[int]) -> None:
        """As the server reads a finished turn: only in a lull."""
        scheduler = self.scheduler
        full = len(scheduler.tasks) >= scheduler.limits.max_queue
        if not (scheduler.readers or scheduler.background or full):
            purpose = Purpose.READ_AHEAD
            request = Request(prompt=prompt, max_tokens=0, purpose=purpose, admitted=True)
            scheduler.add(request, self._clock.now_s)

    def _advance(self) -> None:
        now_s, speed = self._clock.now_s, self._speed
        if (steps := self._cruising_steps()) >= _LEAST_CRUISE_STEPS:
            for task in self.scheduler.streams:  # Now, before an arrival can take the pages.
                self.scheduler.make_room(task, steps - 1)
            load = streaming_load(self.scheduler.streams)
            keys = load.keys + load.tokens * steps // 2
            step_s = self._seconds(load._replace(keys=keys, pairs=keys), load.tokens)
            self._cruise(_Cruise(now_s, step_s, steps))
            return
        self._work = step = self.scheduler.plan(now_s)
        if step is None:
            return
        if self._speculates and self._speculator.make_room(step):
            self._work = step = self.scheduler.speculate(step, self._speculator.draft(step), now_s)
        step_s = self._seconds(StepShape.of(step.segments), len(self.scheduler.streams))
        step_s *= self._chance.lognormvariate(-(speed.steps.noise**2) / 2, speed.steps.noise)
        step_s += speed.speculation.drafting_s * max((s.drafts for s in step.segments), default=0)
        self._clock.at(now_s + step_s, partial(self._end_step, step))

    def _end_step(self, step: Step) -> None:
        if step is not self._work:
            return
        now_s = self._clock.now_s
        result = StepResult([[_SAMPLE] * len(segment.draws) for segment in step.segments])
        for progress in self.scheduler.apply(step, result, now_s):
            if progress.samples:
                reply = self._replies[progress.task.id]
                if reply.last_token_s:
                    reply.gaps_ms.append(round(1000 * (now_s - reply.last_token_s), 3))
                reply.last_token_s = now_s
                reply.drafted_tokens += progress.drafted
                if progress.finish:
                    reply.on_end(self._replies.pop(progress.task.id))
        self._advance()

    def _cruising_steps(self) -> int:
        scheduler, limits = self.scheduler, self.scheduler.limits
        streams, cache = scheduler.streams, scheduler.cache
        seats = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        if self._speculates or not 0 < len(scheduler.tasks) == len(streams) <= seats:
            return 0
        if any(task.remaining > 1 for task in streams):
            return 0
        pages_each = cache.available_pages // len(streams) - 1
        before_last = min(task.request.max_tokens - task.generated for task in streams) - 1
        return min(before_last, pages_each * cache.page_tokens)

    def _cruise(self, cruise: _Cruise) -> None:
        self._work = cruise
        end_s = cruise.began_s + cruise.steps * cruise.step_s
        self._clock.at(end_s, partial(self._end_cruise, cruise))

    def _end_cruise(self, cruise: _Cruise) -> None:
        if cruise is not self._work:
            return
        gaps_ms = [round(1000 * cruise.step_s, 3)] * cruise.steps
        self.scheduler.fast_forward([REPLY_TOKEN] * cruise.steps, cruise.began_s, self._clock.now_s)
        for task in self.scheduler.streams:
            self._replies[task.id].gaps_ms += gaps_ms
            self._replies[task.id].last_token_s = self._clock.now_s
        self._advance()

    def _seconds(self, load: StepShape, streams: int) -> float:
        steps, host, now_s = self._speed.steps, self._speed.host, self._clock.now_s
        kept = math.exp((self._drifted_s - now_s) / _DRIFT_MEMORY_S)
        self._drift = kept * self._drift + math.sqrt(1 - kept**2) * self._chance.gauss()
        self._drifted_s = now_s
        backend_s = steps.seconds(load) if load.tokens else 0.0
        return (
            backend_s * math.exp(steps.drift * self._drift) + host.step_s + streams * host.stream_s
        )
