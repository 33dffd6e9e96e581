"""The last step of the sampling rule. The noise is made where it is used, and never stored."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

_HEAT_TOKENS = 1024  # The vocabulary races in heats, so that even one row spreads over the device.


def race(scores: Tensor, floors: Tensor, noise_keys: Tensor) -> Tensor:
    rows, vocabulary_size = scores.shape
    heats = triton.cdiv(vocabulary_size, _HEAT_TOKENS)
    leads = scores.new_empty(rows, heats)
    winners = torch.empty_like(leads, dtype=torch.int64)
    _race[rows, heats](scores, floors, noise_keys, leads, winners, vocabulary_size, _HEAT_TOKENS)
    return winners.gather(1, leads.argmax(1, keepdim=True))[:, 0]


@triton.jit
def _race(
    scores: tl.tensor,
    floors: tl.tensor,
    noise_keys: tl.tensor,
    leads: tl.tensor,
    winners: tl.tensor,
    VOCABULARY_SIZE: tl.constexpr,
    HEAT_TOKENS: tl.constexpr,
) -> None:
    row, heat = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = heat * HEAT_TOKENS + tl.arange(0, HEAT_TOKENS)
    own = tl.load(scores + row * VOCABULARY_SIZE + tokens, tokens < VOCABULARY_SIZE, -float("inf"))

    key = tl.load(noise_keys + row).to(tl.uint64, bitcast=True)
    x = key + (tokens + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    share = (((x ^ x >> 31) >> 32).to(tl.float64) + 0.5) * 2.0**-32
    luck = -tl.log(-tl.log(share)).to(tl.float32)

    results = tl.where(own >= tl.load(floors + row), own + luck, -float("inf"))
    place = row * tl.num_programs(1) + heat
    tl.store(leads + place, tl.max(results, 0))
    tl.store(winners + place, heat * HEAT_TOKENS + tl.argmax(results, 0))
