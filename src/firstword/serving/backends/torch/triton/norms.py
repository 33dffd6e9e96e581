"""The residual's addition and the RMS norm after it, in one trip to memory."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor


def add_and_norm(
    residual: Tensor,
    delta: Tensor,
    delta_gains: Tensor | None,
    scale: Tensor | None,
    gains: Tensor | None,
    epsilon: float,
) -> Tensor:
    normed = torch.empty_like(delta)
    _add_and_norm[(len(delta),)](
        residual, delta, delta_gains, scale, gains, normed, epsilon, **_shape(delta)
    )
    return normed


def norm(rows: Tensor, gains: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    normed = rows.new_empty(rows.shape, dtype=dtype)
    _norm[(len(rows),)](rows, gains, normed, epsilon, rows.stride(0), **_shape(rows))
    return normed


def _shape(rows: Tensor) -> dict[str, int]:
    padded = triton.next_power_of_2(rows.shape[1])
    return {"WIDTH": rows.shape[1], "PADDED": padded, "num_warps": min(max(padded // 512, 1), 16)}


@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    delta_gains: tl.tensor,
    scale: tl.tensor,
    gains: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    added = tl.load(delta + row, inside, 0.0).to(tl.float32)
    if delta_gains is not None:
        added = _normed(added, delta_gains, epsilon, columns, WIDTH)
    total = tl.load(residual + row, inside, 0.0) + added
    if scale is not None:
        total *= tl.load(scale)
    tl.store(residual + row, total, inside)
    if gains is not None:
        total = _normed(total, gains, epsilon, columns, WIDTH)
    tl.store(normed + row, total, inside)


@triton.jit
def _norm(
    rows: tl.tensor,
    gains: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    row = tl.load(rows + index * STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
    row = _normed(row, gains, epsilon, columns, WIDTH)
    tl.store(normed + index * WIDTH + columns, row, columns < WIDTH)


@triton.jit
def _normed(
    row: tl.tensor, gains: tl.tensor, epsilon: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    scaled = row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + epsilon)
    return scaled * tl.load(gains + columns, columns < WIDTH, 0.0)
