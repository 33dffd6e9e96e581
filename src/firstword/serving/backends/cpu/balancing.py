"""Rescales each matrix's inputs against its columns before quantization, as SmoothQuant does.

A group's quantization error grows with |x| |w|, the L2 norms of its inputs and its weights. Taking
x_i * b_i and w_i / b_i changes no product, and |x| |w| is least at b_i = (W_i / X_i) ^ (1/4). W_i
and X_i are energies: sums of squares over column i, and over input i while prefilling sample.txt.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files

import numpy as np

from firstword.serving.backends.cpu._native import PAGE_TOKENS
from firstword.serving.backends.cpu.backend import CpuBackend
from firstword.serving.backends.cpu.layout import matrices
from firstword.serving.backends.cpu.packed_file import PackedFile
from firstword.serving.backends.cpu.packing import Floats
from firstword.serving.models.architecture import Architecture
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Draw, Segment, Step
from firstword.settings import Precision

Encode = Callable[[str], Sequence[int]]

_FLOOR = 0.1  # Times the median energy. An input that is near 0 on the sample may not be later.
_CHUNK_TOKENS = 128


def sample_prompts(as_text: Encode, as_chat: Encode) -> list[Sequence[int]]:
    """A plain text and a chat, because the first token of each has different outliers."""
    text, chat = files(__package__).joinpath("sample.txt").read_text("utf-8").split("\n\n\n")
    return [as_text(text), as_chat(chat)]


def find_balances(
    architecture: Architecture,
    unbalanced: PackedFile,
    column_energies: Mapping[str, Floats],
    precision: Precision,
    prompts: Sequence[Sequence[int]],
    threads: int,
) -> dict[str, Floats]:
    """By input, with a row for each expert or head that has inputs of its own."""
    layout = matrices(architecture, precision, tied=True)
    inputs = {m.input: np.zeros(m.balance_shape, np.float32) for m in layout}
    arrays = unbalanced.arrays | {f"{name}.energy": energy for name, energy in inputs.items()}
    pages = max(map(len, prompts)) // PAGE_TOKENS + 1
    backend = CpuBackend(architecture, PackedFile(arrays, ""), precision, pages, threads, "q16")
    for prompt in prompts:
        for start in range(0, len(prompt), _CHUNK_TOKENS):
            tokens = prompt[start : start + _CHUNK_TOKENS]
            draws = [Draw(Sampling(), 0, given=0)] * len(tokens)
            backend.run(Step([Segment(0, start, tokens, range(pages), draws)]))

    balances = {}
    for name, energy in inputs.items():
        by_matrix = [_normalized(column_energies[m.name]) for m in layout if m.input == name]
        columns = np.sum(by_matrix, axis=0)
        balances[name] = (columns / _normalized(energy[:, : columns.shape[1]])) ** 0.25
    return balances


def _normalized(energies: Floats) -> Floats:
    """Each row floored, and scaled to a mean of one. All ones where nothing was measured."""

    def one(energy: Floats) -> Floats:
        floored = energy + np.float32(_FLOOR * np.median(energy) + 1e-6 * energy.mean())
        return floored / floored.mean() if 0 < floored.mean() < np.inf else np.ones_like(energy)

    return np.stack([one(energy) for energy in energies])
