"""Runs the toy architectures with seeded weights. It needs no native build."""

from itertools import pairwise

import numpy as np

from benchmarks.gpu import seeded_checkpoint
from firstword.serving.backends.torch.pool import page_bytes
from firstword.serving.backends.torch.start import start_on_torch
from firstword.serving.backends.torch.weights import DTYPES
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Draw, Segment, Step
from firstword.settings import Settings
from tests.backends.architectures import TOY

TOLERANCES = {"f32": 1e-4, "f16": 0.005, "bf16": 0.035, "fp8": 0.3}  # Of `error`, for TOY.
PAGES = 40
SCORE = Draw(Sampling(), 0, given=0)


def start_torch(model, choice, pages=PAGES, **options):
    cache_bytes = pages * page_bytes(model, DTYPES[choice.precision])
    small = {"max_num_batched_tokens": 64, "max_num_seqs": 4}
    settings = Settings(cache_bytes=cache_bytes, **small | options)
    return start_on_torch([seeded_checkpoint(model)], choice, settings).backends[0]


def some_tokens(count, seed=0, model=TOY):
    return np.random.default_rng(seed).integers(model.vocabulary_size, size=count).tolist()


def scored(tokens, pages, start=0, stop=None):
    """A segment that gives logits for each of its tokens."""
    return Segment(0, start, tokens[start:stop], pages, [SCORE] * len(tokens[start:stop]))


def run(backend, segments, copies=(), model=TOY):
    """The samples of all the segments in one list, and their logits."""
    draws = sum(len(segment.draws) for segment in segments)
    logits = np.full((draws, model.vocabulary_size), np.nan, np.float32)
    samples = backend.run(Step(segments, copies), logits).samples
    assert list(map(len, samples)) == [len(segment.draws) for segment in segments]
    return [sample for own in samples for sample in own], logits


def prefill_in_chunks(backend, tokens, borders, model=TOY):
    chunks = [scored(tokens, range(backend.pages), *chunk) for chunk in pairwise(borders)]
    return np.concatenate([run(backend, [chunk], model=model)[1] for chunk in chunks])


def error(ours, theirs):
    """In the row where they differ most, relative to its size."""
    return (np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max()
