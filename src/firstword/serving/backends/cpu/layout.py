"""The matrices that the kernels multiply: the weights stacked in each, and its format."""

from dataclasses import dataclass

from firstword.serving.backends.cpu._native import (
    MOST_ROW_COLUMNS,
    PANEL_ROWS,
    Format,
    packed_bytes,
    q8_format,
)
from firstword.serving.backends.cpu.kernels import instruction_set
from firstword.serving.models.architecture import Architecture
from firstword.settings import Precision


@dataclass(frozen=True, slots=True)
class Matrix:
    name: str
    parts: tuple[str, ...]  # The names of the weights that are stacked in it.
    rows: int
    columns: int
    format: Format
    input: str  # Matrices with the same input share its balance and quantization.
    interleaved: bool = False  # The parts alternate, a panel at a time.


def matrices(architecture: Architecture, precision: Precision, *, tied: bool) -> list[Matrix]:
    """If the embedding is `tied` to the head, tokens are looked up in the head."""
    shapes = architecture.weight_shapes()

    def matrix(name: str, *parts: str, reads: str = "", interleaved: bool = False) -> Matrix:
        parts = parts or (name,)
        unit = PANEL_ROWS if interleaved else 1
        rows = sum(round_up(shapes[part][0], unit) for part in parts)
        columns = shapes[parts[0]][1]
        form = _format(name, columns, precision, len(architecture.layers))
        return Matrix(name, parts, rows, columns, form, reads or name, interleaved)

    found = []
    for layer in (f"layers.{index}." for index in range(len(architecture.layers))):
        found += [
            matrix(layer + "query_key", layer + "query", layer + "key"),
            matrix(layer + "value", reads=layer + "query_key"),
            matrix(layer + "attention_output"),
            matrix(layer + "gate_up", layer + "gate", layer + "up", interleaved=True),
            matrix(layer + "down"),
        ]
    return [*found, matrix("head")] if tied else [*found, matrix("head"), matrix("embedding")]


def _format(name: str, columns: int, precision: Precision, layers: int) -> Format:
    """In q4, the few matrices whose quantization hurts most keep 8 bits."""
    if precision == "q8" and columns <= MOST_ROW_COLUMNS:
        return q8_format(instruction_set())
    if precision != "q4":
        return Format[precision]
    sensitive = ("embedding", "head", "value", *(f"layers.{i}.down" for i in (0, 1, layers - 1)))
    return Format.q8 if name.endswith(sensitive) else Format.q4


def packed_size_bytes(architecture: Architecture, precision: Precision, *, tied: bool) -> int:
    layout = matrices(architecture, precision, tied=tied)
    return sum(packed_bytes(matrix.format, matrix.rows, matrix.columns) for matrix in layout)


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
