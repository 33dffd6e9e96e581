"""Applies the heads' norms and RoPE, and writes keys and values to their pages."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from firstword.serving.backends.torch.kernels import HeadNorms
from firstword.serving.backends.torch.rope import RopeAngles
from firstword.serving.backends.torch.tiling import PAGE_TOKENS

_NUMBERS = 1024  # That one program takes, in whole heads.


def rope_and_store(
    heads: Tensor,
    rope: RopeAngles,
    norms: HeadNorms,
    epsilon: float,
    pages: Tensor | None,
    slots: Tensor,
) -> Tensor:
    (tokens, count, size), (kinds, kv_heads) = heads.shape, (0, 0)
    if pages is not None:
        kinds, kv_heads = pages.shape[1:3]
    queries = heads.new_empty(tokens, count - kinds * kv_heads, size)
    padded = triton.next_power_of_2(size)
    at_once = max(1, _NUMBERS // padded)
    _rope_and_store[tokens, triton.cdiv(count, at_once)](
        heads, rope.cosines, rope.sines, rope.query_scales, norms.gains, slots, queries, pages,
        epsilon,
        HEADS=count,
        QUERIES=queries.shape[1],
        KEYS=kv_heads,
        AT_ONCE=at_once,
        SIZE=size,
        PADDED=padded,
        PAIRS=rope.pairs,
        VALUE_NORM=norms.values,
        PAGE_TOKENS=PAGE_TOKENS,
        num_warps=2,
    )  # fmt: skip
    return queries


@triton.jit
def _rope_and_store(
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_scales: tl.tensor,
    gains: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    pages: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
) -> None:
    """For a few heads of one token, each a query, a key or a value."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    partners = (columns + PAIRS) % (2 * PAIRS)
    is_query, is_value, inside = head < QUERIES, head >= QUERIES + KEYS, columns < SIZE
    real, rotates = inside & (head < HEADS), inside & (head < QUERIES + KEYS)

    source = heads + (token * HEADS + head) * SIZE
    plain = tl.load(source + columns, real, 0.0).to(tl.float32)
    own, other = plain, tl.load(source + partners, rotates, 0.0).to(tl.float32)
    norm = tl.rsqrt(tl.sum(plain * plain, 1) / SIZE + epsilon)[:, None]
    if gains is not None:
        first = gains + tl.where(is_query, 0, SIZE)
        own = own * norm * tl.load(first + columns, rotates, 0.0)
        other = other * norm * tl.load(first + partners, rotates, 0.0)
    if VALUE_NORM:
        plain = plain * norm
    rotated = own * tl.load(cosines + token * SIZE + columns, inside, 0.0)
    rotated += other * tl.load(sines + token * SIZE + columns, inside, 0.0)

    if pages is not None:
        slot = tl.load(slots + token).to(tl.int64)
        if slot >= 0:
            stored = slot // PAGE_TOKENS * (HEADS - QUERIES) + head - QUERIES
            place = pages + (stored * PAGE_TOKENS + slot % PAGE_TOKENS) * SIZE + columns
            tl.store(place, tl.where(is_value, plain, rotated), real & (head >= QUERIES))
    if query_scales is not None:
        rotated *= tl.load(query_scales + token)
    tl.store(queries + (token * QUERIES + head) * SIZE + columns, rotated, inside & is_query)
