"""The server's driver and the simulator make the same steps of the same trace."""

import random
import threading
from collections import deque
from functools import partial

import pytest

from firstword.errors import Overloaded
from firstword.serving.engine.account import ReplyAccount
from firstword.serving.engine.driver import Driver, Submission
from firstword.serving.engine.output import OutputProcessor
from firstword.serving.scheduling.cost import StepShape
from firstword.serving.scheduling.request import Request
from firstword.serving.scheduling.step import Paused
from firstword.serving.text.detokenizer import Detokenizer
from firstword.serving.text.layout import Layout
from firstword.serving.text.parser import ReplyParser
from firstword.serving.text.stops import StopFilter
from firstword.settings import Settings
from firstword.tools.simulator import replica
from firstword.tools.simulator.clock import Clock
from firstword.tools.simulator.speed import DraftProfile, Host
from tests.text.templates import vocabulary
from tests.tuning.made_up import speed

SETTINGS = Settings(max_wait_s=1.0)


def trace(seed):
    """Bursts and lulls, of prompts that share prefixes and do not all fit the cache."""
    draw, now_s = random.Random(seed), 0.0
    openings = [draw.choices(range(4, 99), k=200) for _ in range(3)]
    for _ in range(120):
        now_s += draw.expovariate(draw.choice([2, 40, 40, 40]))
        own = draw.choices(range(4, 99), k=draw.choice([5, 40, 600]))
        prompt = draw.choice(openings)[: draw.randint(0, 200)] + own
        yield Request(prompt=prompt, max_tokens=draw.randint(1, 60), arrival_s=now_s)


def next_turn(request):
    return [*request.prompt, *range(4, 90)]


def record_steps(core):
    """Each step that was begun, with its end if it was not interrupted."""
    steps, begin, finish = [], core.begin, core.finish

    def begun(*arguments):
        if step := begin(*arguments):
            steps.append([step, None])
        return step

    def finished(step, result, now_s):
        steps[-1][1] = result and now_s
        return finish(step, result, now_s)

    core.begin, core.finish = begun, finished
    return steps


def simulated(machine, requests):
    clock, refused = Clock(), []
    simulator = replica.SimulatedReplica(machine, SETTINGS, clock, seed=0)
    steps = record_steps(simulator.core)

    def on_end(reply, end):
        if isinstance(end, Overloaded):
            refused.append(reply.request)
        else:
            simulator.core.prefetches.add(next_turn(reply.request), "")

    for request in requests:
        reply = replica.SimulatedReply(request, ReplyAccount(0), on_end)
        clock.at(request.arrival_s, partial(simulator.submit, reply))
    clock.run()
    return steps, refused


class VirtualTime(Driver):
    """The real driver and its thread. Its backend takes the simulator's time for each step."""

    def __init__(self, machine, requests):
        self.machine, self.arrivals, self.now_s = machine, deque(requests), 0.0
        self.refused, self.interrupted, self.done = [], False, threading.Event()
        core = replica.simulated_core(machine, SETTINGS, seed=0)
        self.steps = record_steps(core)
        super().__init__(core, backend=self, clock=lambda: self.now_s)

    def set_interrupt(self, interrupt):
        self.interrupted = interrupt

    def run(self, step):
        shape = StepShape.of(step.segments)
        step_s = self.machine.steps.seconds(shape) if shape.tokens else 0.0
        if step.pausable and (paused := self.run_all_but_the_last_layer(step, step_s)):
            return paused
        end_s = step.planned_s + step_s
        while self.arrivals and self.arrivals[0].arrival_s <= end_s:
            self.arrive()
            if step.abandonable and self.interrupted:
                return None
        self.now_s = end_s
        return replica.simulated_result(step)

    def run_all_but_the_last_layer(self, step, step_s):
        (segment,), layers = step.segments, self.machine.pausable_layers
        skipped = segment.resumes.layers_done if segment.resumes else 0
        for done in range(skipped + 1, layers):
            end_s = step.planned_s + (done - skipped) * (step_s / (layers - skipped))
            while self.arrivals and self.arrivals[0].arrival_s <= end_s:
                self.arrive()
            if self.interrupted:
                self.now_s = end_s
                return Paused(segment.start, segment.start + len(segment.tokens), done)
        return None

    def arrive(self):
        request = self.arrivals.popleft()
        self.now_s = request.arrival_s

        def listen(delta):
            if delta.error:
                self.refused.append(request)
            elif delta.summary:
                self.prefetch(next_turn(request), "")

        text = Detokenizer(vocabulary(), starts_text=False), StopFilter(()), ReplyParser(Layout())
        self.submit(Submission([request], [OutputProcessor(0, *text, ReplyAccount(0))], listen))

    def _sleep(self):
        if self.arrivals:
            self.arrive()
        else:
            self.done.set()
        super()._sleep()


@pytest.mark.parametrize(("accepted_share", "layers"), [(0.0, 0), (0.0, 12), (0.4, 12)])
@pytest.mark.parametrize("seed", range(3))
def test_the_driver_and_the_simulator_make_the_same_steps(
    seed, accepted_share, layers, monkeypatch
):
    monkeypatch.setattr(replica, "_LEAST_SKIPPED_STEPS", 10**9)  # Every step is to be compared.
    speculation = DraftProfile(accepted_share=accepted_share, hit_chance=0.8, drafting_s=1e-4)
    machine = speed(
        pages=80, host=Host(step_s=0, stream_s=0), guessing=speculation, pausable_layers=layers
    )
    requests = list(trace(seed))
    driver = VirtualTime(machine, requests)
    assert driver.done.wait(120)
    driver.close()

    steps, refused = simulated(machine, requests)
    assert (driver.steps, driver.refused) == (steps, refused)
    assert refused and driver.stats.preemptions
    assert any(step.abandonable for step, _ in steps)
    assert any(s.resumes for step, _ in steps for s in step.segments) == bool(layers)
    assert any(s.drafts for step, _ in steps for s in step.segments) == bool(accepted_share)
