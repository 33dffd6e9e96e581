"""Paged attention over the tiles of `tiling.py`: prefills, decodes and drafts in one launch.

A program takes one tile, and as many of one KV head's query heads as its registers hold. Its rows
are every pair of a token and such a head, so they read their keys once. The softmax is online, and
in base 2. A latent's value is the end of its key and is read once too: a head of 576 is multiplied
as 64 and 512, where padding would make it 1,024.
"""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from firstword.serving.backends.torch.batch import TilePlan
from firstword.serving.backends.torch.kernels import TooLarge
from firstword.serving.backends.torch.tiling import MOST_PARTS, Heads, Tile, Tiling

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
_WIDE_SHAPES = [(32, 32, 8, 5), (32, 32, 8, 2), (16, 32, 4, 2), (16, 16, 4, 1)]  # Heads over 256.
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_WINDOW = 1 << 30
_TILE_FIELDS = tl.constexpr(len(Tile._fields))
_LOWEST = tl.constexpr(-1e30)  # Minus infinity would give NaN in a row that has seen no key yet.


def tilings(heads: Heads, dtype: torch.dtype, device: torch.device) -> Sequence[Tiling]:
    def tiling(rows: int, keys: int, warps: int, stages: int, processors: int) -> Tiling:
        group = heads.queries // heads.kv
        together = min(group, rows)
        programs = heads.kv * triton.cdiv(group, together)
        return Tiling(
            tokens=rows // together,
            heads=together,
            parts=triton.cdiv(processors * (4 if rows < 64 else 2), programs),
            keys=keys,
            warps=warps,
            stages=stages,
        )

    wide = heads.value_size > 256
    if device.type == "cpu":  # Triton's interpreter, whose timings would mean nothing.
        return [tiling(*_WIDE_SHAPES[0] if wide else _SHAPES[2], processors=4)]
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return [
        tiling(rows, keys, warps, stages, processors)
        for rows, keys, warps, stages in (_WIDE_SHAPES if wide else _SHAPES)
        if rows * _side(heads.value_size) <= _MOST_SUMS
        and (dtype != torch.float32 or rows * keys <= _MOST_FLOAT32_SCORES)
    ]


def attend(
    queries: Tensor,
    pages: Tensor,
    page_table: Tensor,
    plan: TilePlan,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    heads, tiling, tiles = plan
    attended = queries.new_empty(len(queries), heads.queries, heads.value_size)
    partial = queries.new_empty(
        tiling.parts, tiling.tokens, *attended.shape[1:], dtype=torch.float32
    )
    log_masses = partial.new_empty(partial.shape[:3])
    programs = heads.kv * triton.cdiv(heads.queries // heads.kv, tiling.heads)
    shape = {
        "HEADS": heads.queries,
        "VALUE_SIZE": heads.value_size,
        "PADDED_VALUE": _side(heads.value_size),
        "TILE_TOKENS": tiling.tokens,
    }
    try:
        _attend[(len(tiles) * programs,)](
            queries, pages, page_table, tiles, sinks, attended, partial, log_masses,
            scale * math.log2(math.e), min(window or _NO_WINDOW, _NO_WINDOW),
            KV_HEADS=heads.kv,
            TOGETHER=tiling.heads,
            KINDS=pages.shape[1],
            KEY_SIZE=heads.size,
            PADDED_LEAD=_side(heads.size - heads.value_size),
            PAGE_TOKENS=pages.shape[3],
            TABLE_STRIDE=page_table.stride(0),
            ROWS=_side(tiling.tokens * tiling.heads),
            KEYS=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **shape,
        )  # fmt: skip
    except triton.OutOfResources as error:
        raise TooLarge from error
    _merge[tiling.parts, heads.queries](
        tiles, partial, log_masses, attended,
        MOST_PARTS=MOST_PARTS,
        num_warps=8 if heads.value_size > 256 else 4,
        **shape,
    )  # fmt: skip
    return attended


def _side(size: int) -> int:
    return max(_LEAST_SIDE, int(triton.next_power_of_2(size)))


@triton.jit(do_not_specialize=["page_table", "window"])
def _attend(
    queries: tl.tensor,
    pages: tl.tensor,
    page_table: tl.tensor,
    tiles: tl.tensor,
    sinks: tl.tensor,
    attended: tl.tensor,
    partial: tl.tensor,
    log_masses: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    TOGETHER: tl.constexpr,
    KINDS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_LEAD: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SHARERS: tl.constexpr = (GROUP + TOGETHER - 1) // TOGETHER  # The programs of one KV head.
    LEAD: tl.constexpr = KEY_SIZE - VALUE_SIZE  # The start of a key, which is in no value.
    program = tl.program_id(0)
    tile, kv_head = program // (KV_HEADS * SHARERS), program // SHARERS % KV_HEADS
    first_row, count, position, first_page, part, parts = _read_tile(tiles, tile)
    if count == 0:
        return
    tokens = tl.arange(0, ROWS) // TOGETHER
    members = program % SHARERS * TOGETHER + tl.arange(0, ROWS) % TOGETHER
    heads, live = kv_head * GROUP + members, (tokens < count) & (members < GROUP)
    columns, leads = tl.arange(0, PADDED_VALUE)[None, :], tl.arange(0, PADDED_LEAD)[None, :]
    real = live[:, None] & (columns < VALUE_SIZE)
    places = ((first_row.to(tl.int64) + tokens) * HEADS + heads)[:, None]
    query = tl.load(queries + places * KEY_SIZE + LEAD + columns, real, 0.0)
    if LEAD > 0:
        query_lead = tl.load(
            queries + places * KEY_SIZE + leads, live[:, None] & (leads < LEAD), 0.0
        )

    oldest = tl.maximum(position + 1 - window, 0)  # Earlier keys may have no page.
    share = tl.cdiv(position + count - oldest, parts * KEYS) * KEYS
    start = oldest + part * share
    end = tl.minimum(start + share, position + count)

    best = tl.full([ROWS], _LOWEST, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # The first part starts as if it had seen one key, with a value of zero.
        best = tl.where(part == 0, tl.load(sinks + heads, live, 0.0) * _LOG2_E, best)
        mass = tl.where(part == 0, 1.0, mass)
    total = tl.zeros([ROWS, PADDED_VALUE], tl.float32)
    for first in range(start, end, KEYS):
        seen = first + tl.arange(0, KEYS)
        entries = page_table + (first_page + seen // PAGE_TOKENS) * TABLE_STRIDE
        page = tl.load(entries, seen < end, 0).to(tl.int64)
        slots = (page * KINDS * KV_HEADS + kv_head) * PAGE_TOKENS + seen % PAGE_TOKENS
        stored = pages + slots[:, None] * KEY_SIZE
        # The rest of a partial page may hold anything, and zero times NaN is NaN.
        written = (seen < end)[:, None] & (columns < VALUE_SIZE)
        keys = tl.load(stored + LEAD + columns, written, 0.0)
        values = keys
        if KINDS == 2:
            values = tl.load(stored + KV_HEADS * PAGE_TOKENS * KEY_SIZE + columns, written, 0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if LEAD > 0:
            key_leads = tl.load(stored + leads, (seen < end)[:, None] & (leads < LEAD), 0.0)
            scores = tl.dot(query_lead, tl.trans(key_leads), scores, input_precision="ieee")
        scores *= scale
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
        tl.store(attended + places * VALUE_SIZE + columns, total, real)
    else:
        rows = (tile * TILE_TOKENS + tokens) * HEADS + heads
        tl.store(partial + rows[:, None] * VALUE_SIZE + columns, total, real)
        tl.store(log_masses + rows, best + tl.log2(mass), live)


@triton.jit
def _merge(
    tiles: tl.tensor,
    partial: tl.tensor,
    log_masses: tl.tensor,
    attended: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    MOST_PARTS: tl.constexpr,
) -> None:
    """Output = sum(mass * partial) / sum(mass) over a tile's parts. Each merges some tokens."""
    tile, head = tl.program_id(0), tl.program_id(1)
    first_row, count, _, _, part, parts = _read_tile(tiles, tile)
    if parts <= 1:
        return
    siblings, columns = tl.arange(0, MOST_PARTS), tl.arange(0, PADDED_VALUE)
    real = (siblings < parts)[:, None] & (columns < VALUE_SIZE)[None, :]
    for token in range(part, count, parts):
        rows = ((tile - part + siblings) * TILE_TOKENS + token) * HEADS + head
        logs = tl.load(log_masses + rows, siblings < parts, -float("inf"))
        masses = tl.exp2(logs - tl.max(logs, 0))
        results = tl.load(partial + rows[:, None] * VALUE_SIZE + columns[None, :], real, 0.0)
        mean = tl.sum(results * masses[:, None], 0) / tl.sum(masses, 0)
        place = ((first_row.to(tl.int64) + token) * HEADS + head) * VALUE_SIZE
        tl.store(attended + place + columns, mean, columns < VALUE_SIZE)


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
