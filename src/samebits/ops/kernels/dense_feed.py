"""What the warp groups of `dense_hopper` share, and the one among them that copies keys and values."""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from samebits.ops.kernels.paged import Places, slot_of
from samebits.ops.kernels.warps import (
    GATHER,
    arrive,
    copy_rows,
    filled,
    load_bulk,
)

KEYS = gl.constexpr(128)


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
    """Two tiles of keys and two of values. One is `empty` once every warp group is done with it."""

    tiles: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor


@gluon.jit
def place_of(job: Job, key: tl.tensor, VALUES: tl.constexpr) -> tl.tuple:
    """In the ring, and the phase of its barriers."""
    done = (key - job.start) >> 7
    return (done & 1) * 2 + VALUES, done >> 1 & 1


@gluon.jit
def landed(job: Job, ring: Ring, key: tl.tensor, VALUES: tl.constexpr) -> gl.shared_memory_descriptor:
    place, phase = place_of(job, key, VALUES)
    mbarrier.wait(ring.full.index(place), phase)
    return ring.tiles.index(place)


@gluon.jit
def release(job: Job, ring: Ring, key: tl.tensor, VALUES: tl.constexpr) -> None:
    arrive(ring.empty.index(place_of(job, key, VALUES)[0]))


@gluon.jit
def feed(
    k: "tma.tensor_descriptor",
    v: "tma.tensor_descriptor",
    values: tl.tensor,
    at: Places,
    sequence: tl.tensor,
    slots: tl.tensor,
    job: Job,
    ring: Ring,
) -> None:
    WIDTH: gl.constexpr = v.block_shape[1]
    for key in range(job.start, job.end, KEYS):
        row = job.head * slots + slot_of(at, sequence, key)
        for VALUES in gl.static_range(2):
            place, phase = place_of(job, key, VALUES)
            tile, full = ring.tiles.index(place), ring.full.index(place)
            mbarrier.wait(ring.empty.index(place), phase ^ 1)
            if VALUES == 1 and key + KEYS > job.end:
                # Values past the end may be NaN, which a weight of zero would not hide.
                keys = gl.arange(0, KEYS, gl.SliceLayout(1, GATHER))
                copy_rows(tile, values + row.to(gl.int64) * WIDTH, gl.where(keys < job.end - key, keys, -1), WIDTH)
                filled(full)
            else:
                mbarrier.expect(full, k.block_type.nbytes)
                load_bulk(v if VALUES == 1 else k, [row, 0], full, tile)
