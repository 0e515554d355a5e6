"""Token-sparse attention in one stage on Hopper, for 64 heads at a time and values 512 wide.

It gives the bits of `latent_staged`, but gathers a row once. A program stays on its core, and has three warp groups.
One gathers. One computes the weights and the first half of the output, and hands the weights to the third for the rest.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from samebits.ops.kernels.formats import Stored
from samebits.ops.kernels.latent_feed import HALF, TILE, Item, Job, Ring, count_items, feed, locate, wait_for
from samebits.ops.kernels.launch import begin
from samebits.ops.kernels.partials import finish, weigh, with_sink
from samebits.ops.kernels.warps import SHARED, arrive, barriers, store_rows, sums_layout

SCORES, OUT = gl.constexpr(sums_layout(64)), gl.constexpr(sums_layout(256))
WEIGHTS = gl.constexpr(gl.DotOperandLayout(0, OUT.value, 2))
MASS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
LANES = gl.constexpr(gl.SliceLayout(1, OUT.value))
WIDTH = gl.constexpr(2 * HALF)


class Results(NamedTuple):
    sink: tl.tensor
    partials: tl.tensor
    sums: tl.tensor
    scale: tl.tensor


@gluon.jit
def _weights(job: Job, ring: Ring, places: tl.tensor, done: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """The new maximum and a tile's weights, which are also handed over."""
    scores, slot = gl.zeros([TILE, TILE], gl.float32, SCORES), done & 1
    wait_for(ring.full, done)
    hopper.fence_async_shared()  # in `feed`, this would wait for the next tile's loads
    for half in gl.static_range(2):
        keys = ring.halves.index(2 * slot + half).permute((1, 0))
        scores = hopper.warpgroup_mma(ring.queries.index(half), keys, scores, use_acc=half > 0, is_async=True)
    if job.rope:
        scores = hopper.warpgroup_mma(ring.rope_queries, ring.tails.index(slot).permute((1, 0)), scores, is_async=True)
    rows = gl.load(places + gl.arange(0, TILE, gl.SliceLayout(0, SCORES)))
    wait_for(ring.empty, done - 1)
    scores, top = hopper.warpgroup_mma_wait(0, (scores,)), gl.convert_layout(top, gl.SliceLayout(1, SCORES))
    top, p, _ = weigh(top, scores, (rows >= 0)[None, :], scale, ring.weights.dtype)
    ring.weights.store(p)
    ring.tops.store(top)
    arrive(ring.weighed.index(0))
    return gl.convert_layout(top, LANES), gl.convert_layout(p, WEIGHTS)


@gluon.jit
def _part(job: Job, ring: Ring, results: Results, item: Item, done: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """Half of a partial, its log-sum-exp, and the number of tiles that are then done."""
    heads, top = item.head + gl.arange(0, TILE, LANES), gl.full([TILE], -1e30, gl.float32, LANES)
    mass, out = gl.zeros([TILE, 8], gl.float32, MASS), gl.zeros([TILE, HALF], gl.float32, OUT)
    if results.sink is not None:
        live = (heads < job.heads) & (item.start == 0)
        top, share = with_sink(top, gl.load(results.sink + heads, mask=live, other=-float("inf")))
        mass += gl.convert_layout(share, MASS)
    ones = gl.full([TILE, 8], 1.0, ring.weights.dtype, gl.DotOperandLayout(1, MASS, 2))
    for index in range(item.start, item.end, TILE):
        if SIDE == 0:
            new_top, weights = _weights(job, ring, job.listed + item.row * job.length + index, done, top, results.scale)
        else:
            mbarrier.wait(ring.weighed.index(0), done & 1)
            new_top, weights = ring.tops.load(LANES), ring.weights.load(WEIGHTS)
        top, fade = new_top, gl.exp2(top - new_top)[:, None]
        left = gl.convert_layout(weights, gl.DotOperandLayout(0, MASS, 2))
        mass = ampere.mma_v2(left, ones, mass * gl.convert_layout(fade, MASS))
        mixed = hopper.warpgroup_mma(weights, ring.halves.index(2 * (done & 1) + SIDE), out * fade, is_async=True)
        out = hopper.warpgroup_mma_wait(0, (mixed, weights))[0]
        arrive(ring.empty.index(done & 1))
        done += 1
    partial, log_sum = finish(top, gl.convert_layout(gl.max(mass, 1), LANES), out, ring.weights.dtype)
    return partial + 0.0, log_sum, done  # a merge would turn -0 into +0


@gluon.jit
def _consume(job: Job, ring: Ring, results: Results, SIDE: tl.constexpr) -> None:
    done, parts, heads = 0, gl.cdiv(job.length, job.segment), gl.arange(0, TILE, LANES)
    for each in range(gl.program_id(0), count_items(job), gl.num_programs(0)):
        item = locate(job, each)
        partial, log_sum, done = _part(job, ring, results, item, done, SIDE)
        target = (item.row * parts + item.start // job.segment) * job.heads + item.head
        live = item.head + heads < job.heads
        if item.start < item.end:
            store_rows(results.partials + target * WIDTH + SIDE * HALF, heads, live, partial, WIDTH)
        if SIDE == 0 and results.sums is not None:
            gl.store(results.sums + target + heads, log_sum, mask=live)


@gluon.jit
def _run(
    q: tl.tensor, q_tail: tl.tensor, cache: Stored, second: Stored, job: Job, results: Results, STRIDES: tl.constexpr
) -> None:
    DTYPE: gl.constexpr = q.dtype.element_ty
    queries = gl.allocate_shared_memory(DTYPE, [2, TILE, HALF], SHARED)
    halves = gl.allocate_shared_memory(DTYPE, [4, TILE, HALF], SHARED)
    rope_queries, tails = queries, halves
    if job.rope:
        rope_queries = gl.allocate_shared_memory(DTYPE, [TILE, TILE], SHARED)
        tails = gl.allocate_shared_memory(DTYPE, [2, TILE, TILE], SHARED)
    weights = gl.allocate_shared_memory(DTYPE, [TILE, TILE], SHARED)
    tops = gl.allocate_shared_memory(gl.float32, [TILE], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ring = Ring(queries, rope_queries, halves, tails, weights, tops, barriers(2, 1), barriers(2, 2), barriers(1, 1))
    gl.warp_specialize(
        [
            (feed, (q, q_tail, cache, second, job, ring, STRIDES)),
            (_consume, (job, ring, results, gl.constexpr(0))),
            (_consume, (job, ring, results, gl.constexpr(1))),
        ],
        [4, 4],
        [208, 176],  # with fewer, ptxas waits for each product before it starts the next
    )


@gluon.jit(do_not_specialize=["low", "rows"])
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
    rows: tl.tensor,
    STRIDES: tl.constexpr,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    begin()
    q += low.to(gl.int64) * STRIDES[0]
    if q_tail is not None:
        q_tail += low.to(gl.int64) * STRIDES[2]
    ROPE: gl.constexpr = cache.body + cache.tail > WIDTH
    _run(
        *(q, q_tail, cache, second),
        Job(listed, counts, rows, length, WINDOW, SEGMENT, HEADS, ROPE),
        Results(sink, partials, sums, scale),
        STRIDES,
    )
