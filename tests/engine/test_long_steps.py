"""Whatever is posted to the driver during a long step pauses it."""

import threading
from contextlib import closing
from queue import SimpleQueue

import pytest

from firstword.serving.engine.account import ReplyAccount
from firstword.serving.engine.driver import Driver, Submission
from firstword.serving.engine.output import OutputProcessor
from firstword.serving.scheduling.request import Request
from firstword.serving.scheduling.step import Paused
from firstword.serving.text.detokenizer import Detokenizer
from firstword.serving.text.layout import Layout
from firstword.serving.text.parser import ReplyParser
from firstword.serving.text.stops import StopFilter
from firstword.settings import Settings
from firstword.tools.simulator.replica import simulated_core, simulated_result
from tests.text.templates import vocabulary
from tests.tuning.made_up import speed


class Stalling:
    """Its first long step lasts until it is interrupted."""

    def __init__(self):
        self.begun, self.interrupt = threading.Event(), threading.Event()
        self.interrupted = SimpleQueue()

    def set_interrupt(self, interrupt):
        (self.interrupt.set if interrupt else self.interrupt.clear)()

    def run(self, step):
        if not step.pausable or self.begun.is_set():
            return simulated_result(step)
        self.begun.set()
        self.interrupted.put(self.interrupt.wait(30))
        return Paused(0, len(step.segments[0].tokens), 1)


@pytest.mark.parametrize("while_planning", [False, True])
@pytest.mark.parametrize(
    "post",
    [
        lambda driver, submission: driver.cancel(submission),
        lambda driver, _: driver.grammars.compile(lambda _: 1 / 0, []),
        lambda driver, _: driver._stop(RuntimeError()),  # As `close` does, before it waits.
    ],
)
def test_a_long_step_keeps_no_caller_waiting(post, while_planning):
    backend, core = Stalling(), simulated_core(speed(pausable_layers=8), Settings(), seed=0)
    text = Detokenizer(vocabulary(), starts_text=False), StopFilter(()), ReplyParser(Layout())
    outputs = [OutputProcessor(0, *text, ReplyAccount(0))]
    submission = Submission([Request(prompt=[5] * 400, max_tokens=1)], outputs, lambda _: None)
    begin = core.begin

    def begin_and_post(*arguments):
        if (step := begin(*arguments)) and while_planning and not backend.begun.is_set():
            post(driver, submission)
        return step

    core.begin = begin_and_post
    with closing(driver := Driver(core, backend)):
        driver._post(lambda: driver._admit(submission))  # Without the interrupt of an arrival.
        assert backend.begun.wait(30)
        if not while_planning:
            post(driver, submission)
        assert backend.interrupted.get()
