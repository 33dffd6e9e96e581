"""Brings a checkpoint's weights to the device, with the matrices that share an input stacked."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from firstword.errors import FirstwordError
from firstword.serving.backends.torch import reference
from firstword.serving.backends.torch.kernels import Kernels
from firstword.serving.models.architecture import Architecture
from firstword.serving.models.checkpoint import Weights
from firstword.settings import TorchPrecision

# Of activations, keys and values, and of the weights that are not FP8.
DTYPES: dict[TorchPrecision, torch.dtype] = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "fp8": torch.bfloat16,
    "f32": torch.float32,
}
FP8_UNIT = 16  # Both sides of an FP8 matrix must be multiples of this.
_BATCH_WEIGHTS = 1 << 22  # Read at a time, so that the host needs little memory.


@dataclass(frozen=True, slots=True)
class Linear:
    matrix: Tensor  # (outputs, inputs)
    bias: Tensor | None = None
    scales: Tensor | None = None  # (1, outputs), if the matrix is FP8.

    def apply(self, rows: Tensor, kernels: Kernels) -> Tensor:
        if self.scales is None:
            return functional.linear(rows, self.matrix, self.bias)
        quantized, row_scales = kernels.quantize_fp8(rows)
        return torch._scaled_mm(  # Private, but PyTorch 2.9 has no public FP8 product.
            quantized,
            self.matrix.t(),  # It must be column-major.
            row_scales,
            self.scales,
            bias=self.bias,
            out_dtype=rows.dtype,
            use_fast_accum=True,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerWeights:
    attention_norm: Tensor
    query_key_value: Linear
    head_norms: Tensor | None
    attention_output: Linear
    attention_output_norm: Tensor | None
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    mlp_output_norm: Tensor | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelWeights:
    embedding: Tensor
    layers: list[LayerWeights]
    final_norm: Tensor
    head: Tensor


def least_size_bytes(model: Architecture, precision: TorchPrecision) -> int:
    """Known before any weight is read, so it supposes that the head is the embedding."""
    size_bytes = DTYPES[precision].itemsize
    return sum(
        math.prod(shape) * (1 if precision == "fp8" and name != "embedding" else size_bytes)
        for name, shape in model.weight_shapes().items()
        if name != "head"
    )


class Loader:
    def __init__(
        self, model: Architecture, source: Weights, precision: TorchPrecision, device: torch.device
    ) -> None:
        self._model, self._source, self._precision = model, source, precision
        self._shapes, self._device = model.weight_shapes(), device

    def load(self) -> ModelWeights:
        embedding = self._stack("embedding")
        pairs = zip(self._batches("embedding"), self._batches("head"), strict=True)
        tied = all(np.array_equal(*pair) for pair in pairs)
        return ModelWeights(
            embedding=embedding,
            layers=[self._layer(f"layers.{index}.") for index in range(len(self._model.layers))],
            final_norm=self._stack("final_norm"),
            head=embedding if tied else self._stack("head"),
        )

    def _layer(self, prefix: str) -> LayerWeights:
        def linear(*parts: str) -> Linear:
            return self._linear([prefix + part for part in parts])

        def norm(*parts: str) -> Tensor:
            return self._stack(*(f"{prefix}{part}_norm" for part in parts))

        model = self._model
        return LayerWeights(
            attention_norm=norm("attention"),
            query_key_value=linear("query", "key", "value"),
            head_norms=norm("query", "key").view(2, -1) if model.query_key_norms else None,
            attention_output=linear("attention_output"),
            attention_output_norm=norm("attention_output") if model.output_norms else None,
            mlp_norm=norm("mlp"),
            gate_up=linear("gate", "up"),
            down=linear("down"),
            mlp_output_norm=norm("mlp_output") if model.output_norms else None,
        )

    def _linear(self, names: list[str]) -> Linear:
        matrix, biases = self._stack(*names), [f"{name}.bias" for name in names]
        bias = self._stack(*biases) if biases[0] in self._shapes else None
        if self._precision != "fp8" or any(side % FP8_UNIT for side in matrix.shape):
            return Linear(matrix, bias)
        quantized, scales = reference.quantize_fp8(matrix)
        return Linear(quantized, bias, scales.view(1, -1))

    def _stack(self, *names: str) -> Tensor:
        dtype = torch.float32 if names[0].endswith("_norm") else DTYPES[self._precision]
        shape = (sum(self._shapes[name][0] for name in names), *self._shapes[names[0]][1:])
        stacked, done = torch.empty(shape, dtype=dtype, device=self._device), 0
        for rows in (rows for name in names for rows in self._batches(name)):
            stacked[done : done + len(rows)] = torch.tensor(rows, device=self._device)
            done += len(rows)
        if dtype == torch.float16 and not stacked.isfinite().all():
            raise FirstwordError(f"{names[0]} has weights too large for f16. Use bf16 or f32.")
        return stacked

    def _batches(self, name: str) -> Iterator[NDArray[np.float32]]:
        height, *width = self._shapes[name]
        size = max(1, _BATCH_WEIGHTS // math.prod(width))
        for start in range(0, height, size):
            yield self._source.read(name, start, min(start + size, height))
