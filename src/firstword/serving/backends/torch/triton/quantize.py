"""Quantizes activations to FP8, with a scale for each token."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from firstword.serving.backends.torch.kernels import FP8, LARGEST_FP8, SMALLEST_SCALE

_LARGEST, _SMALLEST_SCALE = tl.constexpr(LARGEST_FP8), tl.constexpr(SMALLEST_SCALE)


def quantize_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    tokens, width = rows.shape
    quantized = torch.empty_like(rows, dtype=FP8)
    scales = rows.new_empty(tokens, 1, dtype=torch.float32)
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 1024, 1), 16)
    _quantize_fp8[(tokens,)](rows, quantized, scales, width, padded, num_warps=warps)
    return quantized, scales


@triton.jit
def _quantize_fp8(
    rows: tl.tensor,
    quantized: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    row = tl.load(rows + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row), 0) / _LARGEST, _SMALLEST_SCALE)
    tl.store(scales + token, scale)
    tl.store(quantized + token * WIDTH + columns, (row / scale).to(tl.float8e4nv), columns < WIDTH)
