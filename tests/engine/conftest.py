from contextlib import ExitStack, closing
from queue import SimpleQueue
from time import perf_counter

import pytest

from firstword.serving.assembly import build_runtime
from firstword.serving.engine.job import Job
from firstword.settings import Settings


class Pending:
    def __init__(self, runtime, prompt, max_tokens, **options):
        job = Job(prompt=prompt, max_tokens=max_tokens, **options)
        self.events = SimpleQueue()
        tokens = runtime.processor.tokenize(prompt)
        self.submission = runtime.submit([job], [tokens], perf_counter(), self.events.put)
        self.text, self.samples, self.scores, self.summary = "", [], [], None

    @property
    def task(self):
        self.submission.admitted.result(timeout=120)
        return self.submission.tasks[0]

    def next(self):
        event = self.events.get(timeout=120)
        if event.error:
            raise event.error
        self.text += "".join(piece.text for piece in event.pieces)
        self.samples += event.samples
        self.scores += event.scores
        self.summary = event.summary
        return self

    def finish(self):
        while not self.summary:
            self.next()
        return self


class Running:
    def __init__(self, runtime):
        self.runtime, self.processor = runtime, runtime.processor
        self.scheduler = runtime.driver._core.scheduler

    def start(self, prompt, max_tokens, **options):
        return Pending(self.runtime, prompt, max_tokens, **options)

    def ask(self, prompt, max_tokens, **options):
        return self.start(prompt, max_tokens, **options).finish()


@pytest.fixture
def engine(small_model):
    """Starts the small model with the given settings, for the length of one test."""
    with ExitStack() as opened:

        def start(**settings):
            runtime = build_runtime(Settings(model=small_model, max_wait_s=1e9, **settings))
            opened.enter_context(closing(runtime))
            return Running(runtime)

        yield start


@pytest.fixture(scope="package")
def plain(small_model):
    """One without speculation, that runs one request at a time: what the others must equal."""
    runtime = build_runtime(Settings(model=small_model, speculate="off", policy="fcfs"))
    with closing(runtime):
        yield Running(runtime)
