"""Token-sparse attention. One launch lists each query's cache rows; the next gathers them a tile at a time.

A tile of scores is heads by keys, so a program serves one query. There is a partial for each `SEGMENT` places in the list.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops import limits
from samebits.ops.kernels.formats import Stored, read_plane, stored, unpack_body
from samebits.ops.kernels.launch import aligned, begin, cdiv, chip, half_precision, launch, member, power_of_2, program, strided
from samebits.ops.kernels.paged import Places, places, slot_of
from samebits.ops.kernels.partials import empty, finish, merge, scratch, weigh
from samebits.ops.latent import Keys

SEGMENT = 2048
LOG2_E = tl.constexpr(math.log2(math.e))


class Tiles(NamedTuple):
    heads: int
    keys: int  # sets bits, so it follows only the chip
    warps: int
    stages: int


class Listing(NamedTuple):
    at: Places
    picks: Tensor  # if `picked`
    picked: tl.constexpr
    every: tl.constexpr
    most: tl.constexpr  # 0 if a query reads all that it sees


def choose_tiles(rows: int, heads: int) -> Tiles:
    if not chip().wgmma:
        return Tiles(16, 32 if chip().shared > 150_000 else 16, 4, 2)
    return Tiles(64, 32, 8, 4) if heads >= 64 and rows * heads >= 32 * chip().cores else Tiles(16, 32, 4, 4)


def attention(
    q: Tensor,
    q_rope: Tensor | None,
    keys: Sequence[Keys],
    scale: float,
    sink: Tensor | None,
    tiles: Tiles | None = None,
) -> Tensor:
    q, (rows, heads, width) = half_precision(q, strided), q.shape
    limits.check_latent(width)
    caches = tuple(stored(each.cache, 0 if q_rope is None else q_rope.shape[2]) for each in keys)
    body, tail = caches[0].body.value, caches[0].tail.value
    q_tail = q[..., body:] if q_rope is None else half_precision(q_rope, strided)
    tiles = tiles or choose_tiles(rows, heads)
    listings = tuple(_listing(each) for each in keys)
    window = cdiv(keys[0].most, 64) * 64 if len(keys) == 2 else 0
    length = window + cdiv(max(1, keys[-1].most), 64) * 64
    parts, out = cdiv(length, SEGMENT), q.new_empty(q.shape)
    partials, sums = scratch(q, parts) if parts > 1 else (out, None)
    for low in range(0, rows, max(1, len(partials))):
        count = min(len(partials), rows - low)
        listed = q.new_empty(count, length, dtype=torch.int32)
        launch(_list_rows, (count, cdiv(length, 512)), listed, listings, low, length, WINDOW=window, LANES=512)
        launch(
            _attend,
            (count * cdiv(heads, tiles.heads), parts),
            *(q, q_tail if tail else None, caches[0], caches[-1], listed, listings[-1], None if sink is None else aligned(sink)),
            *(partials, sums, low, length, scale * LOG2_E.value),
            STRIDES=(*q.stride()[:2], *q_tail.stride()[:2]),
            WINDOW=window,
            SEGMENT=SEGMENT,
            HEADS=heads,
            WIDTH=width,
            BODY=max(16, power_of_2(body)),
            TAIL=max(16, power_of_2(tail)),
            ROWS=tiles.heads,
            KEYS=tiles.keys,
            warps=tiles.warps,
            stages=tiles.stages,
        )
        if sums is not None:
            merge(partials, sums, out[low : low + count], heads)
    return out


def _listing(keys: Keys) -> Listing:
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


@triton.jit(do_not_specialize=["low"])
def _list_rows(
    listed: tl.tensor, sources: tl.tuple, low: tl.tensor, length: tl.tensor, WINDOW: tl.constexpr, LANES: tl.constexpr
) -> None:
    """The window's rows, padded to `WINDOW`, then the others'. An unused place holds -1."""
    begin()
    row, index = low + program(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    rows = _cache_rows(sources[len(sources) - 1], row, index - WINDOW)
    if WINDOW > 0:
        rows = tl.maximum(rows, _cache_rows(sources[0], row, index))
    tl.store(listed + program(0) * length + index, rows, mask=index < length)


@triton.jit(do_not_specialize=["low"])
def _attend(
    q: tl.tensor,
    q_tail: tl.tensor,
    cache: Stored,
    second: Stored,
    listed: tl.tensor,
    last: Listing,
    sink: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    low: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    STRIDES: tl.constexpr,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    begin()
    GROUPS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    DTYPE: tl.constexpr = q.dtype.element_ty
    local, part = program(0) // GROUPS, tl.program_id(1)
    heads = tl.program_id(0) % GROUPS * ROWS + tl.arange(0, ROWS)
    row, live = low + local, heads < HEADS
    target = (local * tl.num_programs(1) + part) * HEADS + heads
    start = part * SEGMENT
    end = tl.minimum(start + SEGMENT, tl.maximum(WINDOW + _count(last, row)[1], 1))
    if start >= end:
        if sums is not None:
            tl.store(sums + target, -float("inf"), mask=live)
        return

    queries = read_plane(q + row * STRIDES[0], heads, live, STRIDES[1], cache.body, BODY)
    if q_tail is not None:
        tails = read_plane(q_tail + row * STRIDES[2], heads, live, STRIDES[3], cache.tail, TAIL)
    top, mass, out = empty(ROWS, BODY)
    out_tail = tl.zeros((ROWS, TAIL), tl.float32)
    if sink is not None:
        top = tl.maximum(top, tl.load(sink + heads, mask=live & (part == 0), other=-float("inf")) * LOG2_E)
        mass += tl.where(top > -1e30, 1.0, 0.0)[:, None]

    places = listed + local * length + tl.arange(0, KEYS)
    ahead = tl.load(places + start)
    for index in range(start, end, KEYS):
        rows, ahead = ahead, tl.load(places + tl.minimum(index + KEYS, length - KEYS))
        first = index < WINDOW if WINDOW > 0 else False
        values = tl.where(first, cache.data, second.data)
        scales = tl.where(first, cache.scales, second.scales)
        body = unpack_body(values, scales, cache, rows, rows >= 0, BODY, DTYPE)
        scores = tl.dot(queries, body.T)
        if q_tail is not None:
            plain = tl.where(first, cache.plain, second.plain)
            tail = read_plane(plain, rows, rows >= 0, cache.plain_stride, cache.tail, TAIL)
            scores = tl.dot(tails, tail.T, scores)
        visible = (tl.load(places + index) >= 0)[None, :]
        top, mass, p, fade = weigh(top, mass, scores, visible, scale, DTYPE, False)
        out = tl.dot(p, body, out * fade)
        if cache.body < WIDTH:
            out_tail = tl.dot(p, tail, out_tail * fade)

    partial, log_sum = finish((top, mass, out), DTYPE)
    channels = tl.arange(0, BODY)[None, :]
    # A merge would turn -0 into +0.
    tl.store(partials + target[:, None] * WIDTH + channels, partial + 0.0, mask=live[:, None] & (channels < cache.body))
    if cache.body < WIDTH:
        rest = cache.body + tl.arange(0, TAIL)[None, :]
        partial_tail = finish((top, mass, out_tail), DTYPE)[0] + 0.0
        tl.store(partials + target[:, None] * WIDTH + rest, partial_tail, mask=live[:, None] & (rest < WIDTH))
    if sums is not None:
        tl.store(sums + target, log_sum, mask=live)
