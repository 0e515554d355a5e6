"""Token-sparse attention in one stage on Hopper, for 64 heads at a time and values 512 wide.

It gives the bits of `latent_staged`, but gathers a row once. A program stays on its core, and has three warp groups.
One gathers. One computes the weights and the first half of the output, and hands the weights to the third for the rest.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from samebits.ops.kernels.formats import Stored
from samebits.ops.kernels.latent_feed import HALF, TILE, Item, Job, Ring, count_items, feed, locate, wait_for
from samebits.ops.kernels.launch import begin
from samebits.ops.kernels.partials import finish, weigh, with_sink
from samebits.ops.kernels.warps import MASS, SHARED, add_mass, arrive, barriers, store_rows, sums_layout

SCORES, OUT = gl.constexpr(sums_layout(64)), gl.constexpr(sums_layout(256))
WEIGHTS = gl.constexpr(gl.DotOperandLayout(0, OUT.value, 2))


class Results(NamedTuple):
    sink: tl.tensor
    partials: tl.tensor
    sums: tl.tensor
    scale: tl.tensor


@gluon.jit
def _weights(job: Job, ring: Ring, places: tl.tensor, done: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tuple:
    scores, slot = gl.zeros([TILE, TILE], gl.float32, SCORES), done & 1
    wait_for(ring.full, done)
    hopper.fence_async_shared()
    for half in gl.static_range(2):
        keys = ring.halves.index(2 * slot + half).permute((1, 0))
        scores = hopper.warpgroup_mma(ring.queries.index(half), keys, scores, use_acc=half > 0, is_async=True)
    if job.rope:
        scores = hopper.warpgroup_mma(ring.rope_queries, ring.tails.index(slot).permute((1, 0)), scores, is_async=True)
    rows = gl.load(places + gl.arange(0, TILE, gl.SliceLayout(0, SCORES)))
    wait_for(ring.empty, done - 1)
    top, p, fade = weigh(top, hopper.warpgroup_mma_wait(0, (scores,)), (rows >= 0)[None, :], scale, ring.weights.dtype)
    ring.weights.store(p)
    ring.fades.store(gl.max(fade, 1))
    arrive(ring.weighed.index(0))
    return top, gl.convert_layout(p, WEIGHTS), gl.convert_layout(fade, OUT)


@gluon.jit
def _consume(job: Job, ring: Ring, results: Results, SIDE: tl.constexpr) -> None:
    done, parts = 0, gl.cdiv(job.length, job.segment)
    for each in range(gl.program_id(0), count_items(job), gl.num_programs(0)):
        item = locate(job, each)
        heads = item.head + gl.arange(0, TILE, gl.SliceLayout(1, SCORES))
        top = gl.full([TILE], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
        mass, out = gl.zeros([TILE, 8], gl.float32, MASS), gl.zeros([TILE, HALF], gl.float32, OUT)
        if results.sink is not None:
            logits = gl.load(results.sink + heads, mask=(heads < job.heads) & (item.part == 0), other=-float("inf"))
            top, share = with_sink(top, logits)
            mass += gl.convert_layout(share, MASS)
        for index in range(item.start, item.end, TILE):
            if SIDE == 0:
                places = job.listed + item.row * job.length + index
                top, weights, fade = _weights(job, ring, places, done, top, results.scale)
            else:
                mbarrier.wait(ring.weighed.index(0), done & 1)
                weights, fade = ring.weights.load(WEIGHTS), ring.fades.load(gl.SliceLayout(1, OUT))[:, None]
            mass = add_mass(weights, mass, fade)
            mixed = hopper.warpgroup_mma(weights, ring.halves.index(2 * (done & 1) + SIDE), out * fade, is_async=True)
            out = hopper.warpgroup_mma_wait(0, (mixed, weights))[0]
            arrive(ring.empty.index(done & 1))
            done += 1

        ROWS: gl.constexpr = gl.SliceLayout(1, OUT)
        total = gl.convert_layout(gl.max(mass, 1), ROWS)
        partial, log_sum = finish(gl.convert_layout(top, ROWS), total, out, ring.weights.dtype)
        own = item.head + gl.arange(0, TILE, ROWS)
        target = (item.row * parts + item.part) * job.heads
        if item.start < item.end:
            # A merge would turn -0 into +0.
            store_rows(results.partials + target * (2 * HALF) + SIDE * HALF, own, own < job.heads, partial + 0.0, 2 * HALF)
        if SIDE == 0 and results.sums is not None:
            gl.store(results.sums + target + own, log_sum, mask=own < job.heads)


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
    fades = gl.allocate_shared_memory(gl.float32, [TILE], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ring = Ring(queries, rope_queries, halves, tails, weights, fades, barriers(2, 1), barriers(2, 2), barriers(1, 1))
    gl.warp_specialize(
        [
            (feed, (q, q_tail, cache, second, job, ring, STRIDES)),
            (_consume, (job, ring, results, gl.constexpr(0))),
            (_consume, (job, ring, results, gl.constexpr(1))),
        ],
        [4, 4],
        [208, 176],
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
    ROPE: gl.constexpr = cache.body + cache.tail > 2 * HALF
    _run(
        *(q, q_tail, cache, second),
        Job(listed, counts, rows, length, WINDOW, SEGMENT, HEADS, ROPE),
        Results(sink, partials, sums, scale),
        STRIDES,
    )
