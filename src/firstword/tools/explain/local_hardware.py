"""Measures this machine for `estimate` and `audit`, on the server's own kernels.

No weights are read. A stand-in of the model's width, filled with a constant, runs just as fast.
"""

import math
import mmap
import statistics
from dataclasses import replace
from time import perf_counter
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from firstword import machine
from firstword.errors import FirstwordError
from firstword.serving.backends.cpu._native import GROUP_SIZE, PAGE_TOKENS, packed_bytes
from firstword.serving.backends.cpu.backend import CpuBackend
from firstword.serving.backends.cpu.layout import matrices, packed_size_bytes, round_up
from firstword.serving.backends.cpu.packed_file import PackedFile, ask_for_huge_pages
from firstword.serving.models.architecture import Architecture
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Draw, Segment, Step
from firstword.settings import Precision
from firstword.tools.explain.hardware import HERE, Hardware, from_catalogue, precision_named
from firstword.tools.explain.roofline import together_s
from firstword.tools.explain.shape import ModelShape

_STAND_IN_BYTES = 400 * 10**6  # Past any cache, unless the model itself is smaller.
_TINY_VOCABULARY = 64
_CHUNK_TOKENS = 32  # About what the server reads in one step.
_FEW_STREAMS = 5  # About where multiplying catches up with reading.
_OVERLAPS = [tenths / 10 for tenths in range(10, 31)]
_FAR = 1536
_LEAST_ROUNDS = 5
_LEAST_S = 2.0  # A shared machine's speed wanders from one second to the next.
_MOST_ROUNDS = 50
_FILLING = 0x38  # An ordinary number as a byte, a float16 or a float32.


def choose_hardware(
    name: str, shape: ModelShape, precision: str | None, devices: int = 1
) -> Hardware:
    if name.strip().lower() != HERE:
        return from_catalogue(name, precision or "bf16", devices)
    if devices > 1:
        raise FirstwordError("--devices has no use with --hardware here.")
    for served in get_args(Precision):
        if served == precision_named(precision or "q8"):
            return measure(shape, served)
    choices = ", ".join(get_args(Precision))
    raise FirstwordError(f"This machine's kernels have no {precision}. Use {choices}.")


def measure(shape: ModelShape, precision: Precision) -> Hardware:
    memory_bytes, threads = machine.available_memory_bytes(), machine.usable_cores()
    model = _stand_in(shape.architecture, precision)
    small, size_bytes = ModelShape(model, tied=True), packed_size_bytes(model, precision, tied=True)
    if 2 * size_bytes > memory_bytes:
        raise FirstwordError("This machine has too little memory for even one layer of that model.")
    pages = list(range((_FAR + _CHUNK_TOKENS) // PAGE_TOKENS + 1))
    backend = CpuBackend(model, _weights(model, precision), precision, len(pages), threads)
    for page in pages:
        backend.import_page(page, bytes([_FILLING]) * backend.page_bytes)

    def time_s(start: int, count: int, streams: int = 1) -> float:
        draws = [Draw(Sampling(temperature=0), 0)] * count  # Or the last layer would be cut short.
        step = Step([Segment(each, start, [0] * count, pages, draws) for each in range(streams)])
        began_s = perf_counter()
        backend.run(step)
        return perf_counter() - began_s

    trials = [(0, 1), (0, 1, _FEW_STREAMS), (_FAR, 1), (0, _CHUNK_TOKENS), (_FAR, _CHUNK_TOKENS)]
    rounds: list[list[float]] = []
    while len(rounds) < (_MOST_ROUNDS if sum(map(sum, rounds)) < _LEAST_S else _LEAST_ROUNDS):
        rounds.append([time_s(*trial) for trial in trials])
    medians_s = map(statistics.median, zip(*rounds, strict=True))
    one_s, few_s, far_one_s, chunk_s, far_chunk_s = medians_s
    flops = 2 * _CHUNK_TOKENS * small.token_parameters / chunk_s
    attention_s = _extra_s(far_chunk_s, chunk_s)
    attention_flops = small.attention_flops(_FAR, _FAR + _CHUNK_TOKENS) / attention_s
    token_s = chunk_s / _CHUNK_TOKENS

    def misfit_s(overlap: float) -> float:
        memory_s = _memory_s(one_s, token_s, overlap)
        return math.fabs(together_s(_FEW_STREAMS * token_s, memory_s, overlap) - few_s)

    overlap = min(_OVERLAPS, key=misfit_s)
    weights_s = _memory_s(one_s, token_s, overlap)
    one_query_s = small.attention_flops(_FAR, _FAR + 1) / attention_flops
    keys_s = _memory_s(_extra_s(far_one_s, one_s), one_query_s, overlap)
    dense = ModelShape(shape.architecture, tied=True)
    return Hardware(
        title=f"this machine ({backend.description.partition(', ')[2]})",
        precision=precision,
        flops=flops,
        attention_flops=attention_flops,
        bytes_per_s=size_bytes / weights_s,
        kv_bytes_per_s=small.kv_bytes(_FAR) / keys_s,
        memory_bytes=memory_bytes,
        weight_bytes=packed_size_bytes(dense.architecture, precision, tied=True) / dense.parameters,
        overlap=overlap,
        measured=True,
    )


def _stand_in(model: Architecture, precision: Precision) -> Architecture:
    whole_bytes = packed_size_bytes(model, precision, tied=True)
    layer = replace(model.layers[0], window=None)
    one = replace(model, vocabulary_size=_TINY_VOCABULARY, layers=(layer,), biased=frozenset())
    depth = min(whole_bytes, _STAND_IN_BYTES) / packed_size_bytes(one, precision, tied=True)
    return replace(one, layers=(layer,) * math.ceil(depth))


def _weights(model: Architecture, precision: Precision) -> PackedFile:
    arrays: dict[str, NDArray[Any]] = {
        name: np.ones(size, np.float32)
        for name, size in model.weight_shapes().items()
        if name.endswith("_norm")
    }
    layout = matrices(model, precision, tied=True)
    sizes = [packed_bytes(matrix.format, matrix.rows, matrix.columns) for matrix in layout]
    mapping = mmap.mmap(-1, sum(sizes), flags=mmap.MAP_PRIVATE)
    ask_for_huge_pages(mapping)
    memory = np.frombuffer(mapping, np.uint8)
    memory.fill(_FILLING)
    for matrix, tiles in zip(layout, np.split(memory, np.cumsum(sizes)[:-1]), strict=True):
        arrays[matrix.name] = tiles
        arrays[f"{matrix.name}.balance"] = np.ones(round_up(matrix.columns, GROUP_SIZE), np.float32)
    return PackedFile(arrays, checksum="")


def _extra_s(longer_s: float, shorter_s: float) -> float:
    return max(longer_s - shorter_s, 0.02 * shorter_s)  # Noise must not make a cost negative.


def _memory_s(step_s: float, compute_s: float, overlap: float) -> float:
    """The time in memory that, with this much compute, the roofline turns into `step_s`."""
    return math.pow(_extra_s(step_s**overlap, compute_s**overlap), 1 / overlap)
