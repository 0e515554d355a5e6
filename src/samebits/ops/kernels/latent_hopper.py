"""Token-sparse attention's prefill on Hopper, for 64 heads at a time and values 512 wide.

It gives the bits of `latent_staged`, but gathers a row once. It is in Gluon because two tiles of keys fill shared
memory, and Triton's pipeliner would start to gather the next tile only after it has finished with this one.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import ampere, hopper

from samebits.ops.kernels.formats import Stored, scale_values
from samebits.ops.kernels.launch import begin, program
from samebits.ops.kernels.partials import finish, weigh, with_sink
from samebits.ops.kernels.warps import COPY, SHARED, barrier, copy_rows

TILE = gl.constexpr(64)  # heads, keys, and channels in a piece of a row
WIDTH = gl.constexpr(512)
CODES = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))  # a warp group takes half the keys
MASS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [8, 1], [16, 8]))
OUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))  # and half the channels


@gluon.jit
def _request(
    body: gl.shared_memory_descriptor,
    tail: gl.shared_memory_descriptor,
    cache: Stored,
    second: Stored,
    first: tl.tensor,
    rows: tl.tensor,
) -> tl.tuple:
    """Start to load a tile. Codes and their scales arrive in registers, and are returned for `_unpack`."""
    if cache.tail > 0:
        plain = gl.where(first, cache.plain, second.plain)
        copy_rows(tail, plain, gl.convert_layout(rows, gl.SliceLayout(1, COPY)), cache.plain_stride)
    data = gl.where(first, cache.data, second.data)
    loaded = ()
    if cache.group == 0:
        copy_rows(body, data, rows, cache.stride)
    else:
        codes = (data + rows.to(gl.int64) * cache.stride)[:, None] + gl.arange(0, TILE, gl.SliceLayout(0, CODES))[
            None, :
        ]
        scales = gl.where(first, cache.scales, second.scales) + rows.to(gl.int64) * (cache.body // cache.group)
        for piece in gl.static_range(cache.body // TILE):
            values = gl.load(codes + piece * TILE, mask=(rows >= 0)[:, None], other=0.0)
            loaded += (values, gl.load(scales + piece * TILE // cache.group, mask=rows >= 0, other=0))  # type: ignore[assignment]
    hopper.async_copy.commit_group()
    return loaded


@gluon.jit
def _unpack(body: gl.shared_memory_descriptor, loaded: tl.tuple) -> None:
    for piece in gl.static_range(len(loaded) // 2):
        values = loaded[2 * piece].to(gl.float32) * scale_values(loaded[2 * piece + 1])[:, None]
        body.slice(piece * TILE, TILE, 1).store(values.to(body.dtype))


@gluon.jit(do_not_specialize=["low"])
def attend(
    q: tl.tensor,
    q_tail: tl.tensor,
    cache: Stored,
    second: Stored,
    listed: tl.tensor,
    counts: tl.tensor,
    sink: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    STRIDES: tl.constexpr,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    begin()
    DTYPE: gl.constexpr = q.dtype.element_ty
    GATHER: gl.constexpr = gl.SliceLayout(1, COPY if cache.group == 0 else CODES)
    ROPE: gl.constexpr = cache.body + cache.tail > WIDTH  # the tail is no part of the value, and has its own buffers
    local, part, group = program(0) // (HEADS // TILE), gl.program_id(1), gl.program_id(0) % (HEADS // TILE) * TILE
    heads, copied = (
        group + gl.arange(0, TILE, gl.SliceLayout(1, SCORES)),
        group + gl.arange(0, TILE, gl.SliceLayout(1, COPY)),
    )
    target, start = (local * gl.num_programs(1) + part) * HEADS, part * SEGMENT
    end = gl.minimum(start + SEGMENT, gl.load(counts + local))
    if start >= end:
        if sums is not None:
            gl.store(sums + target + heads, gl.full([TILE], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES)))
        return

    queries = gl.allocate_shared_memory(DTYPE, [TILE, WIDTH], SHARED)
    bodies = gl.allocate_shared_memory(DTYPE, [2, TILE, WIDTH], SHARED)
    copy_rows(queries, q + (low + local) * STRIDES[0], copied, STRIDES[1])
    if ROPE:
        rope_queries = gl.allocate_shared_memory(DTYPE, [TILE, TILE], SHARED)
        tails = gl.allocate_shared_memory(DTYPE, [2, TILE, TILE], SHARED)
        copy_rows(rope_queries, q_tail + (low + local) * STRIDES[2], copied, STRIDES[3])
    listed += local * length
    places = listed + gl.arange(0, TILE, GATHER)
    tail = tails.index(0) if ROPE else bodies.index(0).slice(WIDTH - TILE, TILE, 1)
    _unpack(bodies.index(0), _request(bodies.index(0), tail, cache, second, start < WINDOW, gl.load(places + start)))
    ahead = gl.load(places + start + TILE, mask=start + TILE < end, other=-1)

    top = gl.full([TILE], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    mass, out = gl.zeros([TILE, 8], gl.float32, MASS), gl.zeros([TILE, WIDTH], gl.float32, OUT)
    if sink is not None:
        top, share = with_sink(top, gl.load(sink + heads, mask=part == 0, other=-float("inf")))
        mass += gl.convert_layout(share, MASS)
    ones = gl.full([TILE, 8], 1.0, DTYPE, gl.DotOperandLayout(1, MASS, 2))

    for index in range(start, end, TILE):
        this = index // TILE % 2
        body, upcoming = bodies.index(this), bodies.index(1 - this)
        visible = gl.load(listed + index + gl.arange(0, TILE, gl.SliceLayout(0, SCORES))) >= 0
        hopper.async_copy.wait_group(0)
        hopper.fence_async_shared()
        barrier()
        scores = gl.zeros([TILE, TILE], gl.float32, SCORES)
        scores = hopper.warpgroup_mma(queries, body.permute((1, 0)), scores, use_acc=False, is_async=True)
        if ROPE:
            scores = hopper.warpgroup_mma(rope_queries, tails.index(this).permute((1, 0)), scores, is_async=True)
        next_tail = tails.index(1 - this) if ROPE else upcoming.slice(WIDTH - TILE, TILE, 1)
        loaded = _request(upcoming, next_tail, cache, second, index + TILE < WINDOW, ahead)
        ahead = gl.load(places + index + 2 * TILE, mask=index + 2 * TILE < end, other=-1)

        top, p, fade = weigh(top, hopper.warpgroup_mma_wait(0, (scores,)), visible[None, :], scale, DTYPE)
        weights = gl.convert_layout(p, gl.DotOperandLayout(0, OUT, 2))
        mass = ampere.mma_v2(
            gl.convert_layout(weights, gl.DotOperandLayout(0, MASS, 2)), ones, mass * gl.convert_layout(fade, MASS)
        )
        mixed = hopper.warpgroup_mma(weights, body, out * gl.convert_layout(fade, OUT), is_async=True)
        _unpack(upcoming, loaded)
        out = hopper.warpgroup_mma_wait(0, (mixed, weights))[0]

    hopper.async_copy.wait_group(0)
    partial, log_sum = finish(
        gl.convert_layout(top, gl.SliceLayout(1, OUT)),
        gl.convert_layout(gl.max(mass, 1), gl.SliceLayout(1, OUT)),
        out,
        DTYPE,
    )
    barrier()
    queries.store(partial + 0.0)  # a merge would turn -0 into +0
    channels = gl.arange(0, WIDTH, gl.SliceLayout(0, COPY))
    gl.store(partials + ((target + copied) * WIDTH)[:, None] + channels[None, :], queries.load(COPY))
    if sums is not None:
        gl.store(sums + target + group + gl.arange(0, TILE, gl.SliceLayout(1, OUT)), log_sum)
