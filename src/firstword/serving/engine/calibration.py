"""Times a few steps to seed the cost model. They are also the server's warm-up."""

import math

from firstword.serving.backends import Backend
from firstword.serving.backends.timing import extra_s, synthetic_step, time_s
from firstword.serving.scheduling.cost import CostModel, StepShape

_CHUNK_TOKENS = 20
# For a GPU or many experts, where 20 tokens take little longer than their weights do.
_LONGER_CHUNKS = (80, 320, 1280)
_LONG_CONTEXT = 2048
_OUTPUTS = 10
_DECODES = 16


def calibrate(backend: Backend) -> CostModel:
    """It writes to page 0, so it must come before any request. Real steps refine what it finds."""

    def prefill_s(start: int, count: int, outputs: int, attempts: int) -> float:
        step = synthetic_step(backend, start, count, outputs=outputs, scratch_pages=1)
        return time_s(step, attempts)

    single_s = prefill_s(0, 1, 1, attempts=3)
    attempts = 2 if single_s < 0.03 else 1
    for tokens in (_CHUNK_TOKENS, *_LONGER_CHUNKS):
        reads = backend.sparsity.reads(tokens)
        if (chunk_s := prefill_s(0, tokens, 1, attempts)) > 1.25 * reads * single_s:
            break
    pairs = StepShape().plus(_LONG_CONTEXT, tokens).pairs
    pair_s = extra_s(prefill_s(_LONG_CONTEXT, tokens, 1, attempts), chunk_s) / pairs
    # Solves step_s^2 = (reads(n) * weights_s)^2 + (n * token_s)^2 from n = 1 and n = tokens.
    token_s = math.sqrt(extra_s(chunk_s**2, (reads * single_s) ** 2) / (tokens**2 - reads**2))
    return CostModel(
        sparsity=backend.sparsity,
        weights_s=math.sqrt(extra_s(single_s**2, token_s**2)),
        token_s=token_s,
        pair_s=pair_s,
        # On a GPU, loading a key costs far more than multiplying by it, so that is timed too.
        key_s=2 * pair_s if tokens == _CHUNK_TOKENS else _key_s(backend, attempts, pair_s),
        output_s=extra_s(prefill_s(0, tokens, _OUTPUTS + 1, attempts), chunk_s) / _OUTPUTS,
    )


def _key_s(backend: Backend, attempts: int, pair_s: float) -> float:
    """From decodes that each have their own context, so that no key is in a hardware cache."""

    def decode_s(start: int) -> float:
        step = synthetic_step(backend, start, 1, sequences=_DECODES, scratch_pages=backend.pages)
        return time_s(step, attempts)

    both_s = extra_s(decode_s(_LONG_CONTEXT), decode_s(0)) / (_DECODES * _LONG_CONTEXT)
    return max(pair_s, both_s - pair_s)
