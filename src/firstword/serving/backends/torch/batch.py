"""The inputs of a pass, at the fixed addresses that a graph reads them from."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from firstword.serving.backends.torch.devices import send
from firstword.serving.backends.torch.passes import PassLimits
from firstword.serving.backends.torch.tiling import PAGE_TOKENS, Tile, Tiling, pages_for, plan_tiles
from firstword.serving.scheduling.step import Segment

NO_SLOT = -1  # A slot is a token's place in the pool. A padding row has none, and writes nothing.
_ALIGNMENT = 4  # In int32s, so 16 bytes. Triton recompiles for a pointer that is less aligned.
_LEAST_TABLE_PAGES = 1 << 16  # Calibration times long contexts, however short the served ones are.


class Batch:
    """Views of one buffer, so that one copy fills them all. The page table's length varies."""

    def __init__(self, size: int, tiling: Tiling, limits: PassLimits, device: torch.device) -> None:
        self.size, self.tiling = size, tiling
        segments = min(size, limits.segments)
        tiles = tiling.most_tiles(size, segments)
        self._lengths = [size, size, size, tiles * len(Tile._fields)]
        self._starts = [0, *accumulate(length + -length % _ALIGNMENT for length in self._lengths)]
        table_pages = max(_LEAST_TABLE_PAGES, segments * pages_for(limits.context_tokens))
        self._buffer = torch.zeros(self._starts[-1] + table_pages, dtype=torch.int32, device=device)
        self.tokens, self.positions, self.slots, flat, self.page_table = self._views(self._buffer)
        self.tiles = flat.view(tiles, -1)  # A tile with no tokens is padding.
        self.slots.fill_(NO_SLOT)

    def load(self, segments: Sequence[Segment]) -> None:
        needed = [pages_for(segment.start + len(segment.tokens)) for segment in segments]
        staged = torch.zeros(self._starts[-1] + sum(needed), dtype=torch.int32)
        tokens, positions, slots, tiles, table = (view.numpy() for view in self._views(staged))
        row, first_page = 0, 0
        for segment, pages in zip(segments, needed, strict=True):
            end, own = row + len(segment.tokens), table[first_page : first_page + pages]
            at = np.arange(segment.start, segment.start + len(segment.tokens))
            tokens[row:end], positions[row:end], own[:] = segment.tokens, at, segment.pages[:pages]
            slots[row:end] = own[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
            row, first_page = end, first_page + pages
        slots[row:] = NO_SLOT
        planned = [number for tile in plan_tiles(segments, self.tiling) for number in tile]
        tiles[: len(planned)] = planned
        send(staged, self._buffer[: len(staged)])

    def _views(self, buffer: Tensor) -> list[Tensor]:
        spans = zip(self._starts, self._lengths, strict=False)
        return [*(buffer[at : at + length] for at, length in spans), buffer[self._starts[-1] :]]
