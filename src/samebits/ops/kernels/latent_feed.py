"""What the warp groups of `latent_hopper` share, and the one among them that gathers and unpacks rows."""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from samebits.ops.kernels.formats import Stored, scale_values
from samebits.ops.kernels.warps import GATHER, copy_rows, filled

TILE = gl.constexpr(64)  # heads, keys, and channels in a piece of a row
HALF = gl.constexpr(256)  # of a value
WORDS, PACKED = (gl.constexpr(gl.BlockedLayout([1, each], [8, 4], [4, 1], [1, 0])) for each in (4, 8))


class Job(NamedTuple):
    """An *item* is one part of one query's list, for `TILE` heads."""

    listed: tl.tensor
    counts: tl.tensor
    rows: tl.tensor
    length: tl.tensor
    window: tl.constexpr
    segment: tl.constexpr
    heads: tl.constexpr
    rope: tl.constexpr  # the tail is no part of the value, and has its own buffers


class Item(NamedTuple):
    row: tl.tensor
    head: tl.tensor
    start: tl.tensor
    end: tl.tensor


class Ring(NamedTuple):
    """Two tiles of keys. One is `full` once it has landed, and `empty` once both halves are multiplied."""

    queries: gl.shared_memory_descriptor
    rope_queries: gl.shared_memory_descriptor
    halves: gl.shared_memory_descriptor
    tails: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    tops: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    weighed: gl.shared_memory_descriptor  # a tile's weights and maxima are there, so its queries have been read


@gluon.jit
def count_items(job: Job) -> tl.tensor:
    return job.rows * gl.cdiv(job.heads, TILE) * gl.cdiv(job.length, job.segment)


@gluon.jit
def locate(job: Job, index: tl.tensor) -> Item:
    GROUPS: gl.constexpr = (job.heads + TILE - 1) // TILE
    row, start = index // GROUPS % job.rows, index // GROUPS // job.rows * job.segment
    end = gl.minimum(start + job.segment, gl.load(job.counts + row))
    return Item(row.to(gl.int64), index % GROUPS * TILE, start, end)


@gluon.jit
def wait_for(barriers: gl.shared_memory_descriptor, tile: tl.tensor) -> None:
    """Tiles count through all of a program's items. Those before the first are done."""
    mbarrier.wait(barriers.index(tile & 1), tile >> 1 & 1)


@gluon.jit
def _rows(job: Job, item: Item, index: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    places = job.listed + item.row * job.length + index + gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))
    return gl.load(places, mask=index < item.end, other=-1)


@gluon.jit
def _codes(cache: Stored, second: Stored, first: tl.tensor, rows: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    """In words, as each code would otherwise take a register."""
    rows = gl.convert_layout(rows, gl.SliceLayout(1, WORDS), assert_trivial=True)
    codes = gl.where(first, cache.data, second.data) + rows.to(gl.int64) * cache.stride + PIECE * TILE
    columns = gl.arange(0, TILE // 4, gl.SliceLayout(0, WORDS))
    return gl.load(codes.to(gl.pointer_type(gl.uint32))[:, None] + columns[None, :], (rows >= 0)[:, None], 0)


@gluon.jit
def _scales(cache: Stored, second: Stored, first: tl.tensor, rows: tl.tensor) -> tl.tuple:
    found: tl.tuple = ()
    if cache.group > 0:
        scales = gl.where(first, cache.scales, second.scales) + rows.to(gl.int64) * (cache.body // cache.group)
        for group in gl.static_range(cache.body // cache.group):
            found += (gl.load(scales + group, mask=rows >= 0, other=0),)
    return found


@gluon.jit
def _unpacked(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    first, second, third, fourth = gl.inline_asm_elementwise(
        """{ .reg .b16 a, b, c, d; .reg .b32 low, high;
        mov.b32 {a, b}, $4; cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;
        mov.b32 {a, b}, low; mov.b32 {c, d}, high;
        cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d; }""",
        "=f,=f,=f,=f,r",
        [words],
        (gl.float32,) * 4,
        is_pure=True,
        pack=1,
    )
    values = gl.join(gl.join(first, third), gl.join(second, fourth)).reshape(TILE, TILE)
    return (values * scale_values(gl.convert_layout(scales, gl.SliceLayout(1, values.type.layout)))[:, None]).to(DTYPE)


@gluon.jit
def _copy_queries(q: tl.tensor, q_tail: tl.tensor, job: Job, ring: Ring, item: Item, STRIDES: tl.constexpr) -> None:
    heads = item.head + gl.arange(0, TILE, gl.SliceLayout(1, GATHER))
    heads = gl.where(heads < job.heads, heads, -1)
    for half in gl.static_range(2):
        copy_rows(ring.queries.index(half), q + item.row * STRIDES[0] + half * HALF, heads, STRIDES[1])
    if job.rope:
        copy_rows(ring.rope_queries, q_tail + item.row * STRIDES[2], heads, STRIDES[3])


@gluon.jit
def feed(
    q: tl.tensor, q_tail: tl.tensor, cache: Stored, second: Stored, job: Job, ring: Ring, STRIDES: tl.constexpr
) -> None:
    """Codes wait in registers, a tile ahead."""
    PIECES: gl.constexpr = cache.body // TILE if cache.group > 0 else 0
    LAYOUT: gl.constexpr = PACKED if cache.group > 0 else GATHER
    done = 0
    for each in range(gl.program_id(0), count_items(job), gl.num_programs(0)):
        item = locate(job, each)
        rows, ahead = _rows(job, item, item.start, LAYOUT), _rows(job, item, item.start + TILE, LAYOUT)
        codes: tl.tuple = ()
        scales = _scales(cache, second, item.start < job.window, rows)
        for piece in gl.static_range(PIECES):
            codes += (_codes(cache, second, item.start < job.window, rows, piece),)
        for index in range(item.start, item.end, TILE):
            slot, first, later = done & 1, index < job.window, _rows(job, item, index + 2 * TILE, LAYOUT)
            wait_for(ring.empty, done - 2)
            if cache.group == 0:
                for half in gl.static_range(2):
                    data = gl.where(first, cache.data, second.data) + half * HALF
                    copy_rows(ring.halves.index(2 * slot + half), data, rows, cache.stride)
            if cache.tail > 0:
                last = ring.halves.index(2 * slot + 1).slice(HALF - TILE, TILE, 1)
                tail = ring.tails.index(slot) if job.rope else last
                copy_rows(tail, gl.where(first, cache.plain, second.plain), rows, cache.plain_stride)
            following: tl.tuple = ()
            for piece in gl.static_range(PIECES):
                target = ring.halves.index(2 * slot + piece * TILE // HALF).slice(piece * TILE % HALF, TILE, 1)
                target.store(_unpacked(codes[piece], scales[piece * TILE // cache.group], target.dtype))
                following += (_codes(cache, second, index + TILE < job.window, ahead, piece),)
            scales = _scales(cache, second, index + TILE < job.window, ahead)
            if index == item.start:
                mbarrier.wait(ring.weighed.index(0), done - 1 & 1)
                _copy_queries(q, q_tail, job, ring, item, STRIDES)
            filled(ring.full.index(slot))
            rows, ahead, codes, done = ahead, later, following, done + 1
