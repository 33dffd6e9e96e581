"""Each Triton kernel against its reference kernel."""

import math
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from firstword.serving.backends.torch import reference, triton
from firstword.serving.backends.torch.batch import NO_SLOT, Batch
from firstword.serving.backends.torch.kernels import FP8, LARGEST_FP8, TooLarge
from firstword.serving.backends.torch.passes import PassLimits
from firstword.serving.backends.torch.tiling import PAGE_TOKENS, Tiling, pages_for
from firstword.serving.backends.torch.transformer import Rope
from firstword.serving.backends.torch.weights import DTYPES
from firstword.serving.models.architecture import Rotary
from firstword.serving.scheduling.step import Segment
from tests.backends.toys import TOY

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
LIMITS = PassLimits(tokens=64, segments=8, context_tokens=1024)
# Start and length: a long decode, a new prompt, drafts over a page's end, a chunk, a first token.
RAGGED = [(650, 1), (0, 19), (269, 5), (37, 23), (0, 1)]


@pytest.fixture(params=["f32", "f16", "bf16"])
def precision(request):
    return request.param


@pytest.fixture
def noise(choose, device, precision):
    generator, usual = torch.Generator().manual_seed(0), DTYPES[choose(precision).precision]
    return lambda *shape, dtype=usual: torch.randn(shape, generator=generator).to(device, dtype)


def assert_near(ours, theirs):
    tolerance = TOLERANCES[theirs.dtype]
    assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def load(segments, tiling, device):
    batch = Batch(LIMITS.tokens, tiling, LIMITS, device)
    batch.load(segments)
    return batch


def scatter(spans, pages):
    """Segments on pages in no order."""
    free = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).tolist()
    return [
        Segment(0, start, [0] * count, [free.pop() for _ in range(pages_for(start + count))])
        for start, count in spans
    ]


@pytest.mark.parametrize(("width", "normed_delta"), [(100, True), (4096, False)])
def test_add_and_norm(noise, width, normed_delta):
    residual, gains = noise(3, width, dtype=torch.float32), noise(2, width, dtype=torch.float32)
    rest = (noise(3, width), gains[0].clone() if normed_delta else None, gains[1].clone(), 0.1)
    theirs = residual.clone()
    assert_near(triton.add_and_norm(residual, *rest), reference.add_and_norm(theirs, *rest))
    assert_near(residual, theirs)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gate(noise, activation):
    gate_up = 2 * noise(3, 2 * 1100)
    assert_near(triton.gate(gate_up, activation), reference.gate(gate_up, activation))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "pairs", "normed"),
    [(8, 2, 128, 64, False), (7, 1, 66, 33, True), (2, 2, 80, 24, True)],
)
def test_rope_and_store(noise, device, heads, kv_heads, head_size, pairs, normed):
    slots = torch.tensor([47, 0, NO_SLOT, 18], dtype=torch.int32, device=device)
    rope = Rope(Rotary(tuple(0.8**pair for pair in range(pairs)), 1.1), head_size, device)
    gains = noise(2, head_size, dtype=torch.float32) if normed else None
    inputs = noise(4, (heads + 2 * kv_heads) * head_size), rope.angles(slots + 5), gains, 0.1
    ours = noise(4, 2, kv_heads, PAGE_TOKENS, head_size)
    theirs = ours.clone()
    assert_near(  # Page 0 of these stands for what lies before a layer's own.
        triton.rope_and_store(*inputs, ours[1:], slots),
        reference.rope_and_store(*inputs, theirs[1:], slots),
    )
    assert_near(ours, theirs)


@pytest.mark.parametrize(
    ("precision", "heads", "kv_heads", "head_size", "windows"),
    [
        ("f32", 6, 2, 24, [None, 21, 300]),
        ("f16", 7, 1, 66, [None, 1]),
        ("f16", 2, 1, 256, [200]),
        ("bf16", 32, 8, 128, [None, 300]),
    ],
)
def test_attend_with_every_tiling(noise, device, heads, kv_heads, head_size, windows):
    segments, real = scatter(RAGGED, 80), sum(count for _, count in RAGGED)
    queries = noise(LIMITS.tokens, heads, head_size)
    queries[real:] = math.nan
    pages = noise(80, 2, kv_heads, PAGE_TOKENS, head_size)
    unwritten = torch.ones(80, PAGE_TOKENS, dtype=torch.bool)
    for segment in segments:
        at = torch.arange(segment.start + len(segment.tokens))
        unwritten[torch.tensor(segment.pages)[at // PAGE_TOKENS], at % PAGE_TOKENS] = False
    pages.masked_fill_(unwritten[:, None, None, :, None].to(device), math.nan)

    plain, fitting = load(segments, Tiling(tokens=64), device), 0
    model = replace(TOY, heads=heads, kv_heads=kv_heads, head_size=head_size)
    for tiling in triton.tilings(model, pages.dtype, device):
        batch = load(segments, replace(tiling, parts=max(tiling.parts, 12)), device)
        assert {1, 2} <= set(batch.tiles[:, -1].clamp(max=2).tolist()), "whole and split tiles"
        with suppress(TooLarge):
            for window in windows:
                ours = triton.attend(queries, pages, batch, 0.2, window)
                assert_near(
                    ours[:real], reference.attend(queries, pages, plain, 0.2, window)[:real]
                )
            fitting += 1
    assert fitting


@pytest.mark.parametrize("precision", ["f16"])
def test_pages_past_two_billion_numbers_are_reached(noise, device):
    near = noise(1, 2, 1, PAGE_TOKENS, 256)
    far_page = 2**31 // near.numel() + 1
    pages = near.new_empty(far_page + 1, *near.shape[1:])  # On the CPU, only address space.
    model = replace(TOY, heads=2, kv_heads=1, head_size=256)
    tiling = triton.tilings(model, near.dtype, device)[-1]
    projected, results = noise(3, 4 * 256), []
    for kernels, pool, page in ((triton, pages, far_page), (reference, near, 0)):
        batch = load([Segment(0, 0, [0] * 3, [page])], tiling, device)
        rope = Rope(Rotary((1.0,) * 128), 256, device).angles(batch.positions[:3])
        queries = kernels.rope_and_store(projected, rope, None, 0.1, pool, batch.slots[:3])
        results.append(kernels.attend(queries, pool, batch, 0.06, None))
    assert_near(pages[far_page, :, :, :3], near[0, :, :, :3])
    assert_near(*results)


@pytest.mark.parametrize("precision", ["f32", "fp8"])
def test_quantize_fp8(noise, choose, device):
    rows = 50 * noise(3, 1100)
    if device.type == "cuda":
        choose("fp8")
    else:  # When the interpreter rounds up to a power of two, it loses the carry.
        rows = rows.to(FP8).float()
    rows[:, 7] = LARGEST_FP8
    rows *= rows.new_tensor([[0], [2**-12], [4]])
    (ours, our_scales), (theirs, scales) = triton.quantize_fp8(rows), reference.quantize_fp8(rows)
    assert_close(our_scales, scales, atol=0, rtol=1e-6)
    exact = rows.float() / scales  # Either neighbour will do for one that lies midway between two.
    assert (
        (ours.float() - exact).abs() <= (theirs.float() - exact).abs() + exact.abs() / 500
    ).all()


@pytest.mark.parametrize("precision", ["f32"])
def test_gumbel_max(noise, device):
    scores = noise(24, 2500)
    scores[0], scores[1, :1024] = math.nan, -math.inf
    floors = torch.tensor([-math.inf, -math.inf, 1.0, 2.5] * 6, device=device)
    keys = torch.randint(-(2**63), 2**63 - 1, (24,), generator=torch.Generator().manual_seed(0))
    inputs = scores, floors, keys.to(device)
    assert triton.gumbel_max(*inputs).tolist() == reference.gumbel_max(*inputs).tolist()
