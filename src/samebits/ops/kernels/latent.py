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
from samebits.ops.kernels import latent_lists, latent_roles, latent_staged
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
FEW_ROWS = 24
TUNE = {"score": (16, 32, 512, 4, 1), "copy": True, "mix": (16, 32, 4, 4, 3)}
KEYS = 64  # in a tile; the online softmax rescales between tiles, so this sets bits


def _fused(q: Tensor, cache: Stored) -> bool:
    """Whether Hopper's one-stage kernel, which gives a query only one core, can take the call and is the faster."""
    rows, heads, width = q.shape
    shapes = width == 512 and cache.tail.value in (0, 64) and cache.group.value % 64 == 0
    return chip().wgmma and shapes and rows * cdiv(heads, 64) > FEW_ROWS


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
    shapes = {"WINDOW": window, "HEADS": heads}

    step = max(1, min(rows, (1 << 28) // (length * (8 if fused else heads))))  # 1 GiB of scores, or 128 MiB of lists
    partials, sums = scratch(q[:step], parts) if parts > 1 else (out[:step], None)
    for low in range(0, rows, max(1, len(partials))):
        count = min(len(partials), rows - low)
        own_lse = None if lse is None else lse[low:]
        targets = (out[low:], own_lse) if sums is None else (partials, sums)
        results = (sink, *targets, length, scale * LOG2_E.value)
        if fused:
            lists = list_rows(keys, range(low, low + count), window, length)
            launch(
                latent_roles.attend,
                (min(chip().cores, count * cdiv(heads, 64) * parts),),
                *(*queries, *caches, *lists, *results, low, count),
                STRIDES=strides,
                SEGMENT=SEGMENT,
                **shapes,
            )
        else:
            t = TUNE
            height, some, depth, warps, stages = t["score"]
            listed, counts = keys[0].paging.table.new_empty(count, length), keys[0].paging.table.new_empty(count)
            scores, weights = q.new_empty(count, heads, length, dtype=torch.float32), q.new_empty(count, heads, length)
            tops = scores.new_empty(count, length // KEYS, heads)
            copies = q.new_empty(count, length, width) if t["copy"] else None
            launch(
                latent_staged.score,
                (count * cdiv(heads, height), length // some),
                *(*queries, *caches, tuple(map(latent_lists.listing, keys)), listed, counts, scores, copies, low, length),
                STRIDES=strides,
                TAIL=max(16, power_of_2(tail)),
                WIDTH=width,
                **shapes,
                ROWS=height, KEYS=some, PIECE=min(depth, width), warps=warps, stages=stages,
            )
            tiles = power_of_2(min(length, SEGMENT) // KEYS)
            launch(latent_staged.weigh_all, (count * heads, parts), scores, counts, sink, weights, tops, *results[3:],
                   SEGMENT=SEGMENT, HEADS=heads, TILES=tiles, KEYS=KEYS)
            height, piece, unroll, warps, stages = t["mix"]
            piece = min(piece, group or width)
            launch(
                latent_staged.mix,
                (count * cdiv(heads, height) * width // piece, parts),
                *(weights, tops, copies, *caches, listed, counts, *results[:4]),
                SEGMENT=SEGMENT,
                WIDTH=width,
                **shapes,
                ROWS=height, KEYS=KEYS, PIECE=piece, UNROLL=unroll, STAGES=stages, warps=warps,
            )
        if sums is not None:
            merge(partials, sums, out[low : low + count], heads, own_lse)
    if lse is not None:
        lse.mul_(1 / LOG2_E.value)
    return out


def list_rows(keys: Sequence[Keys], rows: range, window: int, length: int) -> tuple[Tensor, Tensor]:
    """`length` places for each query, of which the first of two `Keys` has `window`, and how many may be in use."""
    table = keys[0].paging.table
    lists, sources = (table.new_empty(len(rows), length), table.new_empty(len(rows))), tuple(map(latent_lists.listing, keys))
    launch(latent_lists.fill, (len(rows), cdiv(length, 512)), *lists, sources, rows.start, length, WINDOW=window, LANES=512)
    return lists
