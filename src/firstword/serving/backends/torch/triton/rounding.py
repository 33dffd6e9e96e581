"""Rounds activations to FP8, with a scale for each token."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from firstword.serving.backends.torch.kernels import FP8, LARGEST_FP8, TINIEST_SCALE

_LARGEST, _TINIEST_SCALE = tl.constexpr(LARGEST_FP8), tl.constexpr(TINIEST_SCALE)


def round_to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    tokens, width = rows.shape
    rounded = torch.empty_like(rows, dtype=FP8)
    scales = rows.new_empty(tokens, 1, dtype=torch.float32)
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 1024, 1), 16)
    _round_to_fp8[(tokens,)](rows, rounded, scales, width, padded, num_warps=warps)
    return rounded, scales


@triton.jit
def _round_to_fp8(
    rows: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    row = tl.load(rows + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row), 0) / _LARGEST, _TINIEST_SCALE)
    tl.store(scales + token, scale)
    tl.store(rounded + token * WIDTH + columns, (row / scale).to(tl.float8e4nv), columns < WIDTH)
