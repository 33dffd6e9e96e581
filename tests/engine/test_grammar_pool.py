"""One request's masks take one thread, give way when they are slow, and lapse with their task."""

import os
import sys
import threading
from contextlib import closing
from functools import partial
from queue import SimpleQueue

import pytest

from firstword.serving.engine import grammars
from firstword.serving.engine.grammars import AsyncGrammar, GrammarPool
from firstword.serving.text.layout import Layout, OutputConstraints, Schema
from tests.text.templates import end_token
from tests.text.test_constraints import allowed, compiler

PATIENCE_S = 60  # Only a test that fails waits for it.
AN_ARRAY = Layout(OutputConstraints(answer=Schema({"type": "array", "title": "Not remembered"})))


class ScriptedMatcher:
    """Its copies are itself. Each token is the CPU time that it takes, in seconds."""

    failure = None

    def __init__(self, clock):
        self.clock, self.gate, self.entered = clock, threading.Event(), SimpleQueue()
        self.fallbacks = 0
        self.gate.set()

    def copy(self):
        return self

    def masks(self, drafts):
        return [b"mask"]

    def advance(self, tokens):
        self.entered.put(threading.get_native_id())
        assert self.gate.wait(PATIENCE_S)
        self.clock.cpu_s = getattr(self.clock, "cpu_s", 0) + sum(tokens)

    def fall_back(self):
        self.fallbacks += 1


@pytest.fixture
def start(monkeypatch):
    """Gives a function that starts a request with so many choices."""
    clock = threading.local()
    monkeypatch.setattr(grammars, "thread_time", lambda: getattr(clock, "cpu_s", 0))
    with closing(GrammarPool(lambda: None)) as pool:

        def request(choices):
            matcher, started = ScriptedMatcher(clock), [AsyncGrammar(pool) for _ in range(choices)]
            pool.compile(lambda _: matcher, started).result(PATIENCE_S)
            return matcher, started

        yield request


def step(grammar, cpu_s=0):
    grammar.advance([cpu_s])
    assert grammar.masks([]) == [b"mask"]


def test_many_stuck_choices_take_one_thread_and_the_work_of_those_that_ended_lapses(start):
    stuck, choices = start(128)
    stuck.gate.clear()
    for grammar in choices:
        grammar.advance([0])
    stuck.entered.get(timeout=PATIENCE_S)
    step(start(1)[1][0])
    assert stuck.entered.empty()
    for grammar in choices[:-1]:
        grammar.close()
    stuck.gate.set()
    choices[-1].masks([])
    assert stuck.entered.qsize() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Only there has a thread its own priority.")
def test_a_request_has_the_lowest_priority_while_its_masks_are_slow(start):
    def priority(cpu_s):
        step(grammar, cpu_s)
        return os.getpriority(os.PRIO_PROCESS, matcher.entered.get())

    (matcher, (grammar,)), usual = start(1), os.getpriority(os.PRIO_PROCESS, 0)
    assert [priority(0.001), priority(0.1), priority(0)] == [usual, usual, 19]
    assert [priority(0) for _ in range(10)][-1] == usual


def test_every_choice_of_a_hopeless_grammar_falls_back_once(start):
    matcher, choices = start(3)
    for grammar in choices * 100:
        step(grammar, 0.009)
    assert matcher.fallbacks == 0
    step(choices[0], 6)
    for grammar in choices * 2:
        step(grammar)
    assert matcher.fallbacks == 3


@pytest.mark.parametrize("fault", [OverflowError, BaseException])
def test_a_fault_in_a_mask_ends_its_reply_and_not_its_neighbours(fault):
    def broken(self, tokens):
        raise fault

    with closing(GrammarPool(lambda: None)) as pool:
        failing, sound = both = AsyncGrammar(pool), AsyncGrammar(pool)
        layout = Layout(OutputConstraints(answer=Schema({})))
        pool.compile(partial(compiler().compile, layout, ""), both).result(PATIENCE_S)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(grammars.GrammarMatcher, "advance", broken)
            failing.advance([0])
            assert list(allowed(failing.masks([])[0])) == [end_token()]
        assert fault.__name__ in str(failing.failure)
        sound.advance([int(allowed(sound.masks([])[0])[0])])
        assert any(sound.masks([])[0]) and sound.failure is None


def test_a_compilation_stops_once_its_request_has_gone():
    def make(choices):
        grammar.close()
        return compiler().compile(AN_ARRAY, "", choices)

    with closing(GrammarPool(lambda: None)) as pool:
        grammar = AsyncGrammar(pool)
        for compiling in (make, pytest.fail):  # The second finds it closed before it begins.
            pool.compile(compiling, [grammar]).result(PATIENCE_S)
            assert not grammar.ready


def test_no_mask_waits_behind_compilations():
    matcher, gate = ScriptedMatcher(threading.local()), threading.Event()
    with closing(GrammarPool(lambda: None)) as pool:
        pool.compile(lambda _: matcher, [running := AsyncGrammar(pool)]).result(PATIENCE_S)
        stuck = [
            pool.compile(lambda _: gate.wait(PATIENCE_S) and matcher, [AsyncGrammar(pool)])
            for _ in range(40)
        ]
        step(running)
        assert not any(compiled.done() for compiled in stuck)
        gate.set()
