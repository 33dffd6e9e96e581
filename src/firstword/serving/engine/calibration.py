"""Times a few steps to seed the cost model. They are also the server's warm-up."""

import math
from collections.abc import Sequence
from time import perf_counter

from firstword.serving.backends import Backend
from firstword.serving.scheduling.cost import CostModel, StepShape
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Draw, Segment, Step

_CHUNK_TOKENS = 20
_LONGER_CHUNKS = (80, 320, 1280)  # For a GPU, where 20 tokens take no longer than one.
_FAR = 2048
_OUTPUTS = 10
_STREAMS = 16


def calibrate(backend: Backend) -> CostModel:
    """It writes to page 0, so it must come before any request. Real steps refine what it finds."""

    def time_s(start: int, count: int, outputs: int, attempts: int) -> float:
        pages = [0] * ((start + count) // backend.page_tokens + 1)
        draws = [Draw(Sampling(), 0)] * outputs
        return _best_s(backend, [Segment(0, start, [0] * count, pages, draws)], attempts)

    single_s = time_s(0, 1, 1, attempts=3)
    attempts = 2 if single_s < 0.03 else 1
    for tokens in (_CHUNK_TOKENS, *_LONGER_CHUNKS):
        if (chunk_s := time_s(0, tokens, 1, attempts)) > 1.25 * single_s:
            break
    far_pairs = StepShape().plus(_FAR, tokens).pairs
    pair_s = _extra_s(time_s(_FAR, tokens, 1, attempts), chunk_s) / far_pairs
    token_s = math.sqrt(_extra_s(chunk_s**2, single_s**2) / (tokens**2 - 1))
    return CostModel(
        weights_s=math.sqrt(_extra_s(single_s**2, token_s**2)),
        token_s=token_s,
        pair_s=pair_s,
        # Where arithmetic is that plentiful, reading a key costs far more than using it.
        key_s=2 * pair_s if tokens == _CHUNK_TOKENS else _key_s(backend, attempts),
        output_s=_extra_s(time_s(0, tokens, _OUTPUTS + 1, attempts), chunk_s) / _OUTPUTS,
    )


def _key_s(backend: Backend, attempts: int) -> float:
    """From streams that each read pages of their own, and so read them from memory."""

    def time_s(start: int) -> float:
        count = start // backend.page_tokens
        pages = [page % backend.pages for page in range(_STREAMS * count)]
        streams = [Segment(n, start, [0], [*pages[n::_STREAMS], 0]) for n in range(_STREAMS)]
        return _best_s(backend, streams, attempts)

    return _extra_s(time_s(_FAR), time_s(0)) / (_STREAMS * _FAR)


def _best_s(backend: Backend, segments: Sequence[Segment], attempts: int) -> float:
    step, best_s = Step(segments), math.inf
    for _ in range(attempts):
        began_s = perf_counter()
        backend.run(step)
        best_s = min(best_s, perf_counter() - began_s)
    return best_s


def _extra_s(longer_s: float, shorter_s: float) -> float:
    return max(longer_s - shorter_s, 0.02 * shorter_s)  # Noise must not make a cost negative.
