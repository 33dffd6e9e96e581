"""Evens out each matrix's inputs against its columns, before either is rounded.

Rounding errors grow with the length of a group of inputs times that of its weights. Multiplying an
input by b and dividing its column by b changes no product, and makes those lengths least when
b^2 = column size / input size. Input sizes come from the model reading a short sample of text.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files

import numpy as np

from firstword.serving.backends.cpu._native import GROUP_SIZE, PAGE_TOKENS
from firstword.serving.backends.cpu.backend import CpuBackend
from firstword.serving.backends.cpu.layout import matrices, round_up
from firstword.serving.backends.cpu.packed_file import PackedFile
from firstword.serving.backends.cpu.packing import Floats
from firstword.serving.models.architecture import Architecture
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Draw, Segment, Step

Encode = Callable[[str], Sequence[int]]

_FLOOR = 0.1  # Of the median energy: an input that slept through the sample may wake up later.
_CHUNK_TOKENS = 128


def sample_prompts(as_text: Encode, as_chat: Encode) -> list[Sequence[int]]:
    """Both, because the first token of each kind of prompt has outliers all of its own."""
    text, chat = files(__package__).joinpath("sample.txt").read_text("utf-8").split("\n\n\n")
    return [as_text(text), as_chat(chat)]


def find_balances(
    architecture: Architecture,
    unbalanced: PackedFile,
    column_energies: Mapping[str, Floats],
    prompts: Sequence[Sequence[int]],
    threads: int,
) -> dict[str, Floats]:
    layout = matrices(architecture, "q8", tied=True)
    inputs = {m.input: np.zeros(round_up(m.columns, GROUP_SIZE), np.float32) for m in layout}
    arrays = unbalanced.arrays | {f"{name}.energy": energy for name, energy in inputs.items()}
    pages = max(map(len, prompts)) // PAGE_TOKENS + 1
    backend = CpuBackend(architecture, PackedFile(arrays, ""), "q8", pages, threads)
    for prompt in prompts:
        for start in range(0, len(prompt), _CHUNK_TOKENS):
            tokens = prompt[start : start + _CHUNK_TOKENS]
            draws = [Draw(Sampling(), 0, given=0)] * len(tokens)
            backend.run(Step([Segment(0, start, tokens, range(pages), draws)]))

    balances = {}
    for name, energy in inputs.items():
        columns = np.sum(
            [_even(column_energies[m.name]) for m in layout if m.input == name], axis=0
        )
        balances[name] = (columns / _even(energy[: len(columns)])) ** 0.25
    return balances


def _even(energy: Floats) -> Floats:
    """Floored, and scaled to a mean of one. All alike if nothing was measured."""
    floored = energy + np.float32(_FLOOR * np.median(energy) + 1e-6 * energy.mean())
    return floored / floored.mean() if 0 < floored.mean() < np.inf else np.ones_like(energy)
