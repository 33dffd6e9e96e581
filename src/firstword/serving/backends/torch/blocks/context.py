"""What a block works on."""

from dataclasses import dataclass

from torch import Tensor

from firstword.serving.backends.torch.batch import PoolPages, TilePlan
from firstword.serving.backends.torch.kernels import Kernels
from firstword.serving.backends.torch.rope import RopeAngles


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """Of one layer in one pass."""

    kernels: Kernels
    epsilon: float
    rope: RopeAngles
    pages: Tensor  # Of the layer whose keys and values it reads.
    table: PoolPages
    plan: TilePlan
    layer_input: Tensor | None


class Residual:
    """x, in float32. A block reads it, then adds to it. The next read's kernel does the sum."""

    def __init__(self, total: Tensor, delta: Tensor, kernels: Kernels, epsilon: float) -> None:
        self.total = total  # As of the last read.
        self._delta, self._kernels, self._epsilon = delta, kernels, epsilon
        self._delta_gains: Tensor | None = None
        self._scale: Tensor | None = None

    def read(self, gains: Tensor | None) -> Tensor:
        """In the activations' type, and RMS-normed if there are gains."""
        return self._kernels.add_and_norm(
            self.total, self._delta, self._delta_gains, self._scale, gains, self._epsilon
        )

    def add(self, delta: Tensor, gains: Tensor | None = None) -> None:
        self._delta, self._delta_gains, self._scale = delta, gains, None

    def multiply(self, scale: Tensor) -> None:
        self._scale = scale
