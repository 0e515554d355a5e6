"""Each query's list of cache rows: the window's, padded to whole tiles, then the others'. An unused place holds -1."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.entries import Keys
from samebits.ops.kernels.launch import aligned, begin, member, program
from samebits.ops.kernels.paged import Places, places, slot_of


class Listing(NamedTuple):
    at: Places
    picks: Tensor  # if `picked`
    picked: tl.constexpr
    every: tl.constexpr
    most: tl.constexpr  # 0 if a query reads all that it sees


def listing(keys: Keys) -> Listing:
    most = 0 if keys.picks is None and keys.window is None else keys.most
    picks = None if keys.picks is None else aligned(keys.picks)
    return Listing(places(keys.paging), member(picks), *map(tl.constexpr, (picks is not None, keys.every, most)))


@triton.jit
def _count(keys: Listing, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many entries the query sees, and how many it reads."""
    seen = (tl.load(keys.at.positions + row) + 1) // keys.every
    return seen, seen if keys.most == 0 else tl.minimum(seen, keys.most)


@triton.jit
def _cache_rows(keys: Listing, row: tl.tensor, index: tl.tensor) -> tl.tensor:
    seen, count = _count(keys, row)
    live = (index >= 0) & (index < count)
    if not keys.picked:
        entries = seen - count + index
    else:
        entries = tl.load(keys.picks + row * keys.most + index, mask=live, other=-1)
        live &= (entries >= 0) & (entries < seen)
    slots = slot_of(keys.at, tl.load(keys.at.sequences + row), tl.where(live, entries, 0) * keys.every)
    return tl.where(live, slots // keys.every, -1)


@triton.jit
def listed_rows(
    sources: tl.tuple, row: tl.tensor, index: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows at these places of a query's list, and a count past which no place is used."""
    rows = _cache_rows(sources[len(sources) - 1], row, index - WINDOW)
    if WINDOW > 0:
        rows = tl.maximum(rows, _cache_rows(sources[0], row, index))
    return rows, tl.maximum(WINDOW + _count(sources[len(sources) - 1], row)[1], 1)


@triton.jit(do_not_specialize=["low"])
def fill(
    listed: tl.tensor,
    counts: tl.tensor,
    sources: tl.tuple,
    low: tl.tensor,
    length: tl.tensor,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    begin()
    index = tl.program_id(1) * LANES + tl.arange(0, LANES)
    rows, count = listed_rows(sources, low + program(0), index, WINDOW)
    tl.store(counts + program(0), count, mask=tl.program_id(1) == 0)
    tl.store(listed + program(0) * length + index, rows, mask=index < length)
