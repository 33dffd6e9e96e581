"""Matrix products, which are PyTorch's."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from firstword.serving.backends.torch.kernels import Kernels

FP8_UNIT = 16  # Both sides of an FP8 matrix must be multiples of this.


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
