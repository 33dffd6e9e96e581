from firstword.serving.backends.torch.blocks.context import Context, Residual
from firstword.serving.backends.torch.weights import Loader


class OutputScaleBlock:
    def __init__(self, weights: Loader) -> None:
        self._scale = weights.tensor("output_scale")

    def forward(self, residual: Residual, context: Context) -> None:
        residual.multiply(self._scale)
