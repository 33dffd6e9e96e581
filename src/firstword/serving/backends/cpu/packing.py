"""Writes a checkpoint's weights in the kernels' layout."""

from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from firstword.errors import FirstwordError
from firstword.serving.backends.cpu import _native
from firstword.serving.backends.cpu._native import PANEL_ROWS, Format
from firstword.serving.backends.cpu.layout import Matrix, matrices, round_up, vectors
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
        self.column_energies: dict[str, Floats] = {}  # Columns' sums of squares, by balance.

    def write(
        self,
        file: BinaryIO,
        precision: Precision,
        balances: Mapping[str, Floats],
        report: Callable[[float], None],
        *,
        trial: bool = False,
    ) -> PackedWriter:
        """`balances` is by input; see balancing.py. `report` is told the share that is done.

        A `trial` is quicker, and rougher.
        """
        writer = PackedWriter(file)
        for name, size in vectors(self._architecture).items():
            writer.add(name, [self._weights.read(name, 0, size)])

        layout = matrices(self._architecture, precision, tied=self._tied)
        done, total = 0, sum(matrix.size_bytes for matrix in layout)
        for matrix in layout:
            balance = np.ones(matrix.balance_shape, np.float32)
            if matrix.format is not Format.f32:
                balance[:, : matrix.columns] = balances.get(matrix.input, 1)
                writer.add(f"{matrix.name}.balance", [balance])
            writer.add(matrix.name, self._tiles(matrix, balance[:, : matrix.columns], trial))
            if f"{matrix.parts[0]}.bias" in self._shapes:
                biases = (
                    _pad(np.concatenate(list(self._rows(matrix, member, ".bias"))))
                    for member in range(matrix.count)
                )
                writer.add(f"{matrix.name}.bias", biases)
            done += matrix.size_bytes
            report(done / total)
        writer.finish()
        return writer

    def _tiles(self, matrix: Matrix, balances: Floats, trial: bool) -> Iterator[NDArray[np.uint8]]:
        energies = self.column_energies[matrix.name] = np.zeros_like(balances)
        for member in range(matrix.count):
            own = member % matrix.balances
            for rows in self._rows(matrix, member):
                energies[own] += np.einsum("ij,ij->j", rows, rows)
                tiles = np.empty(_native.packed_bytes(matrix.format, *rows.shape), np.uint8)
                _native.pack(matrix.format, rows / balances[own], tiles, self._pool, trial)
                yield tiles
        if not np.isfinite(energies).all():
            raise FirstwordError(f"The weights of {matrix.name} are damaged: not all are finite.")

    def _rows(self, matrix: Matrix, member: int, suffix: str = "") -> Iterator[Floats]:
        """One of a stack, or its bias, in batches of whole panels. Only the last may be short."""
        size = self._batch_rows(matrix.columns)
        parts = [self._batches(part + suffix, size, member, matrix.count) for part in matrix.parts]
        if matrix.interleaved:
            for batches in zip(*parts, strict=True):
                rest = batches[0].shape[1:]
                panels = [_pad(batch).reshape(-1, PANEL_ROWS, *rest) for batch in batches]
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

    def _batches(self, name: str, size: int, member: int = 0, count: int = 1) -> Iterator[Floats]:
        rows = self._shapes[name][0] // count
        for start in range(member * rows, (member + 1) * rows, size):
            yield self._weights.read(name, start, min((member + 1) * rows, start + size))

    @staticmethod
    def _batch_rows(columns: int) -> int:
        return round_up(max(1, _BATCH_WEIGHTS // columns), 4 * PANEL_ROWS)


def _pad(array: Floats) -> Floats:
    """With zeros, to whole panels."""
    if not (missing := -len(array) % PANEL_ROWS):
        return array
    return np.concatenate([array, np.zeros((missing, *array.shape[1:]), np.float32)])
