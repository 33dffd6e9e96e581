"""Lets `audit --keep` ask a local model how surprising a text is."""

import statistics
from queue import SimpleQueue
from time import perf_counter

from firstword.errors import EngineStopped
from firstword.serving.engine.job import Delta, Job
from firstword.serving.engine.runtime import Runtime
from firstword.serving.scheduling.sampling import Sampling

_MOST_TOKENS = 192  # Of each text. More would cost time, and hardly change a ranking.


def surprise(runtime: Runtime, before: str, text: str) -> float:
    """In nats for each token of `text`."""

    def encode(words: str) -> list[int]:
        return runtime.vocabulary.encode(runtime.vocabulary.escape(words))

    start = runtime.vocabulary.encode("", add_start=True)
    scored = encode(text)[:_MOST_TOKENS]
    tokens = [*start, *encode(before)[-_MOST_TOKENS:], *scored]
    job = Job(prompt=tokens, max_tokens=0, score_prompt=True, sampling=Sampling(top_logprobs=0))
    events: SimpleQueue[Delta | EngineStopped] = SimpleQueue()
    runtime.start(job, tokens, perf_counter(), events.put)
    logprobs: list[float] = []
    while not isinstance(event := events.get(), EngineStopped):
        logprobs += (score.logprob for score in event.scores)
        if event.summary:
            return -statistics.fmean(logprobs[-len(scored) :])
    raise event
