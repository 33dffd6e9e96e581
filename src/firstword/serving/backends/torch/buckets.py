"""A recorded forward pass for each size that a pass is padded to."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from firstword.serving.backends.torch.autotuning import fastest_tiling
from firstword.serving.backends.torch.batch import Batch
from firstword.serving.backends.torch.graphs import Record, Work
from firstword.serving.backends.torch.passes import PassLimits, bucket_sizes
from firstword.serving.backends.torch.tiling import Tiling
from firstword.serving.backends.torch.transformer import Transformer
from firstword.serving.scheduling.step import Segment


class Buckets:
    def __init__(
        self,
        transformer: Transformer,
        capacity: PassLimits,
        tilings: Sequence[Tiling],
        recorder: Callable[[], Record],
    ) -> None:
        self._sizes = bucket_sizes(capacity.tokens)
        device, width = transformer.device, transformer.model.hidden_size
        self._states = torch.empty(capacity.tokens, width, dtype=transformer.dtype, device=device)
        self._recorded: dict[int, tuple[Batch, Work]] = {}
        record, record_trial = recorder(), recorder()  # The trials' graphs are thrown away.
        # The largest goes first, and the others then fit in the memory that it has left behind.
        for size in reversed(self._sizes):
            if size == capacity.tokens or size.bit_count() == 1:  # Those between are much alike.
                tiling = fastest_tiling(tilings, size, transformer, capacity, record_trial)
            batch = Batch(size, tiling, capacity, device)
            self._recorded[size] = batch, record(partial(_read, transformer, batch, self._states))

    def read(self, segments: Sequence[Segment]) -> Tensor:
        """Starts a pass. Its tokens' last states will be in what this gives, until the next."""
        tokens = sum(len(segment.tokens) for segment in segments)
        batch, replay = self._recorded[self._sizes[bisect_left(self._sizes, tokens)]]
        batch.load(segments)
        replay()
        return self._states[:tokens]


def _read(transformer: Transformer, batch: Batch, states: Tensor) -> None:
    states[: batch.size] = transformer.read(batch)
