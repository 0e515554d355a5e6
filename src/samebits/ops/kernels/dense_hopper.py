"""Dense attention's prefill on Hopper. It gives the bits of `dense`.

One warp group copies tiles of keys and values in turn into a ring. Two more have half of the rows each, and weigh a
tile while the tensor cores mix the one before it, which Triton's schedule does not.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from samebits.ops.kernels.dense_feed import KEYS, Job, Ring, feed, landed, place_of, release
from samebits.ops.kernels.formats import Stored
from samebits.ops.kernels.launch import begin
from samebits.ops.kernels.paged import Places, query_tile
from samebits.ops.kernels.partials import finish, weigh
from samebits.ops.kernels.warps import (
    GATHER,
    SHARED,
    barrier,
    barriers,
    copy_rows,
    shared_ones,
    start_mass,
    store_rows,
    sums_layout,
)

ROWS = gl.constexpr(64)  # for each warp group
SCORES, TOTAL = gl.constexpr(sums_layout(128)), gl.constexpr(sums_layout(8))


class Results(NamedTuple):
    partials: tl.tensor
    sums: tl.tensor
    low: tl.tensor
    parts: tl.tensor


@gluon.jit
def _score(job: Job, ring: Ring, queries: gl.shared_memory_descriptor, key: tl.tensor) -> tl.tensor:
    zeros = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    keys = landed(job, ring, key, 0).permute((1, 0))
    return hopper.warpgroup_mma(queries, keys, zeros, use_acc=False, is_async=True)


@gluon.jit
def _mix(
    job: Job, ring: Ring, key: tl.tensor, weights: tl.tensor, fade: tl.tensor, mass: tl.tensor, out: tl.tensor
) -> tl.tuple:
    """Start to add a tile that has landed."""
    out, mass = out * gl.convert_layout(fade, out.type.layout), mass * gl.convert_layout(fade, TOTAL)
    mass = start_mass(weights, ring.ones, mass)
    return mass, hopper.warpgroup_mma(weights, ring.tiles.index(place_of(job, key, 1)[0]), out, is_async=True), weights


@gluon.jit
def _consume(
    q: tl.tensor,
    queries: gl.shared_memory_descriptor,
    scale: tl.tensor,
    results: Results,
    job: Job,
    ring: Ring,
    FIRST: tl.constexpr,
) -> None:
    WIDTH: gl.constexpr = queries.shape[1]
    OUT: gl.constexpr = sums_layout(WIDTH)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    copied = FIRST + gl.arange(0, ROWS, gl.SliceLayout(1, GATHER))
    wanted = job.first + copied // job.group < job.stop
    source = gl.where(wanted, copied // job.group * job.heads * job.group + copied % job.group, -1)
    copy_rows(queries, q + (job.first.to(gl.int64) * job.heads + job.head) * job.group * WIDTH, source, WIDTH)
    hopper.async_copy.commit_group()
    hopper.async_copy.wait_group(0)
    hopper.fence_async_shared()
    barrier()
    tokens = gl.minimum((FIRST + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))) // job.group, job.stop - job.first - 1)
    reach, keys = (job.earliest + tokens)[:, None], gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :]
    for start in range(job.start, job.end, job.segment):
        end = gl.minimum(start + job.segment, job.end)
        diagonal = gl.maximum(gl.minimum(end, (job.earliest + 1) // KEYS * KEYS), start + KEYS)
        top = gl.full([ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
        mass, out = gl.zeros([ROWS, 8], gl.float32, TOTAL), gl.zeros([ROWS, WIDTH], gl.float32, OUT)
        scores = hopper.warpgroup_mma_wait(0, (_score(job, ring, queries, start),))
        release(job, ring, start, 0)
        top, wide, fade = weigh(top, scores, keys <= reach - start, scale, gl.float32)
        landed(job, ring, start, 1)
        for tail in gl.static_range(2):
            for key in range(diagonal if tail else start + KEYS, end if tail else diagonal, KEYS):
                weights = gl.convert_layout(wide.to(queries.dtype), LEFT)
                running = _score(job, ring, queries, key)
                mixing = _mix(job, ring, key - KEYS, weights, fade, mass, out)
                scores = hopper.warpgroup_mma_wait(2, (running,))
                release(job, ring, key, 0)
                top, wide, fade = weigh(top, scores, keys <= reach - key if tail else None, scale, gl.float32)
                landed(job, ring, key, 1)  # its branch also keeps ptxas from waiting for the mix before it weighs
                mass, out, _, wide = hopper.warpgroup_mma_wait(0, mixing + (wide,))  # noqa: RUF005
                release(job, ring, key - KEYS, 1)
        hopper.fence_async_shared()
        mixing = _mix(job, ring, end - 1, gl.convert_layout(wide.to(queries.dtype), LEFT), fade, mass, out)
        mass, out, _ = hopper.warpgroup_mma_wait(0, mixing)
        release(job, ring, end - 1, 1)

        LANES: gl.constexpr = gl.SliceLayout(1, OUT)
        total = gl.convert_layout(gl.max(mass, 1), LANES)
        partial, log_sum = finish(gl.convert_layout(top, LANES), total, out, queries.dtype)
        targets, live = _targets(job, results, start // job.segment, FIRST + gl.arange(0, ROWS, LANES))
        store_rows(results.partials, targets, live, partial + 0.0, WIDTH)  # a merge would turn -0 into +0
        if results.sums is not None:
            gl.store(results.sums + targets, log_sum, mask=live)


@gluon.jit
def _targets(job: Job, results: Results, part: tl.tensor, lanes: tl.tensor) -> tl.tuple:
    rows = job.first + lanes // job.group
    owners = (rows - results.low) * job.heads + job.head
    return (owners * results.parts + part) * job.group + lanes % job.group, rows < job.stop


@gluon.jit
def _run(
    q: tl.tensor,
    k: "tma.tensor_descriptor",
    v: "tma.tensor_descriptor",
    values: tl.tensor,
    at: Places,
    sequence: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    share: tl.tensor,
    results: Results,
    job: Job,
) -> None:
    if results.sums is not None:
        lanes, first = gl.arange(0, 2 * ROWS, gl.BlockedLayout([1], [32], [4], [0])), gl.program_id(1) * share
        for part in range(gl.maximum(first, gl.cdiv(job.end, job.segment)), gl.minimum(first + share, results.parts)):
            targets, live = _targets(job, results, part, lanes)
            gl.store(results.sums + targets, -float("inf"), mask=live)
    if job.start < job.end:
        WIDTH: gl.constexpr = k.block_shape[1]
        queries, ones = gl.allocate_shared_memory(k.dtype, [2, ROWS, WIDTH], SHARED), shared_ones(KEYS, k.dtype)
        tiles = gl.allocate_shared_memory(k.dtype, [4, KEYS, WIDTH], SHARED)
        ring = Ring(tiles, barriers(4, 1), barriers(4, 2), ones)
        gl.warp_specialize(
            [
                (feed, (k, v, values, at, sequence, slots, job, ring)),
                (_consume, (q, queries.index(0), scale, results, job, ring, gl.constexpr(0))),
                (_consume, (q, queries.index(1), scale, results, job, ring, ROWS)),
            ],
            [4, 4],
            [232, 232],
        )


@gluon.jit(do_not_specialize=["sequences", "low", "high", "parts", "share"])
def attend(
    q: tl.tensor,
    k: "tma.tensor_descriptor",
    v: "tma.tensor_descriptor",
    values: Stored,
    partials: tl.tensor,
    sums: tl.tensor,
    at: Places,
    sequences: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    parts: tl.tensor,
    share: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    SEGMENT: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    begin()
    # Late tiles have the most keys, so they go first.
    tile = (gl.num_programs(0) - 1 - gl.program_id(0)) // HEADS
    sequence, first, stop = query_tile(at, tile, sequences, low, high, 2 * ROWS // GROUP)
    if first < stop:
        earliest, start = gl.load(at.positions + first), gl.program_id(1) * share * SEGMENT
        end = gl.minimum(start + share * SEGMENT, earliest + stop - first)
        _run(
            *(q, k, v, values.data, at, sequence, slots, scale, share),
            Results(partials, sums, low, parts),
            Job(gl.program_id(0) % HEADS, first, stop, earliest, start, end, SEGMENT, HEADS, GROUP),
        )
