"""Token-sparse attention. One launch lists each query's cache rows, which others gather a tile at a time.

There is a partial for each `SEGMENT` places in a list.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops import limits
from samebits.ops.entries import Keys
from samebits.ops.formats import Packed
from samebits.ops.kernels import latent_hopper, latent_staged
from samebits.ops.kernels.formats import Stored, stored
from samebits.ops.kernels.launch import (
    aligned,
    begin,
    cdiv,
    chip,
    half_precision,
    launch,
    member,
    power_of_2,
    program,
    strided,
)
from samebits.ops.kernels.paged import Places, places, slot_of
from samebits.ops.kernels.partials import LOG2_E, merge, scratch

SEGMENT = 2048
KEYS = 64  # in a tile; the online softmax rescales between tiles, so this sets bits


class Listing(NamedTuple):
    at: Places
    picks: Tensor  # if `picked`
    picked: tl.constexpr
    every: tl.constexpr
    most: tl.constexpr  # 0 if a query reads all that it sees


def _fused(q: Tensor, cache: Stored) -> bool:
    """Whether Hopper's one-stage kernel, which gives a query only one core, can take the call and is the faster."""
    rows, heads, width = q.shape
    shapes = heads % 64 == 0 and width == 512 and cache.tail.value in (0, 64) and cache.group.value % 64 == 0
    return chip().wgmma and shapes and rows * heads > 12 * chip().cores


def _worth_unpacking(keys: Sequence[Keys], rows: int) -> bool:
    """Whether queries read each entry so often that it is faster to unpack all once. That takes at most 1 GiB."""
    entries = sum(len(each.paging.table) * each.paging.longest // each.every for each in keys)
    return entries * 16 <= rows * sum(each.most for each in keys) and entries * keys[0].cache.shape[2] <= 1 << 29


def _unpacked(keys: Keys) -> Keys:
    """The same keys, in the model's dtype, in pages of their own."""
    paging, cache, page = keys.paging, stored(keys.cache), keys.paging.page_size // keys.every
    sequences, pages = len(paging.table), cdiv(paging.longest, paging.page_size)
    out = paging.table.new_empty(1, sequences * pages * page, keys.cache.shape[2], dtype=keys.cache.dtype)
    launch(
        latent_staged.unpack,
        (sequences * pages, cdiv(page, 32)),
        *(cache, out, paging.table, paging.table.stride(0), pages),
        PAGE=page,
        ROWS=32,
        PIECE=min(64, cache.group.value),
        TAIL=power_of_2(cache.tail.value),
    )
    firsts, columns = (torch.arange(size, dtype=torch.int32, device=out.device) for size in paging.table.shape)
    return keys._replace(cache=out, paging=replace(paging, table=firsts[:, None] * pages + columns))


def attention(
    q: Tensor, q_rope: Tensor | None, keys: Sequence[Keys], scale: float, sink: Tensor | None, lse: Tensor | None
) -> Tensor:
    q, (rows, heads, width), sink = half_precision(q, strided), q.shape, None if sink is None else aligned(sink)
    limits.check_latent(width, keys[0].cache.format if isinstance(keys[0].cache, Packed) else None)
    if isinstance(keys[0].cache, Packed) and _worth_unpacking(keys, rows):
        keys = list(map(_unpacked, keys))
    caches = [stored(each.cache, 0 if q_rope is None else q_rope.shape[2]) for each in (keys[0], keys[-1])]
    body, tail, group = caches[0].body.value, caches[0].tail.value, caches[0].group.value
    q_tail = q[..., body:] if q_rope is None else half_precision(q_rope, strided)
    queries, strides = (q, q_tail if tail else None), (*q.stride()[:2], *q_tail.stride()[:2])
    window = cdiv(keys[0].most, KEYS) * KEYS if len(keys) == 2 else 0
    length = window + cdiv(max(1, keys[-1].most), KEYS) * KEYS
    fused, parts, out = _fused(q, caches[0]), cdiv(length, SEGMENT), q.new_empty(q.shape)
    height, stages = 16 if rows <= 8 or heads <= 16 else 64, 5 if chip().wgmma else 2
    shapes, groups = {"WINDOW": window, "HEADS": heads}, cdiv(heads, height)
    tiling = {"ROWS": height, "KEYS": KEYS, "PIECE": min(64, group or width), "stages": stages}

    step = max(1, min(rows, (1 << 28) // (length * (8 if fused else heads))))  # 1 GiB of scores, or 128 MiB of lists
    partials, sums = scratch(q[:step], parts) if parts > 1 else (out[:step], None)
    for low in range(0, rows, max(1, len(partials))):
        count = min(len(partials), rows - low)
        lists, own_lse = list_rows(keys, range(low, low + count), window, length), None if lse is None else lse[low:]
        targets = (out[low:], own_lse) if sums is None else (partials, sums)
        results = (sink, *targets, length, scale * LOG2_E.value)
        if fused:
            operands = (*queries, *caches, *lists, *results, low)
            launch(
                latent_hopper.attend,
                (count * heads // 64, parts),
                *operands,
                STRIDES=strides,
                SEGMENT=SEGMENT,
                **shapes,
                warps=8,
            )
        else:
            scores = q.new_empty(count, heads, length, dtype=torch.float32)
            launch(
                latent_staged.score,
                (count * groups, length // KEYS),
                *(*queries, *caches, *lists, scores, low, length),
                STRIDES=strides,
                TAIL=max(16, power_of_2(tail)),
                **shapes,
                **tiling,
            )
            launch(
                latent_staged.mix,
                (count * groups * width // tiling["PIECE"], parts),
                *(scores, *caches, *lists, *results),
                SEGMENT=SEGMENT,
                WIDTH=width,
                **shapes,
                **tiling,
            )
        if sums is not None:
            merge(partials, sums, out[low : low + count], heads, own_lse)
    if lse is not None:
        lse.mul_(1 / LOG2_E.value)
    return out


def list_rows(keys: Sequence[Keys], rows: range, window: int, length: int) -> tuple[Tensor, Tensor]:
    """`length` places for each query, of which the first of two `Keys` has `window`, and how many may be in use."""
    table = keys[0].paging.table
    lists, sources = (table.new_empty(len(rows), length), table.new_empty(len(rows))), tuple(map(_listing, keys))
    launch(_list_rows, (len(rows), cdiv(length, 512)), *lists, sources, rows.start, length, WINDOW=window, LANES=512)
    return lists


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
    listed: tl.tensor,
    counts: tl.tensor,
    sources: tl.tuple,
    low: tl.tensor,
    length: tl.tensor,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The window's rows, padded to `WINDOW`, then the others'. An unused place holds -1; none past `counts` is used."""
    begin()
    row, index = low + program(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    rows = _cache_rows(sources[len(sources) - 1], row, index - WINDOW)
    if tl.program_id(1) == 0:
        tl.store(counts + program(0), tl.maximum(WINDOW + _count(sources[len(sources) - 1], row)[1], 1))
    if WINDOW > 0:
        rows = tl.maximum(rows, _cache_rows(sources[0], row, index))
    tl.store(listed + program(0) * length + index, rows, mask=index < length)
