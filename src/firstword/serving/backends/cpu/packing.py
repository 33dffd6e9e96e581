"""Writes a checkpoint's weights in the kernels' layout."""

from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from firstword.errors import FirstwordError
from firstword.serving.backends.cpu import _native
from firstword.serving.backends.cpu._native import GROUP_SIZE, PANEL_ROWS, Format
from firstword.serving.backends.cpu.layout import Matrix, matrices, round_up
from firstword.serving.backends.cpu.packed_file import PackedWriter
from firstword.serving.models.architecture import Architecture
from firstword.serving.models.checkpoint import Weights
from firstword.settings import Precision

Floats = NDArray[np.float32]

_BATCH_WEIGHTS = 1 << 19  # Read at a time: they stay in cache, and packing needs little memory.


class Packer:
    def __init__(self, architecture: Architecture, weights: Weights, threads: int) -> None:
        self._architecture, self._weights = architecture, weights
        self._shapes = architecture.weight_shapes()
        size = self._batch_rows(architecture.hidden_size)
        pairs = zip(self._batches("embedding", size), self._batches("head", size), strict=True)
        self._tied = all(np.array_equal(*pair) for pair in pairs)
        self._pool = _native.ThreadPool(threads)
        self.column_energies: dict[str, Floats] = {}  # By matrix: each column's sum of squares.

    def write(
        self,
        file: BinaryIO,
        precision: Precision,
        balances: Mapping[str, Floats],
        report: Callable[[float], None],
    ) -> PackedWriter:
        """`balances` is by input; see balancing.py. `report` is told the share that is done."""
        writer = PackedWriter(file)
        for name, shape in self._shapes.items():
            if name.endswith("_norm"):
                writer.add(name, self._batches(name, shape[0]))

        layout = matrices(self._architecture, precision, tied=self._tied)
        done, total = 0, sum(matrix.rows * matrix.columns for matrix in layout)
        for matrix in layout:
            balance = balances.get(matrix.input, np.ones(matrix.columns, np.float32))
            writer.add(matrix.name, self._tiles(matrix, balance))
            if matrix.format is not Format.f32:
                writer.add(f"{matrix.name}.balance", [_pad(balance, GROUP_SIZE, 1.0)])
            if f"{matrix.parts[0]}.bias" in self._shapes:
                bias = np.concatenate(list(self._rows(matrix, suffix=".bias")))
                writer.add(f"{matrix.name}.bias", [_pad(bias, PANEL_ROWS)])
            done += matrix.rows * matrix.columns
            report(done / total)
        writer.finish()
        return writer

    def _tiles(self, matrix: Matrix, balance: Floats) -> Iterator[NDArray[np.uint8]]:
        energy = np.zeros(matrix.columns, np.float32)
        for rows in self._rows(matrix):
            energy += np.einsum("ij,ij->j", rows, rows)
            tiles = np.empty(_native.packed_bytes(matrix.format, *rows.shape), np.uint8)
            _native.pack(matrix.format, rows / balance, tiles, self._pool)
            yield tiles
        if not np.isfinite(energy).all():
            raise FirstwordError(f"The weights of {matrix.name} are damaged: not all are finite.")
        self.column_energies[matrix.name] = energy

    def _rows(self, matrix: Matrix, suffix: str = "") -> Iterator[Floats]:
        """The matrix, or its bias, in batches of whole panels. Only the last may be short."""
        size = self._batch_rows(matrix.columns)
        parts = [self._batches(part + suffix, size) for part in matrix.parts]
        if matrix.interleaved:
            for batches in zip(*parts, strict=True):
                rest = batches[0].shape[1:]
                panels = [_pad(b, PANEL_ROWS).reshape(-1, PANEL_ROWS, *rest) for b in batches]
                yield np.stack(panels, axis=1).reshape(-1, *rest)
            return
        left_over = None
        for batch in (batch for part in parts for batch in part):
            rows = batch if left_over is None else np.concatenate([left_over, batch])
            whole = len(rows) - len(rows) % PANEL_ROWS
            left_over = rows[whole:] if whole < len(rows) else None
            yield rows[:whole]
        if left_over is not None:
            yield left_over

    def _batches(self, name: str, size: int) -> Iterator[Floats]:
        rows = self._shapes[name][0]
        for start in range(0, rows, size):
            yield self._weights.read(name, start, min(rows, start + size))

    @staticmethod
    def _batch_rows(columns: int) -> int:
        return round_up(max(1, _BATCH_WEIGHTS // columns), 4 * PANEL_ROWS)


def _pad(array: Floats, unit: int, value: float = 0.0) -> Floats:
    if not (missing := -len(array) % unit):
        return array
    return np.concatenate([array, np.full((missing, *array.shape[1:]), value, np.float32)])
