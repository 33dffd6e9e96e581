"""Finds the fastest tiling of attention for a size of pass, by trying each on the device."""

import math
from collections.abc import Sequence

import torch

from firstword.errors import FirstwordError
from firstword.serving.backends.timing import time_s
from firstword.serving.backends.torch.batch import Batch
from firstword.serving.backends.torch.devices import wait_for
from firstword.serving.backends.torch.graphs import Capture
from firstword.serving.backends.torch.kernels import TooLarge
from firstword.serving.backends.torch.passes import PassLimits
from firstword.serving.backends.torch.tiling import Tiling, pages_for
from firstword.serving.backends.torch.transformer import Transformer
from firstword.serving.scheduling.step import Segment

_USUAL_CONTEXT_TOKENS = 2048
_LAYERS = 8  # Enough for the kernels' time to outweigh that of launching a graph.
_ATTEMPTS = 3


def fastest_tiling(
    tilings: Sequence[Tiling],
    size: int,
    transformer: Transformer,
    limits: PassLimits,
    capture: Capture,
) -> Tiling:
    """Does not write to the KV pool."""
    if len(tilings) == 1:
        return tilings[0]
    model, device, layers = transformer.model, transformer.device, transformer.pool.layers
    queries = torch.ones(size, model.heads, model.head_size, dtype=transformer.dtype, device=device)
    kernels, trials = transformer.kernels, _trials(size, limits, pages=layers.shape[1])

    def attention_s(tiling: Tiling) -> float:
        batch = Batch(size, tiling, limits, device)

        def attend() -> None:
            for pages, layer in zip(layers[:_LAYERS], model.layers, strict=False):
                kernels.attend(queries, pages, batch, model.attention_scale, layer.window)

        def replay_and_wait() -> None:
            replay()
            wait_for(device)

        try:
            replay, total_s = capture(attend), 0.0
            for segments in trials:
                batch.load(segments)
                wait_for(device)
                total_s += time_s(replay_and_wait, _ATTEMPTS)
        except TooLarge:
            return math.inf
        return total_s

    times_s = {tiling: attention_s(tiling) for tiling in tilings}
    if min(times_s.values()) == math.inf:
        raise FirstwordError(
            f"The device {device} has too little shared memory for this model's attention. "
            "Use a 16-bit --precision, or --backend cpu."
        )
    return min(times_s, key=times_s.__getitem__)


def _trials(size: int, limits: PassLimits, pages: int) -> list[list[Segment]]:
    """A prefill chunk alone, and one batched with as many decodes as fit."""

    def segment(number: int, count: int) -> Segment:
        start = max(0, min(_USUAL_CONTEXT_TOKENS, limits.context_tokens - count))
        needed = pages_for(start + count)
        own = [page % pages for page in range(number * needed, (number + 1) * needed)]
        return Segment(number, start, [0] * count, own)

    decodes = [segment(number, 1) for number in range(1, min(size, limits.segments))]
    return [[segment(0, size)], [segment(0, size - len(decodes)), *decodes]]
