from torch import Tensor

from firstword.serving.backends.torch.blocks.context import Context, Residual
from firstword.serving.backends.torch.kernels import Kernels
from firstword.serving.backends.torch.weights import Loader
from firstword.serving.models.blocks import Activation, Mlp


class GatedMlp:
    def __init__(self, activation: Activation, weights: Loader) -> None:
        self._activation = activation
        self._gate_up, self._down = weights.linear("gate", "up"), weights.linear("down")

    def apply(self, rows: Tensor, kernels: Kernels) -> Tensor:
        gated = kernels.gate(self._gate_up.apply(rows, kernels), self._activation)
        return self._down.apply(gated, kernels)


class MlpBlock:
    def __init__(self, block: Mlp, weights: Loader) -> None:
        self._norm, self._mlp = weights.tensor("mlp_norm"), GatedMlp(block.activation, weights)
        self._output_norm = weights.optional("mlp_output_norm")

    def forward(self, residual: Residual, context: Context) -> None:
        residual.add(self._mlp.apply(residual.read(self._norm), context.kernels), self._output_norm)
