"""Applies the QK norm and RoPE, and writes keys and values to their pages."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from firstword.serving.backends.torch.kernels import RopeAngles


def rope_and_store(
    projected: Tensor,
    rope: RopeAngles,
    head_gains: Tensor | None,
    epsilon: float,
    pages: Tensor,
    slots: Tensor,
) -> Tensor:
    _, _, kv_heads, page_tokens, head_size = pages.shape
    tokens, heads = len(projected), projected.shape[1] // head_size - 2 * kv_heads
    queries = projected.new_empty(tokens, heads, head_size)
    _rope_and_store[tokens, kv_heads](
        projected, rope.cosines, rope.sines, head_gains, slots, queries, pages, epsilon,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        PADDED_GROUP=triton.next_power_of_2(heads // kv_heads + 1),
        HEAD_SIZE=head_size,
        PADDED_HEAD=triton.next_power_of_2(head_size),
        PAIRS=rope.pairs,
        PAGE_TOKENS=page_tokens,
        num_warps=2,
    )  # fmt: skip
    return queries


@triton.jit
def _rope_and_store(
    projected: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    head_gains: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    pages: tl.tensor,
    epsilon: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
) -> None:
    """For one token and one KV head. Its rows are the group's queries, and then the key."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members, columns = tl.arange(0, PADDED_GROUP)[:, None], tl.arange(0, PADDED_HEAD)[None, :]
    partners = (columns + PAIRS) % (2 * PAIRS)
    inside, is_key = columns < HEAD_SIZE, members == GROUP
    heads = tl.where(is_key, KV_HEADS * GROUP + kv_head, kv_head * GROUP + members)

    source = projected + token * KV_HEADS * (GROUP + 2) * HEAD_SIZE
    real = inside & (members <= GROUP)
    own = tl.load(source + heads * HEAD_SIZE + columns, real, 0.0).to(tl.float32)
    other = tl.load(source + heads * HEAD_SIZE + partners, real, 0.0).to(tl.float32)
    if head_gains is not None:
        gains = head_gains + tl.where(is_key, HEAD_SIZE, 0)
        scale = tl.rsqrt(tl.sum(own * own, 1) / HEAD_SIZE + epsilon)[:, None]
        own *= scale * tl.load(gains + columns, real, 0.0)
        other *= scale * tl.load(gains + partners, real, 0.0)
    angles = token * HEAD_SIZE + columns
    rotated = own * tl.load(cosines + angles, inside, 0.0)
    rotated += other * tl.load(sines + angles, inside, 0.0)
    query = (token * KV_HEADS * GROUP + heads) * HEAD_SIZE
    tl.store(queries + query + columns, rotated, inside & (members < GROUP))

    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        head = slot // PAGE_TOKENS * 2 * KV_HEADS + kv_head
        key = pages + (head * PAGE_TOKENS + slot % PAGE_TOKENS) * HEAD_SIZE + columns
        tl.store(tl.broadcast_to(key, PADDED_GROUP, PADDED_HEAD), rotated, inside & is_key)
        value = tl.load(source + (KV_HEADS * (GROUP + 1) + kv_head) * HEAD_SIZE + columns, inside)
        tl.store(key + KV_HEADS * PAGE_TOKENS * HEAD_SIZE, value, inside)
