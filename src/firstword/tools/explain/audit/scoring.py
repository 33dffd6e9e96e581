"""Lets `audit --keep` ask a local model how surprising a text is."""

import statistics

from firstword.serving.engine.job import Job
from firstword.serving.engine.runtime import Runtime
from firstword.serving.scheduling.sampling import Sampling

_MOST_TOKENS = 192  # Of each text. More would cost time, and hardly change a ranking.


def surprise(runtime: Runtime, before: str, text: str) -> float:
    """In nats for each token of `text`."""
    vocabulary = runtime.processor.vocabulary

    def encode(words: str) -> list[int]:
        return vocabulary.encode(vocabulary.escape(words))

    start = vocabulary.encode("", add_start=True)
    scored = encode(text)[:_MOST_TOKENS]
    tokens = [*start, *encode(before)[-_MOST_TOKENS:], *scored]
    job = Job(prompt=tokens, max_tokens=0, score_prompt=True, sampling=Sampling(top_logprobs=0))
    logprobs = [score.logprob for delta in runtime.run(job) for score in delta.scores]
    return -statistics.fmean(logprobs[-len(scored) :])
