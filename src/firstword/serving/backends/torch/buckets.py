"""A captured forward pass for each size that a pass is padded to."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from firstword.serving.backends.torch.autotuning import fastest_tiling
from firstword.serving.backends.torch.batch import Batch
from firstword.serving.backends.torch.graphs import Capture, Work
from firstword.serving.backends.torch.passes import PassLimits, bucket_sizes
from firstword.serving.backends.torch.tiling import Tiling
from firstword.serving.backends.torch.transformer import Transformer
from firstword.serving.scheduling.step import Segment


class Buckets:
    def __init__(
        self,
        transformer: Transformer,
        limits: PassLimits,
        tilings: Sequence[Tiling],
        new_capture: Callable[[], Capture],
    ) -> None:
        self._sizes = bucket_sizes(limits.tokens)
        device, width = transformer.device, transformer.model.hidden_size
        self._states = torch.empty(limits.tokens, width, dtype=transformer.dtype, device=device)
        self._captured: dict[int, tuple[Batch, Work]] = {}
        capture, capture_trial = new_capture(), new_capture()  # The trials' graphs are thrown away.
        # The largest goes first, and the others then fit in the memory that it has left behind.
        for size in reversed(self._sizes):
            if size == limits.tokens or size.bit_count() == 1:  # Others reuse the last one.
                tiling = fastest_tiling(tilings, size, transformer, limits, capture_trial)
            batch = Batch(size, tiling, limits, device)
            forward = partial(_forward, transformer, batch, self._states)
            self._captured[size] = batch, capture(forward)

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        """Queues a pass and returns its final hidden states, which the next pass overwrites."""
        tokens = sum(len(segment.tokens) for segment in segments)
        batch, replay = self._captured[self._sizes[bisect_left(self._sizes, tokens)]]
        batch.load(segments)
        replay()
        return self._states[:tokens]


def _forward(transformer: Transformer, batch: Batch, states: Tensor) -> None:
    states[: batch.size] = transformer.forward(batch)
