"""Work lists for kernels that hold a tile of keys and go through its queries.

An *item* is one tile of keys and the queries of one span that may see it. A program takes one item of one KV head,
and its *entries* are those queries, in order. What it sums over them is a *term* of the keys' gradient. What it finds
for each of them is a *part* of that query's result. `terms.py` adds up both.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from samebits.ops.kernels.launch import cdiv, member
from samebits.ops.kernels.paged import Places, slot_of
from samebits.ops.paging import Paging, upload
from samebits.ops.pattern import Pattern

SCRATCH_BYTES = 7 << 28


class Items(NamedTuple):
    """The items of some consecutive spans, as one kernel argument."""

    spans: Tensor  # each item's
    origins: Tensor  # for each span, an item's index minus its tile's
    cuts: Tensor  # each span's first row, then the end
    entries: Tensor  # if `picks`: places among the picks of these rows, by item, head and row
    bounds: Tensor  # if `picks`: `[items * heads + 1]`, into `entries`
    heads: tl.constexpr
    keys: tl.constexpr
    window: tl.constexpr  # or 0
    picks: tl.constexpr  # for each query, or 0


class Pass(NamedTuple):
    """As much work as the scratch holds: one launch."""

    items: Items
    firsts: Tensor  # `[tiles, 2]`: the first item of each tile of keys, and the end of the spans that see it
    rows: slice
    heads: range
    parts: int  # for each query

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.items.spans), len(self.heads)


class _Group(NamedTuple):
    """Consecutive spans whose scratch fits for `heads` heads at a time."""

    rows: slice
    heads: int
    parts: int
    lists: list[Tensor]


def passes(paging: Paging, pattern: Pattern, heads: int, keys: int, term_bytes: int, part_bytes: int) -> Iterator[Pass]:
    """Heads are split before spans are, so that an element of a sum is read and written as seldom as can be."""
    count = 0 if pattern.picks is None else pattern.picks.shape[2]
    sizes = [tl.constexpr(size) for size in (heads, keys, pattern.window or 0, count)]
    for group in _plan(paging, pattern.window, count, heads, keys, term_bytes, part_bytes):
        spans, origins, cuts, firsts, *for_picks = group.lists
        entries = bounds = member(None)
        if pattern.picks is not None:
            picks, (bases, owners) = pattern.picks[group.rows], for_picks
            found, entries = (
                bases.add(picks, alpha=heads).masked_fill_(picks < 0, len(owners)).flatten().sort(stable=True)
            )
            entries, bounds = entries.int(), torch.searchsorted(found, owners, out_int32=True)
        items = Items(spans, origins, cuts, entries, bounds, *sizes)
        for head in range(0, heads, group.heads):
            yield Pass(items, firsts, group.rows, range(heads)[head : head + group.heads], group.parts)


@functools.lru_cache(maxsize=64)
def _plan(
    paging: Paging, window: int | None, picks: int, heads: int, keys: int, term_bytes: int, part_bytes: int
) -> list[_Group]:
    """All that the host knows. It is the same for every layer."""
    cuts, starts = np.array(paging.spans.cuts), np.cumsum([0, *map(len, paging.ranges)])
    sequences = np.searchsorted(starts, cuts[:-1], "right") - 1
    shifts = (np.array([each.start for each in paging.ranges]) - starts[:-1])[sequences]
    lows = np.maximum(cuts[:-1] + shifts - (window or paging.longest) + 1, 0) // keys
    highs = (cuts[1:] + shifts - 1) // keys + 1
    parts = picks or int(highs.max(initial=0))
    needed = np.cumsum([0, *((highs - lows) * term_bytes + np.diff(cuts) * parts * part_bytes)])
    groups, first = [], 0
    while first < len(lows):
        stop = max(first + 1, int(np.searchsorted(needed, needed[first] + SCRATCH_BYTES, "right")) - 1)
        spans, origins, firsts = _list_items(sequences[first:stop], lows[first:stop], highs[first:stop])
        arrays = [spans, origins, cuts[first : stop + 1], firsts]
        if picks:
            # An entry's owner is its item times the heads, plus its head. These are the owners of a pick of 0, and all.
            bases = np.repeat(origins, np.diff(arrays[2]))[:, None, None] * heads + np.arange(heads)[:, None]
            arrays += [bases, np.arange(len(spans) * heads + 1)]
        step = cdiv(heads, cdiv(heads, max(1, SCRATCH_BYTES // int(needed[stop] - needed[first]))))
        lists = upload([array.astype(np.int32) for array in arrays], paging.positions.device)
        groups.append(_Group(slice(int(cuts[first]), int(cuts[stop])), step, parts, lists))
        first = stop
    return groups


def _list_items(
    sequences: NDArray[np.int64], lows: NDArray[np.int64], highs: NDArray[np.int64]
) -> list[NDArray[np.int64]]:
    """`Items.spans`, `Items.origins` and `Pass.firsts`, for spans that see the tiles from `lows` to `highs`."""
    origins = np.cumsum(highs - lows) - highs
    spans = np.repeat(np.arange(len(lows)), highs - lows)
    # With sequences laid end to end, both ends of a span's tiles ascend.
    offsets = sequences * highs.max()
    tiles = np.arange(len(spans)) + (offsets - origins)[spans]
    (firsts,) = np.nonzero(tiles >= np.append(0, offsets + highs)[spans])
    return [spans, origins, np.stack([firsts, np.searchsorted(offsets + lows, tiles[firsts], "right")], 1)]


@triton.jit
def locate(items: Items, at: Places, item: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An item's span, and the position and the slot of its first key."""
    span = tl.load(items.spans + item)
    key = (item - tl.load(items.origins + span)) * items.keys
    return span, key, slot_of(at, tl.load(at.sequences + tl.load(items.cuts + span)), key)


@triton.jit
def entries_of(
    items: Items, at: Places, span: tl.tensor, key: tl.tensor, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first entry, its number of entries, and the row that the first key would have."""
    first = tl.load(items.cuts + span)
    key_row = first + key - tl.load(at.positions + first)
    if items.picks > 0:
        bounds = items.bounds + tl.program_id(0) * items.heads + head
        start, stop = tl.load(bounds), tl.load(bounds + 1)
    else:
        start, stop = tl.maximum(first, key_row), tl.load(items.cuts + span + 1)
        if items.window > 0:
            stop = tl.minimum(stop, key_row + items.keys + items.window - 1)
    return start, stop - start, key_row


@triton.jit
def query_of(
    items: Items, entry: tl.tensor, live: tl.tensor, key: tl.tensor, low: tl.tensor, parts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """An entry's row, and its place in scratch that is laid out `[rows from low, heads of the pass, parts]`."""
    if items.picks > 0:
        pick = tl.load(items.entries + entry, mask=live, other=0).to(tl.uint32)
        row, part = (pick // (items.heads * items.picks)).to(tl.int32), (pick % items.picks).to(tl.int32)
    else:
        row, part = entry - low, key // items.keys
    return low + row, (row * tl.num_programs(1) + tl.program_id(1)) * parts + part


@triton.jit
def keys_seen(items: Items, last_entry: tl.tensor, key_row: tl.tensor) -> tl.tensor:
    """How far into the tile an item's queries see. Slots past that may hold NaN."""
    return query_of(items, last_entry, True, 0, tl.load(items.cuts), 0)[0] + 1 - key_row


@triton.jit
def visible(items: Items, offsets: tl.tensor) -> tl.tensor:
    """`[keys, queries]`, for queries that come this many positions after the first key."""
    keys, offsets = tl.arange(0, items.keys)[:, None], offsets[None, :]
    return (offsets >= keys) & (offsets < keys + items.window) if items.window > 0 else offsets >= keys
