"""Block-sparse attention. There is a partial for each *entry*: one block picked by one query for one KV head.

An entry is known by its *reach*, the cache row of the last key that it sees. Prefill sorts entries by reach, so that a
block is read once for many queries. Decode gives each entry a program. Both compute the same partials.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.formats import Rows
from samebits.ops.kernels import block_hopper
from samebits.ops.kernels.block_hopper import UNUSED
from samebits.ops.kernels.formats import Stored, stored
from samebits.ops.kernels.launch import aligned, begin, cdiv, chip, half_precision, launch, power_of_2, program
from samebits.ops.kernels.paged import Places, check_key_tile, key_tile, places, slot_of
from samebits.ops.kernels.partials import LN_2, absorb, empty, finish, merge, score_scale, scratch
from samebits.ops.paging import Paging

SHARE = 128  # sorted entries for each program
FEW_ROWS = 64  # up to here, sorting costs more than it saves


def attention(q: Tensor, k: Rows, v: Rows, picks: Tensor, paging: Paging, block: int, lse: Tensor | None) -> Tensor:
    q, picks = half_precision(q), aligned(picks)
    group, width, count = q.shape[1] // len(k), q.shape[2], picks.shape[2]
    check_key_tile(paging, block, width)
    out = torch.empty_like(q)
    partials, sums = scratch(q, count)
    shapes = {"HEADS": len(k), "COUNT": count, "BLOCK": block, "GROUP": group}
    few, plain = paging.one_row_each or len(q) <= FEW_ROWS, isinstance(k, Tensor) and isinstance(v, Tensor)
    hopper = not few and chip().wgmma and block == width == 128 and group <= 64 and plain
    for low in range(0, len(q), len(partials)):
        rows = slice(low, low + len(partials))
        entries = picks[rows].numel()
        operands = (q[rows], stored(k), stored(v), partials, sums, score_scale(width))
        where = (picks, places(paging), low, k.shape[1])
        if few:
            launch(_attend_one, (entries,), *operands, *where, **shapes, WIDTH=width, ROWS=max(16, power_of_2(group)))
        else:
            reaches = picks.new_empty(entries)
            launch(_list_reaches, (cdiv(entries, 512),), reaches, sums, entries, *where, **shapes, LANES=512)
            work, options = (*operands, *reaches.sort(), entries), {"COUNT": count, "SHARE": SHARE, "GROUP": group}
            if hopper:
                launch(block_hopper.attend, (cdiv(entries, SHARE),), *work, **options)
            else:
                height = max(64, power_of_2(group))
                launch(_attend_sorted, (cdiv(entries, SHARE),), *work, **options, BLOCK=block, WIDTH=width, ROWS=height)
        merge(partials, sums, out[rows], group, None if lse is None else lse[rows], hopper)
    if lse is not None:
        lse.mul_(LN_2)
    return out


@triton.jit
def _reach(
    entry: tl.tensor,
    picks: tl.tensor,
    at: Places,
    low: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    row = low + entry // (HEADS * COUNT)
    pick = tl.load(picks + low.to(tl.int64) * (HEADS * COUNT) + entry)
    last = tl.minimum(tl.maximum(pick, 0) * BLOCK + BLOCK - 1, tl.load(at.positions + row))
    reach = entry // COUNT % HEADS * slots + slot_of(at, tl.load(at.sequences + row), last)
    return tl.where(pick < 0, UNUSED, reach)


@triton.jit(do_not_specialize=["entries", "low"])
def _list_reaches(
    reaches: tl.tensor,
    sums: tl.tensor,
    entries: tl.tensor,
    picks: tl.tensor,
    at: Places,
    low: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    begin()
    entry = tl.program_id(0) * LANES + tl.arange(0, LANES)
    reach = _reach(tl.minimum(entry, entries - 1), picks, at, low, slots, HEADS, COUNT, BLOCK)
    tl.store(reaches + entry, reach, mask=entry < entries)
    for head in range(GROUP):
        tl.store(sums + entry.to(tl.int64) * GROUP + head, -float("inf"), mask=(entry < entries) & (reach == UNUSED))


@triton.jit
def _queries(
    q: tl.tensor, entry: tl.tensor, live: tl.tensor, COUNT: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    source = (entry // COUNT * GROUP + tl.arange(0, live.shape[0]) % GROUP).to(tl.int64)
    return tl.load(q + source[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], mask=live[:, None], other=0.0)


@triton.jit
def _write_partials(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    entry: tl.tensor,
    reach: tl.tensor,
    live: tl.tensor,
    GROUP: tl.constexpr,
    CACHING: tl.constexpr,
) -> None:
    """One tile, whose rows are the heads of one entry after another."""
    ROWS: tl.constexpr = live.shape[0]
    BLOCK: tl.constexpr = keys.shape[0]
    WIDTH: tl.constexpr = keys.shape[1]
    heads, channels = tl.arange(0, ROWS) % GROUP, tl.arange(0, WIDTH)[None, :]
    target = (entry * GROUP + heads).to(tl.int64)
    visible = tl.arange(0, BLOCK)[None, :] <= (reach % BLOCK)[:, None]
    top, mass, out = absorb(empty(ROWS, WIDTH), queries, keys, values, visible, scale, True)
    partial, log_sum = finish(top, mass, out, keys.dtype)
    tl.store(partials + target[:, None] * WIDTH + channels, partial, mask=live[:, None], cache_modifier=CACHING)
    tl.store(sums + target, log_sum, mask=live)


@triton.jit(do_not_specialize=["low"])
def _attend_one(
    q: tl.tensor,
    k: Stored,
    v: Stored,
    partials: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    picks: tl.tensor,
    at: Places,
    low: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    begin()
    entry, lanes = tl.program_id(0), tl.arange(0, ROWS)
    queries = _queries(q, entry, lanes < GROUP, COUNT, GROUP, WIDTH)
    reach = _reach(entry, picks, at, low, slots, HEADS, COUNT, BLOCK)
    if reach == UNUSED:
        tl.store(sums + program(0) * GROUP + lanes, -float("inf"), mask=lanes < GROUP)
    else:
        row, count = reach // BLOCK * BLOCK, reach % BLOCK + 1
        # They would otherwise push the partials out of L2.
        keys = key_tile(k, row, count, BLOCK, q.dtype.element_ty, ONCE=True)
        values = key_tile(v, row, count, BLOCK, q.dtype.element_ty, ONCE=True)
        reaches = tl.full((ROWS,), reach, tl.int32)
        _write_partials(queries, keys, values, partials, sums, scale, entry, reaches, lanes < GROUP, GROUP, "")


@triton.jit
def _entries(values: tl.tensor, index: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return tl.load(values + index, mask=index < stop, other=0).to(tl.int32)


@triton.jit(do_not_specialize=["entries"])
def _attend_sorted(
    q: tl.tensor,
    k: Stored,
    v: Stored,
    partials: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    reaches: tl.tensor,
    order: tl.tensor,
    entries: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program takes an equal share of the sorted entries, and goes through the blocks in it."""
    begin()
    base, lanes = tl.program_id(0) * SHARE, tl.arange(0, ROWS)
    share = base + tl.arange(0, SHARE)
    mine = tl.load(reaches + share, mask=share < entries, other=UNUSED)
    first, used = base, base + tl.sum((mine != UNUSED).to(tl.int32))
    STEP: tl.constexpr = ROWS // GROUP
    offsets = tl.where(lanes < STEP * GROUP, lanes // GROUP, SHARE)
    while first < used:
        row = tl.load(reaches + first) // BLOCK * BLOCK
        stop = base + tl.sum((mine < row + BLOCK).to(tl.int32))
        count = tl.load(reaches + stop - 1) - row + 1
        keys, values = (
            key_tile(k, row, count, BLOCK, q.dtype.element_ty),
            key_tile(v, row, count, BLOCK, q.dtype.element_ty),
        )
        # Triton's pipeliner would wait for these gathers as soon as it issues them, so they are staged by hand.
        entry, upcoming = _entries(order, first + offsets, stop), _entries(order, first + offsets + STEP, stop)
        queries = _queries(q, entry, first + offsets < stop, COUNT, GROUP, WIDTH)
        for tile in range(first, stop, STEP):
            index = tile + offsets
            later = _entries(order, index + 2 * STEP, stop)
            ahead = _queries(q, upcoming, index + STEP < stop, COUNT, GROUP, WIDTH)
            reach = _entries(reaches, index, stop)
            _write_partials(queries, keys, values, partials, sums, scale, entry, reach, index < stop, GROUP, ".cs")
            entry, upcoming, queries = upcoming, later, ahead
        first = stop
