"""Paged attention over the tiles of `tiling.py`: prefills, decodes and drafts in one launch.

A program takes one tile and one KV head. Its rows are every pair of a token and a query head of
that group, so the group reads its keys once. The softmax is online, and in base 2.
"""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from firstword.serving.backends.torch.batch import Batch
from firstword.serving.backends.torch.kernels import TooLarge
from firstword.serving.backends.torch.tiling import MOST_PARTS, Tile, Tiling
from firstword.serving.models.architecture import Architecture

_LEAST_SIDE = 16  # tl.dot takes no smaller matrix.
_MOST_SUMS = 128 * 128  # The accumulators that fit in a program's registers.
_MOST_FLOAT32_SCORES = 64 * 32  # float32 has no tensor cores, so these need registers too.
# Rows, keys, warps and stages. Keys are found through the page table, so it takes five stages to
# keep two loads in flight. The last shape fits where no other does: heads of 256 in float32.
_SHAPES = [
    (16, 64, 4, 3),
    (16, 64, 4, 5),
    (64, 64, 4, 3),
    (64, 32, 4, 2),
    (128, 64, 8, 5),
    (128, 128, 8, 3),
    (16, 16, 4, 1),
]
_NO_WINDOW = 1 << 30
_TILE_FIELDS = tl.constexpr(len(Tile._fields))
_LOWEST = tl.constexpr(-1e30)  # Minus infinity would give NaN in a row that has seen no key yet.


def tilings(model: Architecture, dtype: torch.dtype, device: torch.device) -> Sequence[Tiling]:
    def tiling(rows: int, keys: int, warps: int, stages: int, processors: int) -> Tiling:
        tokens = max(1, rows * model.kv_heads // model.heads)
        parts = triton.cdiv(processors * (4 if rows < 64 else 2), model.kv_heads)
        return Tiling(tokens=tokens, parts=parts, keys=keys, warps=warps, stages=stages)

    if device.type == "cpu":  # Triton's interpreter, whose timings would mean nothing.
        return [tiling(*_SHAPES[2], processors=4)]
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return [
        tiling(rows, keys, warps, stages, processors)
        for rows, keys, warps, stages in _SHAPES
        if rows * _side(model.head_size) <= _MOST_SUMS
        and (dtype != torch.float32 or rows * keys <= _MOST_FLOAT32_SCORES)
    ]


def attend(
    queries: Tensor, pages: Tensor, batch: Batch, scale: float, window: int | None
) -> Tensor:
    _, _, kv_heads, page_tokens, head_size = pages.shape
    heads, tiling = queries.shape[1], batch.tiling
    attended = torch.empty_like(queries)
    partial = queries.new_empty(tiling.parts, tiling.tokens, heads, head_size, dtype=torch.float32)
    log_masses = partial.new_empty(partial.shape[:3])
    shape = {
        "HEADS": heads,
        "HEAD_SIZE": head_size,
        "PADDED_HEAD": _side(head_size),
        "TILE_TOKENS": tiling.tokens,
    }
    try:
        _attend[(len(batch.tiles) * kv_heads,)](
            queries, pages, batch.page_table, batch.tiles, attended, partial, log_masses,
            scale * math.log2(math.e), min(window or _NO_WINDOW, _NO_WINDOW),
            KV_HEADS=kv_heads,
            PAGE_TOKENS=page_tokens,
            ROWS=_side(tiling.tokens * heads // kv_heads),
            KEYS=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **shape,
        )  # fmt: skip
    except triton.OutOfResources as error:
        raise TooLarge from error
    _merge[tiling.parts, heads](
        batch.tiles, partial, log_masses, attended, MOST_PARTS=MOST_PARTS, **shape
    )
    return attended


def _side(size: int) -> int:
    return max(_LEAST_SIDE, int(triton.next_power_of_2(size)))


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: tl.tensor,
    pages: tl.tensor,
    page_table: tl.tensor,
    tiles: tl.tensor,
    attended: tl.tensor,
    partial: tl.tensor,
    log_masses: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    first_row, count, position, first_page, part, parts = _read_tile(tiles, tile)
    if count == 0:
        return
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tokens, heads = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    columns = tl.arange(0, PADDED_HEAD)[None, :]
    real = (tokens < count)[:, None] & (columns < HEAD_SIZE)
    places = ((first_row.to(tl.int64) + tokens) * HEADS + heads)[:, None] * HEAD_SIZE + columns
    query = tl.load(queries + places, real, 0.0)

    oldest = tl.maximum(position + 1 - window, 0) // KEYS * KEYS
    share = tl.cdiv(position + count - oldest, parts * KEYS) * KEYS
    start = oldest + part * share
    end = tl.minimum(start + share, position + count)

    best = tl.full([ROWS], _LOWEST, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, PADDED_HEAD], tl.float32)
    for first in range(start, end, KEYS):
        seen = first + tl.arange(0, KEYS)
        page = tl.load(page_table + first_page + seen // PAGE_TOKENS, seen < end, 0).to(tl.int64)
        slots = (page * 2 * KV_HEADS + kv_head) * PAGE_TOKENS + seen % PAGE_TOKENS
        stored = pages + slots[:, None] * HEAD_SIZE + columns
        # The rest of a partial page may hold anything, and zero times NaN is NaN.
        written = (seen < end)[:, None] & (columns < HEAD_SIZE)
        keys = tl.load(stored, written, 0.0)
        values = tl.load(stored + KV_HEADS * PAGE_TOKENS * HEAD_SIZE, written, 0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        distances = (position + tokens)[:, None] - seen[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        rescale, weights = tl.exp2(best - new_best), tl.exp2(scores - new_best[:, None])
        total *= rescale[:, None]
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
        mass = mass * rescale + tl.sum(weights, 1)
        best = new_best

    mass = tl.maximum(mass, 1e-30)  # A window can leave a part without keys.
    total /= mass[:, None]
    if parts == 1:
        tl.store(attended + places, total, real)
    else:
        rows = (tile * TILE_TOKENS + tokens) * HEADS + heads
        tl.store(partial + rows[:, None] * HEAD_SIZE + columns, total, real)
        tl.store(log_masses + rows, best + tl.log2(mass), tokens < count)


@triton.jit
def _merge(
    tiles: tl.tensor,
    partial: tl.tensor,
    log_masses: tl.tensor,
    attended: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    MOST_PARTS: tl.constexpr,
) -> None:
    """Output = sum(mass * partial) / sum(mass) over a tile's parts. Each merges some tokens."""
    tile, head = tl.program_id(0), tl.program_id(1)
    first_row, count, _, _, part, parts = _read_tile(tiles, tile)
    if parts <= 1:
        return
    siblings, columns = tl.arange(0, MOST_PARTS), tl.arange(0, PADDED_HEAD)
    real = (siblings < parts)[:, None] & (columns < HEAD_SIZE)[None, :]
    for token in range(part, count, parts):
        rows = ((tile - part + siblings) * TILE_TOKENS + token) * HEADS + head
        logs = tl.load(log_masses + rows, siblings < parts, -float("inf"))
        masses = tl.exp2(logs - tl.max(logs, 0))
        results = tl.load(partial + rows[:, None] * HEAD_SIZE + columns[None, :], real, 0.0)
        mean = tl.sum(results * masses[:, None], 0) / tl.sum(masses, 0)
        place = ((first_row.to(tl.int64) + token) * HEADS + head) * HEAD_SIZE
        tl.store(attended + place + columns, mean, columns < HEAD_SIZE)


@triton.jit
def _read_tile(tiles: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    at = tiles + index * _TILE_FIELDS
    return (
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
    )
