"""Gumbel-max sampling. The noise is made where it is used, and never stored."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_TOKENS = 1024  # Each block finds its own maximum, so even one row fills the device.


def gumbel_max(scores: Tensor, floors: Tensor, noise_keys: Tensor) -> Tensor:
    rows, vocabulary_size = scores.shape
    blocks = triton.cdiv(vocabulary_size, _BLOCK_TOKENS)
    maxima = scores.new_empty(rows, blocks)
    winners = torch.empty_like(maxima, dtype=torch.int64)
    _gumbel_max[rows, blocks](
        scores, floors, noise_keys, maxima, winners, vocabulary_size, _BLOCK_TOKENS
    )
    return winners.gather(1, maxima.argmax(1, keepdim=True))[:, 0]


@triton.jit
def _gumbel_max(
    scores: tl.tensor,
    floors: tl.tensor,
    noise_keys: tl.tensor,
    maxima: tl.tensor,
    winners: tl.tensor,
    VOCABULARY_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    own = tl.load(scores + row * VOCABULARY_SIZE + tokens, tokens < VOCABULARY_SIZE, -float("inf"))

    key = tl.load(noise_keys + row).to(tl.uint64, bitcast=True)
    x = key + (tokens + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    share = (((x ^ x >> 31) >> 32).to(tl.float64) + 0.5) * 2.0**-32
    gumbel = -tl.log(-tl.log(share)).to(tl.float32)

    results = tl.where(own >= tl.load(floors + row), own + gumbel, -float("inf"))
    place = row * tl.num_programs(1) + block
    tl.store(maxima + place, tl.max(results, 0))
    tl.store(winners + place, block * BLOCK_TOKENS + tl.argmax(results, 0))
