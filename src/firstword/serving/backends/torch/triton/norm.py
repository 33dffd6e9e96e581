"""The residual's addition and the RMS norm after it, in one trip to memory."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor


def add_and_norm(
    residual: Tensor, delta: Tensor, delta_gains: Tensor | None, gains: Tensor, epsilon: float
) -> Tensor:
    tokens, width = delta.shape
    normed, padded = torch.empty_like(delta), triton.next_power_of_2(width)
    _add_and_norm[(tokens,)](
        residual, delta, delta_gains, gains, normed, epsilon, width, padded,
        num_warps=min(max(padded // 512, 1), 16),
    )  # fmt: skip
    return normed


@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    delta_gains: tl.tensor,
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
        added *= tl.rsqrt(tl.sum(added * added, 0) / WIDTH + epsilon)
        added *= tl.load(delta_gains + columns, inside, 0.0)
    total = tl.load(residual + row, inside, 0.0) + added
    scaled = total * tl.rsqrt(tl.sum(total * total, 0) / WIDTH + epsilon)
    tl.store(residual + row, total, inside)
    tl.store(normed + row, scaled * tl.load(gains + columns, inside, 0.0), inside)
