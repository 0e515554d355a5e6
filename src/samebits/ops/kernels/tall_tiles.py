"""What the warp groups of `tall` share: the list of tiles, and the ring of operands in shared memory."""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon

from samebits.ops.kernels.product import place

SLAB = gl.constexpr(64)  # rows of one tensor-core step
SLABS = gl.constexpr(4)
HEIGHT = gl.constexpr(SLAB * SLABS)
WIDTH = gl.constexpr(128)
STAGES = gl.constexpr(4)


class Job(NamedTuple):
    listed: tl.tensor  # for experts: the number of tiles, then for each its expert, its pairs and their first place
    rows: tl.tensor
    first: tl.tensor  # the stack's first expert
    N: tl.tensor
    steps: tl.tensor  # along K
    transposed: tl.constexpr


class Ring(NamedTuple):
    """A stage has `landed`, is `full` once it is prepared, and `empty` once both consumers are done with it."""

    rows: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor  # with FP8 inputs: each row's, for each block of weights in the tile
    exponents: gl.shared_memory_descriptor  # with FP4 that is widened: a word of scales for each row
    landed: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Tile(NamedTuple):
    matrix: tl.tensor  # in the stack
    row: tl.tensor
    count: tl.tensor
    column: tl.tensor


@gluon.jit
def bands(job: Job) -> tl.tensor:
    """The number of tiles along the rows."""
    return gl.load(job.listed) if job.listed is not None else gl.cdiv(job.rows, HEIGHT)


@gluon.jit
def locate(job: Job, index: tl.tensor, down: tl.tensor) -> Tile:
    m, n = place(index, down, gl.cdiv(job.N, WIDTH))
    if job.listed is not None:
        entry = job.listed + 4 + 4 * m
        return Tile(gl.load(entry) - job.first, gl.load(entry + 2), gl.load(entry + 1), n * WIDTH)
    else:
        return Tile(m * 0, m * HEIGHT, gl.minimum(job.rows - m * HEIGHT, HEIGHT), n * WIDTH)


@gluon.jit
def phase(done: tl.tensor) -> tl.tensor:
    """Of a stage's barriers, after so many steps."""
    return ((done & STAGES) != 0).to(gl.int32)


@gluon.jit
def slot_of(ring: Ring, done: tl.tensor) -> tl.tensor:
    """Among `weights`, which may be fewer than the stages."""
    return (done.to(gl.uint32) % ring.weights.shape[0]).to(gl.int32)
