"""Replicas at one address, which turn requests into the records that a load test would write."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from firstword.errors import Overloaded
from firstword.records.record import (
    Latency,
    Origin,
    Outcome,
    RequestRecord,
    ServerTimings,
    TokenCounts,
)
from firstword.serving.engine.rules import Rules
from firstword.serving.scheduling.request import Request, Targets
from firstword.serving.scheduling.routing import Offer, backlog_s, earliest
from firstword.serving.scheduling.scheduler import Scheduler
from firstword.settings import Settings
from firstword.tools.simulator.clock import Clock
from firstword.tools.simulator.prompts import Transcript
from firstword.tools.simulator.replica import SimulatedReplica, SimulatedReply
from firstword.tools.simulator.speed import Speed

# Gives the index of a replica. They come with the one that has gone longest unchosen first.
Router = Callable[[Sequence[int], Sequence[Scheduler]], int]
OnRecord = Callable[[RequestRecord], None]


def to_earliest(prompt: Sequence[int], schedulers: Sequence[Scheduler]) -> int:
    offers = [Offer(backlog_s(s), s.cache.cached_length(prompt, ""), s.cost) for s in schedulers]
    return earliest(len(prompt), offers)


class SimulatedFleet:
    def __init__(
        self, speed: Speed, settings: Settings, replicas: int, router: Router, seed: int
    ) -> None:
        self.clock, self.speed, self._router = Clock(), speed, router
        self._targets = Targets(settings.ttft_s, settings.tpot_s)
        rules, chance = Rules.of(settings.with_step_tokens(speed.step_tokens)), random.Random(seed)
        self._replicas = [
            SimulatedReplica(speed, rules, self.clock, chance) for _ in range(replicas)
        ]

    def send(self, transcript: Transcript, due_s: float, on_record: OnRecord) -> None:
        """The conversation's next turn. Its times run from `due_s`."""
        prompt, turn, host = transcript.next_prompt(), transcript.turn, self.speed.host
        now_s = self.clock.now_s
        request = Request(
            prompt=prompt,
            max_tokens=min(turn.output_tokens, self.speed.context_tokens - len(prompt)),
            arrival_s=now_s,
            targets=self._targets,
        )
        asked = RequestRecord(
            arrival_s=due_s,
            outcome=Outcome.OK,
            tokens=TokenCounts(prompt=len(prompt), asked_output=turn.output_tokens),
            origin=Origin(
                run=0,
                conversation=transcript.number,
                turn=transcript.turns_done,
                kind=transcript.conversation.kind,
            ),
        )
        transcript.hear()
        self.clock.at(
            now_s + host.request_s + len(prompt) * host.prompt_token_s,
            partial(self._admit, request, asked, transcript, on_record),
        )

    def _admit(
        self, request: Request, asked: RequestRecord, transcript: Transcript, on_record: OnRecord
    ) -> None:
        if request.max_tokens < 1:
            error = f"The prompt is too long: the context holds {self.speed.context_tokens} tokens."
            on_record(replace(asked, outcome=Outcome.INVALID, status=400, error=error))
            return
        replica, admitted_s = self._choose(request.prompt), self.clock.now_s

        def on_end(reply: SimulatedReply) -> None:
            if not transcript.is_over and len(transcript.tokens) < self.speed.context_tokens:
                replica.read_ahead(transcript.tokens.copy())
            on_record(_answered(asked, reply, admitted_s))

        try:
            replica.submit(request, on_end)
        except Overloaded as error:
            on_record(replace(asked, outcome=Outcome.REJECTED, status=429, error=str(error)))

    def _choose(self, prompt: Sequence[int]) -> SimulatedReplica:
        replicas = self._replicas
        if len(replicas) > 1:
            replicas.append(replicas.pop(self._router(prompt, [r.scheduler for r in replicas])))
        return replicas[-1]


def _answered(asked: RequestRecord, reply: SimulatedReply, admitted_s: float) -> RequestRecord:
    task = reply.task
    assert task.first_token_s is not None
    first_s, arrival_s, later_tokens = (
        task.first_token_s,
        task.request.arrival_s,
        task.generated - 1,
    )
    ttft_ms = _ms(first_s - asked.arrival_s)
    tpot_ms = _ms((reply.last_token_s - first_s) / later_tokens) if later_tokens else None
    return replace(
        asked,
        status=200,
        tokens=replace(asked.tokens, cached=task.cached_tokens, output=task.generated),
        latency=Latency(
            ttft_ms=ttft_ms,
            first_answer_ms=ttft_ms,
            tpot_ms=tpot_ms,
            total_ms=_ms(reply.last_token_s - asked.arrival_s),
            gaps_ms=tuple(reply.gaps_ms),
        ),
        timings=ServerTimings(
            ttft_ms=_ms(first_s - arrival_s),
            tokenize_ms=_ms(admitted_s - arrival_s),
            queue_ms=max(0.0, _ms(first_s - admitted_s - task.prefill_s)),
            prefill_ms=_ms(task.prefill_s),
            tpot_ms=tpot_ms,
            drafted_tokens=reply.drafted_tokens,
            accepted_tokens=later_tokens - len(reply.gaps_ms),
        ),
    )


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)
