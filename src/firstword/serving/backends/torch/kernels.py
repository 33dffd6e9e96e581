"""The kernels of the forward pass, implemented by `triton/` and by `reference.py`.

Tensors are contiguous, and the arithmetic inside a kernel is float32. `pages` is one layer's share
of the pool: (pages, key or value, KV heads, tokens of a page, head size).
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from firstword.serving.backends.torch.batch import Batch
from firstword.serving.backends.torch.tiling import Tiling
from firstword.serving.models.architecture import Architecture

FP8 = torch.float8_e4m3fn
LARGEST_FP8 = 448.0
SMALLEST_SCALE = 1e-30  # Stands in for zero, which has no inverse.


class RopeAngles(NamedTuple):
    """RoPE of a head x: x[i] * cosines[i] + x[partner(i)] * sines[i]."""

    cosines: Tensor  # (tokens, head size)
    sines: Tensor
    pairs: int  # partner(i) = (i + pairs) % (2 * pairs)


class TooLarge(Exception):
    """A tiling needs more shared memory than the device has."""


class Kernels(Protocol):
    def tilings(
        self, model: Architecture, dtype: torch.dtype, device: torch.device
    ) -> Sequence[Tiling]:
        """Those that are worth trying for `attend`."""

    def add_and_norm(
        self,
        residual: Tensor,
        delta: Tensor,
        delta_gains: Tensor | None,
        gains: Tensor,
        epsilon: float,
    ) -> Tensor:
        """residual += delta, RMS-normed first if it has gains. Returns rms_norm(residual)."""

    def rope_and_store(
        self,
        projected: Tensor,
        rope: RopeAngles,
        head_gains: Tensor | None,
        epsilon: float,
        pages: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """Applies RoPE, stores keys and values, and returns (tokens, heads, head size) queries.

        A row of `projected` is a token's Q, K and V. `head_gains` is the QK norm: (2, head size).
        """

    def attend(
        self, queries: Tensor, pages: Tensor, batch: Batch, scale: float, window: int | None
    ) -> Tensor:
        """Returns the shape of `queries`. Padding rows hold anything. Raises TooLarge."""

    def gate(self, gate_up: Tensor, activation: str) -> Tensor:
        """activation(gate) * up, where those are the two halves of each row."""

    def quantize_fp8(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns fp8(rows / scales) and the column of scales, each max(abs(row)) / 448."""

    def gumbel_max(self, scores: Tensor, floors: Tensor, noise_keys: Tensor) -> Tensor:
        """For each row, argmax(score + Gumbel noise) over the tokens with score >= floor."""
