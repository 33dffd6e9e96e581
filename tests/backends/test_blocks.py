"""Every block on the CPU kernels, held to the torch backend, which is held to transformers."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from tempfile import TemporaryFile

import numpy as np
import pytest

from benchmarks.gpu import SeededWeights
from firstword.serving.backends.choice import OnTorch
from firstword.serving.backends.cpu.backend import CpuBackend
from firstword.serving.backends.cpu.description import PageLayout
from firstword.serving.backends.cpu.packed_file import map_packed
from firstword.serving.backends.cpu.packing import Packer
from firstword.serving.scheduling.step import NO_PAGE, PageCopy, Segment, Step, WindowPool
from tests.backends.architectures import TOYS
from tests.backends.toys import SCORE, error, prefill_in_chunks, run, some_tokens, start_torch

TOKENS = some_tokens(300)
pytestmark = pytest.mark.parametrize("model", TOYS.values(), ids=TOYS)


@cache
def packed(model, precision):
    with TemporaryFile() as file:
        Packer(model, SeededWeights(model), threads=1).write(file, precision, {}, lambda _: None)
        return map_packed(file)


def start(model, precision="q8", threads=2, window=None):
    kv_precision = "q16" if precision == "f32" else "q8"
    return CpuBackend(model, packed(model, precision), precision, 40, threads, kv_precision, window)


def test_logits_are_the_torch_backends(model):
    torch = start_torch(model, OnTorch("cpu", "f32", triton=False))
    expected = prefill_in_chunks(torch, TOKENS, range(0, 301, 60))
    for precision, bound in {"f32": 0.001, "q8": 0.06, "q4": 0.45}.items():
        found = prefill_in_chunks(start(model, precision), TOKENS, [0, 300])
        rows = [
            error(ours[None], theirs[None]) for ours, theirs in zip(found, expected, strict=True)
        ]
        # Any rounding sends the odd token to another expert.
        assert np.quantile(rows, 0.97 if precision == "f32" else 0.5) < bound, precision


@pytest.mark.parametrize("precision", ["q8", "q4"])
def test_logits_are_the_same_bits_in_any_chunks_and_company(model, precision):
    whole = prefill_in_chunks(start(model, precision, threads=1), TOKENS, [0, 300])
    backend = start(model, precision, threads=3)
    for first, end in pairwise([0, 1, 18, 257, 299, 300]):
        other = Segment(1, 0, TOKENS[end - 9 : end] or [5], [30], [SCORE])
        own = Segment(0, first, TOKENS[first:end], range(20), [SCORE])
        np.testing.assert_array_equal(run(backend, [other, own])[1][1], whole[end - 1])


def test_a_pause_at_every_layer_changes_no_bit(model):
    model = replace(model, layers=(*model.layers[:2], *model.layers))
    backend, segment = start(model), Segment(0, 0, TOKENS[:50], range(4), [SCORE] * 2)
    expected = run(start(model), [segment])[1]
    backend.set_interrupt(True)
    for layers_done in (1, 2, 3):
        segment = replace(segment, resumes=backend.run(Step([segment], pausable=True)))
        assert segment.resumes.layers_done == layers_done
    assert backend.pausable_layers == 4
    found = np.empty_like(expected)
    backend.run(Step([segment], pausable=True), found)
    np.testing.assert_array_equal(found, expected)


def test_sliding_layers_get_by_on_a_few_pages_of_their_own(model):
    whole = prefill_in_chunks(start(model), TOKENS, [0, 300])
    layout = PageLayout.of(model, "q8", window_pool=True)
    backend = start(model, window=WindowPool(21, 5, layout.window_page_bytes))
    assert backend.page_bytes + len(backend.export_page(0, window=True)) == start(model).page_bytes
    for first in range(0, 300, 20):
        seen = range(max(0, first - 20) // 16, (first + 19) // 16 + 1)
        ring = [page % 4 if page in seen else NO_PAGE for page in range(seen.stop)]
        own = Segment(0, first, TOKENS[first : first + 20], range(20), [SCORE], window_pages=ring)
        np.testing.assert_array_equal(run(backend, [own])[1][0], whole[first + 19])

    last = replace(own, start=299, tokens=TOKENS[299:], window_pages=[*ring[:-1], 4])
    copied = run(backend, [last], [PageCopy(ring[-1], 4, window=True)])[1]
    np.testing.assert_array_equal(copied[0], whole[299])
    if layout.window_page_bytes:
        with pytest.raises(ValueError, match="outside the pool"):
            run(backend, [replace(last, window_pages=[*ring[:-2], NO_PAGE, 4])])
