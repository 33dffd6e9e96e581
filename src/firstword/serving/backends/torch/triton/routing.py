"""Picks each token's experts, and sorts the pairs by expert. The host never learns either."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from firstword.serving.backends.torch.kernels import SMALLEST_SCALE, ExpertGroups
from firstword.serving.models.blocks import Experts

_PAIRS_AT_ONCE = 1024
_SMALLEST_SUM = tl.constexpr(SMALLEST_SCALE)
_LOWEST = tl.constexpr(-1e30)  # The merit of NaN. It must beat an expert that cannot be picked.


def route(
    logits: Tensor,
    block: Experts,
    selection_bias: Tensor | None,
    expert_scales: Tensor | None,
    slots: Tensor,
) -> tuple[Tensor, Tensor]:
    router, weights = block.router, logits.new_empty(len(logits), block.active)
    experts = torch.empty_like(weights, dtype=torch.int32)
    _route[(len(logits),)](
        logits, selection_bias, expert_scales, slots, experts, weights, float(router.scale),
        SOFTMAX=router.scoring == "softmax",
        NORMALIZES=router.normalizes,
        GROUPS=router.groups,
        PADDED_GROUPS=triton.next_power_of_2(router.groups),
        CHOSEN_GROUPS=router.chosen_groups,
        MEMBERS=block.count // router.groups,
        PADDED_MEMBERS=triton.next_power_of_2(block.count // router.groups),
        ACTIVE=block.active,
        PADDED_ACTIVE=triton.next_power_of_2(block.active),
        num_warps=1,
    )  # fmt: skip
    return experts, weights


def sort_by_expert(experts: Tensor, count: int) -> ExpertGroups:
    groups = ExpertGroups(experts.new_empty(experts.numel()), experts.new_empty(count, 2))
    _sort_by_expert[(count,)](experts, *groups, experts.numel(), _PAIRS_AT_ONCE)
    return groups


@triton.jit
def _route(
    logits: tl.tensor,
    selection_bias: tl.tensor,
    expert_scales: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    SOFTMAX: tl.constexpr,
    NORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    ACTIVE: tl.constexpr,
    PADDED_ACTIVE: tl.constexpr,
) -> None:
    """For one token. Each group of experts is a row."""
    COUNT: tl.constexpr = GROUPS * MEMBERS
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_MEMBERS)[None, :]
    real = (groups < GROUPS) & (members < MEMBERS)
    numbers = tl.where(real, groups * MEMBERS + members, COUNT)
    scores = tl.load(logits + token * COUNT + numbers, real, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merits = scores
    if selection_bias is not None:
        merits += tl.load(selection_bias + numbers, real, 0.0)
    merits = tl.where(real, tl.where(merits > _LOWEST, merits, _LOWEST), -float("inf"))

    if CHOSEN_GROUPS < GROUPS:
        sums = tl.max(merits, 1)
        if MEMBERS > 1:
            sums += tl.max(tl.where(members == tl.argmax(merits, 1)[:, None], _LOWEST, merits), 1)
        earlier = tl.arange(0, PADDED_GROUPS)[None, :] < groups
        ahead = (sums[None, :] > sums[:, None]) | ((sums[None, :] == sums[:, None]) & earlier)
        chosen = tl.sum(ahead.to(tl.int32), 1)[:, None] < CHOSEN_GROUPS
        merits = tl.where(chosen, merits, -float("inf"))

    ranks = tl.arange(0, PADDED_ACTIVE)
    picks, shares = tl.zeros([PADDED_ACTIVE], tl.int32), tl.zeros([PADDED_ACTIVE], tl.float32)
    for rank in range(ACTIVE):
        pick = tl.min(tl.where(merits == tl.max(merits), numbers, COUNT))
        picks = tl.where(ranks == rank, pick, picks)
        shares = tl.where(ranks == rank, tl.sum(tl.where(numbers == pick, scores, 0.0)), shares)
        merits = tl.where(numbers == pick, -float("inf"), merits)
    if NORMALIZES:
        shares /= tl.maximum(tl.sum(shares), _SMALLEST_SUM)
    if expert_scales is not None:
        shares *= tl.load(expert_scales + picks)
    picks = tl.where(tl.load(slots + token) >= 0, picks, COUNT)
    tl.store(experts + token * ACTIVE + ranks, picks, ranks < ACTIVE)
    tl.store(weights + token * ACTIVE + ranks, shares * scale, ranks < ACTIVE)


@triton.jit(do_not_specialize=["count"])
def _sort_by_expert(
    experts: tl.tensor, pairs: tl.tensor, spans: tl.tensor, count: tl.tensor, AT_ONCE: tl.constexpr
) -> None:
    """A counting sort. An expert's program counts the pairs of lower ones, and lists its own."""
    expert, start = tl.program_id(0), 0
    for first in range(0, count, AT_ONCE):
        some = first + tl.arange(0, AT_ONCE)
        start += tl.sum((tl.load(experts + some, some < count, expert) < expert).to(tl.int32))
    end = start
    for first in range(0, count, AT_ONCE):
        some = first + tl.arange(0, AT_ONCE)
        own = tl.load(experts + some, some < count, -1) == expert
        tl.store(pairs + end + tl.cumsum(own.to(tl.int32), 0) - 1, some, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(spans + 2 * expert, start)
    tl.store(spans + 2 * expert + 1, end)
