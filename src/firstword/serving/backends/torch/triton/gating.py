"""The gated activation of the MLP."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024


def gate(gate_up: Tensor, activation: str) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    gated = gate_up.new_empty(tokens, width)
    _gate[tokens, triton.cdiv(width, _COLUMNS)](
        gate_up, gated, activation == "gelu_tanh", width, _COLUMNS
    )
    return gated


@triton.jit
def _gate(
    gate_up: tl.tensor,
    gated: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gates = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0.0).to(tl.float32)
    ups = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    argument = gates
    if GELU:  # (1 + tanh x) / 2 is the sigmoid of 2x, and the factor is 2 sqrt(2 / pi).
        argument = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates)
    tl.store(gated + row * WIDTH + columns, gates * tl.sigmoid(argument) * ups, inside)
