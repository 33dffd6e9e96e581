"""What a token's position does to its queries and keys. Layers that are alike share it."""

from typing import NamedTuple

import torch
from torch import Tensor

from firstword.serving.models.blocks import QueryScaling, Rotary


class RopeAngles(NamedTuple):
    """RoPE of a head x: x[i] * cosines[i] + x[partner(i)] * sines[i]."""

    cosines: Tensor  # (tokens, head size)
    sines: Tensor
    pairs: int  # partner(i) = (i + pairs) % (2 * pairs)
    query_scales: Tensor | None  # (tokens,)


class Rope:
    """Has a frequency for every dimension, zero if it is not rotated, so kernels need no cases."""

    def __init__(
        self, rotary: Rotary, scaling: QueryScaling, head_size: int, device: torch.device
    ) -> None:
        pairs = len(rotary.frequencies)
        unrotated = head_size - 2 * pairs
        # (a, b) becomes (a cos - b sin, b cos + a sin). As sin(-x) = -sin(x), a's frequency is -f.
        frequencies = [*(-f for f in rotary.frequencies), *rotary.frequencies, *[0.0] * unrotated]
        magnitudes = [rotary.magnitude] * 2 * pairs + [1.0] * unrotated
        self._frequencies, self._magnitudes = torch.tensor([frequencies, magnitudes], device=device)
        self._pairs, self._scaling = max(1, pairs), scaling

    def angles(self, positions: Tensor) -> RopeAngles:
        angles, scales = positions[:, None] * self._frequencies, None
        if strength := self._scaling.strength:
            scales = 1 + strength * (positions // self._scaling.period).float().log1p()
        return RopeAngles(
            angles.cos() * self._magnitudes, angles.sin() * self._magnitudes, self._pairs, scales
        )
