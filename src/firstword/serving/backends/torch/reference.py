"""The reference kernels, in plain PyTorch: the tests' oracle, and the fallback without Triton."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from firstword.serving.backends.torch.batch import NO_SLOT, Batch
from firstword.serving.backends.torch.kernels import FP8, LARGEST_FP8, SMALLEST_SCALE, RopeAngles
from firstword.serving.backends.torch.tiling import PAGE_TOKENS, Tile, Tiling, pages_for
from firstword.serving.models.architecture import Architecture

_TILE_TOKENS = 128  # Bounds the memory that attention's scores take.


def tilings(model: Architecture, dtype: torch.dtype, device: torch.device) -> Sequence[Tiling]:
    return [Tiling(tokens=_TILE_TOKENS)]


def add_and_norm(
    residual: Tensor, delta: Tensor, delta_gains: Tensor | None, gains: Tensor, epsilon: float
) -> Tensor:
    residual += delta if delta_gains is None else _norm(delta.float(), delta_gains, epsilon)
    return _norm(residual, gains, epsilon).to(delta.dtype)


def rope_and_store(
    projected: Tensor,
    rope: RopeAngles,
    head_gains: Tensor | None,
    epsilon: float,
    pages: Tensor,
    slots: Tensor,
) -> Tensor:
    _, _, kv_heads, _, head_size = pages.shape
    heads = projected.float().view(len(projected), -1, head_size)
    queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    if head_gains is not None:
        queries, keys = _norm(queries, head_gains[0], epsilon), _norm(keys, head_gains[1], epsilon)
    real = slots != NO_SLOT
    stored = torch.stack([_rotate(keys, rope), values], dim=1)[real]
    pages[slots[real] // PAGE_TOKENS, :, :, slots[real] % PAGE_TOKENS] = stored.to(pages.dtype)
    return _rotate(queries, rope).to(projected.dtype)


def attend(
    queries: Tensor, pages: Tensor, batch: Batch, scale: float, window: int | None
) -> Tensor:
    attended = torch.zeros_like(queries)
    for tile in map(Tile._make, batch.tiles.tolist()):
        if not tile.tokens or tile.part:
            continue
        reach = min(window or tile.keys, tile.keys)
        skipped = max(0, tile.position + 1 - reach) // PAGE_TOKENS
        own = batch.page_table[tile.first_page :][skipped : pages_for(tile.keys)]
        seen = torch.arange(skipped * PAGE_TOKENS, tile.keys, device=queries.device)
        # Each is (KV heads, keys, head size).
        keys, values = pages[own].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : len(seen)].float()
        rows = slice(tile.row, tile.row + tile.tokens)
        grouped = queries[rows].float().view(tile.tokens, len(keys), -1, keys.shape[2])
        scores = torch.einsum("thgd,hkd->hgtk", grouped, keys) * scale
        distances = batch.positions[rows, None] - seen
        shares = scores.masked_fill((distances < 0) | (distances >= reach), -math.inf).softmax(-1)
        attended[rows] = torch.einsum("hgtk,hkd->thgd", shares, values).flatten(1, 2)
    return attended


def gate(gate_up: Tensor, activation: str) -> Tensor:
    gates, ups = gate_up.float().chunk(2, dim=1)
    if activation == "silu":
        return (functional.silu(gates) * ups).to(gate_up.dtype)
    return (functional.gelu(gates, approximate="tanh") * ups).to(gate_up.dtype)


def quantize_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = (rows.float().abs().amax(1, keepdim=True) / LARGEST_FP8).clamp(min=SMALLEST_SCALE)
    return (rows / scales).to(FP8), scales


def gumbel_max(scores: Tensor, floors: Tensor, noise_keys: Tensor) -> Tensor:
    tokens = torch.arange(scores.shape[1], device=scores.device)
    results = scores + _gumbel(_noise(noise_keys[:, None], tokens))
    return results.where(scores >= floors[:, None], -math.inf).argmax(1)


def _norm(rows: Tensor, gains: Tensor, epsilon: float) -> Tensor:
    return rows * (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gains


def _rotate(heads: Tensor, rope: RopeAngles) -> Tensor:
    partners = (torch.arange(heads.shape[2], device=heads.device) + rope.pairs) % (2 * rope.pairs)
    return heads * rope.cosines[:, None] + heads[:, :, partners] * rope.sines[:, None]


def _noise(keys: Tensor, tokens: Tensor) -> Tensor:
    """The top half of `sampling.mix`. PyTorch's words are signed, and wrap around all the same."""
    x = keys + (tokens + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shift(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift(x, 27)) * (0x94D049BB133111EB - 2**64)
    return _shift(x ^ _shift(x, 31), 32)


def _shift(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << 64 - bits) - 1)


def _gumbel(noise: Tensor) -> Tensor:
    """-ln(-ln u). mps has no float64, and float32 rounds a large u to 1, so that uses 1 - u."""
    share, rest = (noise.float() + 0.5) / 2**32, ((2**32 - noise).float() - 0.5) / 2**32
    return -(-torch.where(noise < 2**31, share.log(), (-rest).log1p())).log()
