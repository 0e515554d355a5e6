"""Token-sparse attention. Each query has a list of cache rows, which are gathered a tile at a time.

There is a partial for each `SEGMENT` places in a list.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.ops import limits
from samebits.ops.entries import Keys
from samebits.ops.formats import Packed
from samebits.ops.kernels import latent_hopper, latent_lists, latent_rows, latent_staged
from samebits.ops.kernels.formats import Stored, stored
from samebits.ops.kernels.launch import aligned, cdiv, chip, half_precision, launch, power_of_2, strided
from samebits.ops.kernels.partials import LN_2, LOG2_E, merge, scratch

SEGMENT = 2048
KEYS = 64  # in a tile; the online softmax rescales between tiles, so this sets bits
FEW_PARTS = 16  # for 64 heads each; up to here, Hopper's kernel would leave too many cores idle


class Tiles(NamedTuple):
    """For the stages. None of these sets bits."""

    heads: int
    places: int  # that one program scores
    depth: int  # channels in each of its steps
    channels: int  # that one program mixes
    unroll: int  # tiles in each of its steps
    stages: int


class Call(NamedTuple):
    """What both ways to attend take, whichever rows they are given."""

    keys: Sequence[Keys]
    queries: tuple[Tensor, Tensor | None]  # then their tails
    caches: list[Stored]
    sink: Tensor | None
    scale: float
    length: int
    strides: tuple[int, ...]
    window: int

    @property
    def shapes(self) -> dict[str, Any]:
        return {"WINDOW": self.window, "HEADS": self.queries[0].shape[1]}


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
        latent_rows.unpack,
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
    call = Call(keys, queries, caches, sink, scale * LOG2_E.value, length, strides, window)

    parts, out = cdiv(length, SEGMENT), q.new_empty(q.shape)
    few = rows * cdiv(heads, 64) * parts <= FEW_PARTS
    fused = chip().wgmma and not few and width == 512 and tail in (0, 64) and group % 64 == 0
    step = max(1, min(rows, (1 << 27) // (length * (4 if fused else heads))))  # 512 MiB of scores, or 128 MiB of lists
    partials, sums = scratch(q[:step], parts) if parts > 1 else (out[:step], None)
    for low in range(0, rows, max(1, len(partials))):
        some, own_lse = range(low, min(low + len(partials), rows)), None if lse is None else lse[low:]
        targets = (out[low:], own_lse) if sums is None else (partials, sums)
        if fused:
            _fused(call, some, *targets)
        else:
            _staged(call, some, few, *targets)
        if sums is not None:
            merge(partials, sums, out[low : some.stop], heads, own_lse)
    if lse is not None:
        lse.mul_(LN_2)
    return out


def _fused(call: Call, rows: range, partials: Tensor, sums: Tensor | None) -> None:
    items = len(rows) * cdiv(call.queries[0].shape[1], 64) * cdiv(call.length, SEGMENT)
    launch(
        latent_hopper.attend,
        (min(chip().cores, items),),
        *(*call.queries, *call.caches, *list_rows(call.keys, rows, call.window, call.length), call.sink),
        *(partials, sums, call.length, call.scale, rows.start, len(rows)),
        STRIDES=call.strides,
        SEGMENT=SEGMENT,
        **call.shapes,
    )


def _tiles(call: Call, rows: int, few: bool) -> Tiles:
    (_, heads, width), parts = call.queries[0].shape, rows * cdiv(call.length, SEGMENT)
    piece, height = min(64, call.caches[0].group.value or width), 16 if heads <= 16 else 64
    if not few or not chip().wgmma:
        return Tiles(16 if few else height, KEYS, piece, piece, 1, 5 if chip().wgmma else 2)
    if parts * heads <= 64:
        return Tiles(16, 32, width, min(32, width), 4, 3)
    if parts * heads <= 512:
        return Tiles(height, KEYS, piece, min(32, width), 4, 3)
    return Tiles(height, KEYS, piece, min(64, width), 2, 4)


def _staged(call: Call, rows: range, few: bool, partials: Tensor, sums: Tensor | None) -> None:
    """`few` rows wait for latency, so they mix a copy of their values, which is read with no list and no unpacking."""
    q, count, length, table = call.queries[0], len(rows), call.length, call.keys[0].paging.table
    (_, heads, width), cache, parts = q.shape, call.caches[0], cdiv(length, SEGMENT)
    listed, counts, weights = table.new_empty(count, length), table.new_empty(count), q.new_empty(count, heads, length)
    scores, tops = (q.new_empty(count, heads, size, dtype=torch.float32) for size in (length, length // KEYS))
    copies, tiles = q.new_empty(count, length, width) if few else None, _tiles(call, count, few)
    groups = count * cdiv(heads, tiles.heads)
    launch(
        latent_staged.score,
        (groups, length // tiles.places),
        *(*call.queries, *call.caches, tuple(map(latent_lists.listing, call.keys)), listed, counts, scores, copies),
        *(rows.start, length),
        STRIDES=call.strides,
        WIDTH=width,
        TAIL=max(16, power_of_2(cache.tail.value)),
        **call.shapes,
        ROWS=tiles.heads,
        KEYS=KEYS,
        PLACES=tiles.places,
        PIECE=tiles.depth,
        stages=5 if chip().wgmma else 2,
    )
    launch(
        latent_staged.weigh_part,
        (count * heads, parts),
        *(scores, counts, call.sink, weights, tops, length, call.scale),
        SEGMENT=SEGMENT,
        HEADS=heads,
        TILES=max(16, power_of_2(min(length, SEGMENT) // KEYS)),
        KEYS=KEYS,
    )
    values = (*call.caches, listed) if copies is None else (stored(copies), stored(copies), None)
    launch(
        latent_staged.mix,
        (groups * width // tiles.channels, parts),
        *(weights, tops, *values, counts, call.sink, partials, sums, length),
        SEGMENT=SEGMENT,
        WIDTH=width,
        **call.shapes,
        ROWS=tiles.heads,
        KEYS=KEYS,
        PIECE=tiles.channels,
        UNROLL=tiles.unroll,
        STAGES=tiles.stages,
    )


def list_rows(keys: Sequence[Keys], rows: range, window: int, length: int) -> tuple[Tensor, Tensor]:
    """`length` places for each query, of which the first of two `Keys` has `window`, and how many may be in use."""
    table = keys[0].paging.table
    lists, grid = (table.new_empty(len(rows), length), table.new_empty(len(rows))), (len(rows), cdiv(length, 512))
    sources = tuple(map(latent_lists.listing, keys))
    launch(latent_lists.fill, grid, *lists, sources, rows.start, length, WINDOW=window, LANES=512)
    return lists
