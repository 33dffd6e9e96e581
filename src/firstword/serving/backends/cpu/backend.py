"""Runs each step in one call to the C++ core."""

import json
import mmap
from dataclasses import asdict
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from firstword.errors import FirstwordError
from firstword.serving.backends.cpu import _native
from firstword.serving.backends.cpu.layout import matrices
from firstword.serving.backends.cpu.packed_file import PackedFile, ask_for_huge_pages
from firstword.serving.models.architecture import Architecture
from firstword.serving.scheduling.step import Draw, Sample, Step, StepResult
from firstword.settings import Precision

ARITHMETIC_VERSION = 1  # Raise it with any change to the bytes that a step writes to a page.
_NO_WINDOW = 2**31 - 1


class CpuBackend:
    def __init__(
        self,
        architecture: Architecture,
        packed: PackedFile,
        precision: Precision,
        pages: int,
        threads: int,
        instruction_set: str | None = None,
        tile_tokens: int | None = None,
    ) -> None:
        instruction_set = instruction_set or _native.instruction_sets()[0]
        self.pages = pages
        self.pausable_layers = 0
        self.page_tokens = _native.PAGE_TOKENS
        self.page_bytes = page_bytes(architecture)
        self.description = f"{precision}, {instruction_set} kernels, {threads} threads"
        described = json.dumps(asdict(architecture), default=sorted)  # A set has no fixed order.
        self.fingerprint = (
            f"cpu {ARITHMETIC_VERSION} {instruction_set} {packed.checksum} {described}"
        )
        self._kv = _reserve(pages * self.page_bytes).reshape(pages, -1)
        self._interrupt = _native.Flag()
        rotaries = list(dict.fromkeys(layer.rotary for layer in architecture.layers))
        windows = (min(layer.window or _NO_WINDOW, _NO_WINDOW) for layer in architecture.layers)
        ropes = (rotaries.index(layer.rotary) for layer in architecture.layers)
        try:
            self._transformer = _native.Transformer(
                packed.arrays,
                self._kv,
                _native.ThreadPool(threads),
                {m.name: m.format for m in matrices(architecture, precision, tied=False)},
                _shape(architecture),
                architecture.mlp_size,
                architecture.vocabulary_size,
                [_native.Rotary(rotary.frequencies, rotary.magnitude) for rotary in rotaries],
                list(zip(ropes, windows, strict=True)),
                instruction_set,
            )
        except ValueError as error:
            raise FirstwordError(f"Cannot run this model: {error}.") from None
        self.widest_tile = self._transformer.widest_tile
        self.set_tile(tile_tokens)

    def set_tile(self, tokens: int | None) -> None:
        """The most tokens in one register tile of a matrix product. It changes no result."""
        self._transformer.set_tile(tokens or 0)

    def run(self, step: Step, logits: NDArray[np.float32] | None = None) -> StepResult | None:
        """`logits`, if given, receives a row for each draw."""
        for copy in step.copies:
            self._kv[copy.destination] = self._kv[copy.source]
        if not step.segments:
            return StepResult(())
        found = self._transformer.run(
            [_native.Segment(s.start, s.tokens, s.pages, len(s.draws)) for s in step.segments],
            [_native_draw(draw) for segment in step.segments for draw in segment.draws],
            self._interrupt if step.abandonable else None,
            logits,
        )
        if found is None:
            return None
        samples = (Sample(*sample) for sample in found)
        return StepResult([list(islice(samples, len(s.draws))) for s in step.segments])

    def set_interrupt(self, interrupt: bool) -> None:
        self._interrupt.set(interrupt)

    def export_page(self, page: int) -> bytes:
        return bytes(self._kv[page].data)

    def import_page(self, page: int, content: bytes | memoryview) -> None:
        self._kv[page] = np.frombuffer(content, np.uint8)


def page_bytes(architecture: Architecture) -> int:
    return _shape(architecture).page_bytes(len(architecture.layers))


def _shape(model: Architecture) -> _native.Shape:
    return _native.Shape(
        model.hidden_size,
        model.heads,
        model.kv_heads,
        model.head_size,
        model.embedding_scale,
        model.norm_epsilon,
        model.attention_scale,
        _native.Activation[model.activation],
    )


def _reserve(size_bytes: int) -> NDArray[np.uint8]:
    """Address space only: a page takes memory when it is first written."""
    try:
        mapping = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise FirstwordError(
            f"Cannot reserve the KV cache: {error.strerror}. Lower --cache-memory."
        ) from None
    ask_for_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8)


def _native_draw(draw: Draw) -> _native.Draw:
    sampling, native = draw.sampling, _native.Draw()
    if sampling.temperature:
        native.key = sampling.noise_key(draw.position)
        native.temperature = sampling.temperature
        native.top_p, native.min_p = sampling.top_p, sampling.min_p
        native.top_k = min(sampling.top_k, 2**31 - 1)
    if draw.adjustments:
        native.adjustments = list(draw.adjustments.items())
    if draw.repeated:
        native.repeated = list(draw.repeated)
        native.repetition_penalty = sampling.repetition_penalty
    if draw.mask is not None:
        native.set_mask(draw.mask)
    if draw.given is not None:
        native.given = draw.given
    if sampling.top_logprobs is not None:
        native.top_logprobs = sampling.top_logprobs
    return native
