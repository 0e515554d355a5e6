"""Block index scores. A maximum has no order, so rows and blocks can be tiled freely."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.formats import Packed, Rows
from samebits.ops.kernels.formats import stored
from samebits.ops.kernels.launch import Source, begin, cdiv, chip, half_precision, launch, power_of_2
from samebits.ops.kernels.paged import (
    Places,
    check_key_tile,
    count_query_tiles,
    key_source,
    key_tile,
    places,
    prefetch_keys,
    query_tile,
    slot_of,
)
from samebits.ops.paging import Paging


class Tiles(NamedTuple):
    rows: int  # (token, head) pairs
    warps: int
    stages: int
    waves: int  # programs for each core, which sets how many blocks each takes


# Prefill has no pipeline, so that three programs fit on a core and hide one another's maxima.
DECODE, PREFILL = Tiles(16, 4, 2, 12), Tiles(128, 4, 1, 16)


def block_scores(positions: Tensor, q: Rows, k: Rows, paging: Paging, block: int, local: int) -> tuple[Tensor, Tensor]:
    (rows, heads, width), blocks = q.shape, cdiv(paging.longest, block)
    check_key_tile(paging, block, width)
    if isinstance(q, Packed):
        # FP8 products differ between the narrow and the wide tensor-core instruction, so decode takes wide tiles too.
        tiles = DECODE._replace(rows=64) if paging.one_row_each else PREFILL._replace(stages=3)
        queries, keys = stored(q).data, stored(k).data
    else:
        assert isinstance(k, Tensor)
        tiles = DECODE if paging.one_row_each else PREFILL
        queries, keys = half_precision(q), k
    height = max(tiles.rows, power_of_2(heads))
    scores = queries.new_empty(rows, heads, cdiv(blocks, 16) * 16, dtype=torch.float32)
    lengths = torch.empty_like(positions)
    query_tiles = count_query_tiles(paging, range(rows), height // heads)
    share = max(1, min(blocks, cdiv(query_tiles * blocks, tiles.waves * chip().cores)))
    early = keys if paging.one_row_each and chip().hopper else None
    launch(
        _block_scores,
        (query_tiles, cdiv(blocks, share)),
        *(queries, key_source(keys, block), early, keys.shape[1], scores, lengths, places(paging)),
        *(len(paging.table), rows, share, scores.shape[2]),
        LOCAL=local,
        BLOCK=block,
        HEADS=heads,
        WIDTH=width,
        ROWS=height,
        warps=tiles.warps,
        stages=tiles.stages,
    )
    return scores[..., :blocks], lengths


@triton.jit(do_not_specialize=["sequences", "all_rows", "share", "slots"])
def _block_scores(
    q: tl.tensor,
    k: "Source",
    early: tl.tensor,
    slots: tl.tensor,
    scores: tl.tensor,
    lengths: tl.tensor,
    at: Places,
    sequences: tl.tensor,
    all_rows: tl.tensor,
    share: tl.tensor,
    stride: tl.tensor,
    LOCAL: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tile, start = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1) * share
    if early is not None:
        prefetch_keys(early, slots, at, tile, start * BLOCK, BLOCK, WIDTH)
    begin()
    if early is None:
        sequence, first, stop = query_tile(at, tile, sequences, 0, all_rows, ROWS // HEADS)
    else:
        sequence, first, stop = tile, tile, tile + 1
    if first >= stop:
        return
    ahead = slot_of(at, sequence, start * BLOCK)
    lanes = tl.arange(0, ROWS)
    live = first + lanes // HEADS < stop
    earliest = tl.load(at.positions + first)
    positions = earliest + lanes // HEADS
    seen = positions // BLOCK + 1
    end = tl.minimum(start + share, (earliest + stop - first - 1) // BLOCK + 1)
    if start >= end:
        return
    if start == 0:
        tl.store(lengths + first + lanes // HEADS, seen, mask=live & (lanes % HEADS == 0))
    source = first.to(tl.int64) * HEADS + lanes
    queries = tl.load(q + source[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], mask=live[:, None], other=0.0)
    if WIDTH < 32 and queries.dtype.is_fp8():  # too narrow for an FP8 product
        queries = queries.to(tl.float16)
    for block in range(start, end):
        keys = key_tile(k, ahead, None, BLOCK, queries.dtype)
        ahead = slot_of(at, sequence, tl.minimum(block + 1, end - 1) * BLOCK)
        products = tl.dot(queries, keys.to(queries.dtype).T)
        # Only a query's own block holds keys that it does not see, and a local block's score is replaced.
        if LOCAL == 0:
            visible = block * BLOCK + tl.arange(0, BLOCK)[None, :] <= positions[:, None]
            products = tl.where(visible, products, -float("inf"))
        best = tl.where(block >= seen - LOCAL, float("inf"), tl.max(products, 1))
        tl.store(scores + source * stride + block, best, mask=live)
