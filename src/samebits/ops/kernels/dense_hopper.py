"""Dense attention's prefill on Hopper. It gives the bits of `dense`.

One warp group copies tiles of keys and values in turn into a ring. Two more have half of the rows each, and weigh a
tile while the tensor cores mix the one before it, which Triton's schedule does not.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from samebits.ops.kernels.launch import begin
from samebits.ops.kernels.paged import Places, query_tile, slot_of
from samebits.ops.kernels.partials import finish, weigh
from samebits.ops.kernels.warps import (
    GATHER,
    MASS,
    SHARED,
    add_mass,
    arrive,
    barrier,
    barriers,
    copy_rows,
    filled,
    load_bulk,
    store_rows,
    sums_layout,
)

KEYS, ROWS = gl.constexpr(128), gl.constexpr(64)
SCORES, TOTAL = gl.constexpr(sums_layout(128)), gl.constexpr(sums_layout(8))
MODE = gl.constexpr(0)


class Job(NamedTuple):
    """A tile of queries, and the keys from `start` to `end`, which are whole parts but for the last."""

    head: tl.tensor
    first: tl.tensor  # row
    stop: tl.tensor
    earliest: tl.tensor  # position
    start: tl.tensor
    end: tl.tensor
    segment: tl.constexpr
    heads: tl.constexpr
    group: tl.constexpr


class Ring(NamedTuple):
    tiles: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor


class Results(NamedTuple):
    partials: tl.tensor
    sums: tl.tensor
    low: tl.tensor
    parts: tl.tensor


@gluon.jit
def _place(job: Job, key: tl.tensor, VALUES: tl.constexpr) -> tl.tuple:
    """In the ring, and the phase of its barriers."""
    done = (key - job.start) >> 7
    return (done & 1) * 2 + VALUES, done >> 1 & 1


@gluon.jit
def _feed(
    k: "tma.tensor_descriptor",
    v: "tma.tensor_descriptor",
    values: tl.tensor,
    at: Places,
    sequence: tl.tensor,
    slots: tl.tensor,
    job: Job,
    ring: Ring,
) -> None:
    for key in range(job.start, job.end, KEYS):
        row = job.head * slots + slot_of(at, sequence, key)
        for VALUES in gl.static_range(2):
            place, phase = _place(job, key, VALUES)
            mbarrier.wait(ring.empty.index(place), phase ^ 1)
            if VALUES == 1 and key + KEYS > job.end:  # values past the end may be NaN, which a weight of zero would not hide
                keys = gl.arange(0, KEYS, gl.SliceLayout(1, GATHER))
                WIDTH: gl.constexpr = v.block_shape[1]
                copy_rows(ring.tiles.index(place), values + row.to(gl.int64) * WIDTH, gl.where(keys < job.end - key, keys, -1), WIDTH)
                filled(ring.full.index(place))
            else:
                mbarrier.expect(ring.full.index(place), k.block_type.nbytes)
                load_bulk(v if VALUES == 1 else k, [row, 0], ring.full.index(place), ring.tiles.index(place))


@gluon.jit
def _landed(job: Job, ring: Ring, key: tl.tensor, VALUES: tl.constexpr) -> gl.shared_memory_descriptor:
    place, phase = _place(job, key, VALUES)
    mbarrier.wait(ring.full.index(place), phase)
    return ring.tiles.index(place)


@gluon.jit
def _score(job: Job, ring: Ring, queries: gl.shared_memory_descriptor, key: tl.tensor) -> tl.tensor:
    zeros = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    return hopper.warpgroup_mma(queries, _landed(job, ring, key, 0).permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _mix(ring: Ring, values: gl.shared_memory_descriptor, p: tl.tensor, fade: tl.tensor, mass: tl.tensor, out: tl.tensor) -> tl.tuple:
    out *= gl.convert_layout(fade, out.type.layout)
    if MODE == 0:
        mass *= gl.convert_layout(fade, TOTAL)
        mass = hopper.warpgroup_mma(gl.convert_layout(p, gl.DotOperandLayout(0, TOTAL, 2)), ring.ones.permute((1, 0)), mass, is_async=True)
    return mass, hopper.warpgroup_mma(p, values, out, is_async=True)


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
    source = gl.where(job.first + copied // job.group < job.stop, copied // job.group * job.heads * job.group + copied % job.group, -1)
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
        mass, out = gl.zeros([ROWS, 8], gl.float32, TOTAL if MODE == 0 else MASS), gl.zeros([ROWS, WIDTH], gl.float32, OUT)
        scores = hopper.warpgroup_mma_wait(0, (_score(job, ring, queries, start),))
        arrive(ring.empty.index(_place(job, start, 0)[0]))
        top, wide, fade = weigh(top, scores, keys <= reach - start, scale, gl.float32)
        _landed(job, ring, start, 1)
        for tail in gl.static_range(2):
            for key in range(diagonal if tail else start + KEYS, end if tail else diagonal, KEYS):
                weights = gl.convert_layout(wide.to(queries.dtype), LEFT)
                if MODE == 1:
                    mass = add_mass(weights, mass, fade)
                running = _score(job, ring, queries, key)
                massed, mixed = _mix(ring, ring.tiles.index(_place(job, key - KEYS, 1)[0]), weights, fade, mass, out)
                scores = hopper.warpgroup_mma_wait(2 if MODE == 0 else 1, (running,))
                arrive(ring.empty.index(_place(job, key, 0)[0]))
                top, wide, fade = weigh(top, scores, keys <= reach - key if tail else None, scale, gl.float32)
                _landed(job, ring, key, 1)  # its branch also keeps ptxas from waiting before it weighs
                if MODE == 0:
                    mass, out, _, wide = hopper.warpgroup_mma_wait(0, (massed, mixed, weights, wide))
                else:
                    out, _, wide = hopper.warpgroup_mma_wait(0, (mixed, weights, wide))
                arrive(ring.empty.index(_place(job, key - KEYS, 1)[0]))
        last = (end - 1) // KEYS * KEYS
        values, weights = ring.tiles.index(_place(job, last, 1)[0]), gl.convert_layout(wide.to(queries.dtype), LEFT)
        hopper.fence_async_shared()
        if MODE != 0:
            mass = add_mass(weights, mass, fade)
        massed, mixed = _mix(ring, values, weights, fade, mass, out)
        if MODE == 0:
            mass, out, _ = hopper.warpgroup_mma_wait(0, (massed, mixed, weights))
        else:
            out, _ = hopper.warpgroup_mma_wait(0, (mixed, weights))
        arrive(ring.empty.index(_place(job, last, 1)[0]))

        LANES: gl.constexpr = gl.SliceLayout(1, OUT)
        partial, log_sum = finish(gl.convert_layout(top, LANES), gl.convert_layout(gl.max(mass, 1), LANES), out, queries.dtype)
        targets, live = _targets(job, results, start // job.segment, FIRST + gl.arange(0, ROWS, LANES))
        store_rows(results.partials, targets, live, partial + 0.0, WIDTH)  # a merge would turn -0 into +0
        if results.sums is not None:
            gl.store(results.sums + targets, log_sum, mask=live)


@gluon.jit
def _targets(job: Job, results: Results, part: tl.tensor, lanes: tl.tensor) -> tl.tuple:
    rows = job.first + lanes // job.group
    return (((rows - results.low) * job.heads + job.head) * results.parts + part) * job.group + lanes % job.group, rows < job.stop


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
        queries = gl.allocate_shared_memory(k.dtype, [2, ROWS, WIDTH], SHARED)
        ones = gl.allocate_shared_memory(k.dtype, [8, KEYS], SHARED, gl.full([8, KEYS], 1.0, k.dtype, GATHER))
        ring = Ring(gl.allocate_shared_memory(k.dtype, [4, KEYS, WIDTH], SHARED), barriers(4, 1), barriers(4, 2), ones)
        gl.warp_specialize(
            [
                (_feed, (k, v, values, at, sequence, slots, job, ring)),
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
    values: tl.tensor,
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
            *(q, k, v, values, at, sequence, slots, scale, share),
            Results(partials, sums, low, parts),
            Job(gl.program_id(0) % HEADS, first, stop, earliest, start, end, SEGMENT, HEADS, GROUP),
        )
