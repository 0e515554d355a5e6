"""Sorting pairs by expert into tiles, and finding a tile's pairs."""

import triton
import triton.language as tl

from samebits.ops.kernels.launch import begin


@triton.jit
def _first_tile(expert: tl.tensor, pairs_before: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """Leaves room for a partly filled tile of every earlier expert that can have one, so needs no prefix sum."""
    return pairs_before // BM + tl.minimum(expert, pairs_before)


@triton.jit(do_not_specialize=["pairs", "tiles"])
def sort_pairs(
    ids: tl.tensor,
    order: tl.tensor,
    work: tl.tensor,
    pairs: tl.tensor,
    tiles: tl.tensor,
    BM: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """One program for each expert sorts its pairs and lists its tiles."""
    begin()
    expert = tl.program_id(0)
    lanes = tl.arange(0, SCAN)
    lower = tl.zeros((SCAN,), tl.int32)
    for first in range(0, pairs, SCAN):
        lower += tl.load(ids + first + lanes, mask=first + lanes < pairs, other=expert) < expert
    before = tl.sum(lower)
    start = _first_tile(expert, before, BM)
    found = 0
    for first in range(0, pairs, SCAN):
        mine = (tl.load(ids + first + lanes, mask=first + lanes < pairs, other=-1) == expert).to(tl.int32)
        rank = found + tl.cumsum(mine, 0) - 1
        tl.store(order + before + rank, first + lanes, mask=mine != 0)
        found += tl.sum(mine)
    stop = tl.where(expert == tl.num_programs(0) - 1, tiles, _first_tile(expert + 1, before + found, BM))
    for first in range(start, stop, 128):
        tile = first + tl.arange(0, 128)
        tl.store(work + tile * 4, expert, mask=tile < stop)
        tl.store(work + tile * 4 + 1, found - (tile - start) * BM, mask=tile < stop)
        tl.store(work + tile * 4 + 2, before + (tile - start) * BM, mask=tile < stop)
        tl.store(work + tile * 4 + 3, (tile - start) * BM, mask=tile < stop)


@triton.jit
def tile_pairs(
    tile: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    work: tl.tensor,
    rows: tl.tensor,
    SLOTS: tl.constexpr,
    BM: tl.constexpr,
) -> tl.tuple:
    """A tile's expert, which is -1 if it has nothing to do; its pairs, then -1; and their sorted places."""
    lanes, slots = tl.arange(0, BM), tl.arange(0, triton.next_power_of_2(SLOTS))
    return pairs_at(tile, ids, order, work, rows, lanes, slots, SLOTS)


@triton.jit
def same_expert(
    tile: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    lanes: tl.tensor,
    slots: tl.tensor,
    SLOTS: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> tl.tuple:
    """The expert of pair `tile`, and for each row its pair with that expert or -1. If `EARLY`, L1 may be stale."""
    expert, pair = tl.load(ids + tile, volatile=EARLY), lanes[:, None] * SLOTS + slots[None, :]
    chosen = (
        tl.load(ids + pair, mask=(lanes[:, None] < rows) & (slots[None, :] < SLOTS), other=-2, volatile=EARLY) == expert
    )
    return expert, tl.max(tl.where(chosen, pair, -1), 1)


@triton.jit
def pairs_at(
    tile: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    work: tl.tensor,
    rows: tl.tensor,
    lanes: tl.tensor,
    slots: tl.tensor,
    SLOTS: tl.constexpr,
) -> tl.tuple:
    if work is None:
        # There is a tile for each pair, and none moves. The first pair of an expert does the work of all its pairs.
        expert, pairs = same_expert(tile, ids, rows, lanes, slots, SLOTS)
        return tl.where(tl.min(tl.where(pairs < 0, tile, pairs), 0) == tile, expert, -1), pairs, pairs
    else:
        expert, count, first = tl.load(work + tile * 4), tl.load(work + tile * 4 + 1), tl.load(work + tile * 4 + 2)
        return (
            tl.where(count > 0, expert, -1),
            tl.load(order + first + lanes, mask=lanes < count, other=-1),
            first + lanes,
        )
