"""The gated activation of the MLP."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import math

import triton
import triton.language as tl
from torch import Tensor

from firstword.serving.models.blocks import Activation

_COLUMNS = 1024


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    gated = gate_up.new_empty(tokens, width)
    _gate[tokens, triton.cdiv(width, _COLUMNS)](
        gate_up, gated,
        LINEAR=activation.linear,
        CUBIC=activation.cubic,
        LIMIT=float(activation.limit) if activation.limit < math.inf else None,
        UP_OFFSET=activation.up_offset,
        WIDTH=width,
        COLUMNS=_COLUMNS,
    )  # fmt: skip
    return gated


@triton.jit
def _gate(
    gate_up: tl.tensor,
    gated: tl.tensor,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gates = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0.0).to(tl.float32)
    ups = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    if LIMIT is not None:
        gates, ups = tl.minimum(gates, LIMIT), tl.clamp(ups, -LIMIT, LIMIT)
    shares = tl.sigmoid((LINEAR + CUBIC * gates * gates) * gates)
    tl.store(gated + row * WIDTH + columns, gates * shares * (ups + UP_OFFSET), inside)
