"""What the forward pass asks of its kernels. `triton/` has fast ones, and `twins.py` plain ones.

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
TINIEST_SCALE = 1e-30  # Stands in for zero, which has no inverse.


class RopeAngles(NamedTuple):
    """Dimension i of a head becomes itself times its cosine, plus its partner times its sine."""

    cosines: Tensor  # (tokens, head size)
    sines: Tensor
    pairs: int  # The partner of i is (i + pairs) % (2 * pairs).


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
        change: Tensor,
        change_gains: Tensor | None,
        gains: Tensor,
        epsilon: float,
    ) -> Tensor:
        """Adds `change`, normed if it has gains, to `residual` in place. Gives the sum, normed."""

    def rotate_and_store(
        self,
        projected: Tensor,
        turn: RopeAngles,
        head_gains: Tensor | None,
        epsilon: float,
        pages: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """A row has a token's queries, keys and values. Gives (tokens, heads, head size) queries.

        `head_gains` norm each head first, and have a row for queries and a row for keys.
        """

    def attend(
        self, queries: Tensor, pages: Tensor, batch: Batch, scale: float, window: int | None
    ) -> Tensor:
        """The shape of `queries`. Padding rows hold anything. Raises TooLarge."""

    def gate(self, gate_up: Tensor, activation: str) -> Tensor:
        """The activation of each row's first half, times its second half."""

    def round_to_fp8(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rounded rows, and a column of the scales that restore them."""

    def race(self, scores: Tensor, floors: Tensor, noise_keys: Tensor) -> Tensor:
        """In each row, of the tokens that reach its floor, the best once noise is added."""
