"""The warps of `tall` that fill the ring. FP8 that meets FP8 is only copied, and any other weight is then decoded."""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from samebits.ops.kernels.formats import scale_values
from samebits.ops.kernels.scaled import Scales, decoded, gcd, scales_at, widened
from samebits.ops.kernels.tall_tiles import (
    HEIGHT,
    SLAB,
    SLABS,
    STAGES,
    WIDTH,
    Job,
    Ring,
    Tile,
    bands,
    locate,
    phase,
    slot_of,
)
from samebits.ops.kernels.warps import barrier, by_rows, load_async, load_bulk


@gluon.jit
def _input_scales(scales: Scales, job: Job, tile: Tile, step: tl.tensor) -> tl.tensor:
    """Pointers."""
    rows = gl.arange(0, HEIGHT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    return scales.inputs + step.to(gl.int64) * job.rows + tile.row + rows


@gluon.jit
def _copy_scales(scales: Scales, job: Job, ring: Ring, tile: Tile, step: tl.tensor, stage: tl.tensor) -> None:
    """They are too narrow for bulk copies. The stage has not landed until they have."""
    rows = tile.column + gl.arange(0, WIDTH, gl.BlockedLayout([1], [32], [1], [0]))
    words = scales.blocks.to(gl.pointer_type(gl.int32)) + tile.matrix.to(gl.int64) * job.N * job.steps + step
    load_async(ring.exponents.index(stage), words + gl.minimum(rows, job.N - 1) * job.steps)
    load_async(ring.factors.index(stage), _input_scales(scales, job, tile, step))
    hopper.async_copy.mbarrier_arrive(ring.landed.index(stage))


@gluon.jit
def copy(x: "tma.tensor_descriptor", w: "tma.tensor_descriptor", scales: Scales, job: Job, ring: Ring) -> None:
    """Only the slabs that have rows are read."""
    DEPTH: gl.constexpr = x.block_shape[1]
    down, done = bands(job), 0
    for index in range(gl.program_id(0), down * gl.cdiv(job.N, WIDTH), gl.num_programs(0)):
        tile = locate(job, index, down)
        for step in range(job.steps):
            stage, slabs = done & STAGES - 1, gl.cdiv(tile.count, SLAB)
            landed = ring.landed.index(stage)
            if job.transposed:
                corner = (tile.matrix * job.steps + step) * DEPTH, tile.column // WIDTH * w.block_shape[1]
            else:
                corner = tile.matrix * job.N + tile.column, step * w.block_shape[1]
            mbarrier.wait(ring.empty.index(stage), phase(done) ^ 1)
            if scales.packed and scales.widened:
                _copy_scales(scales, job, ring, tile, step, stage)
            for slab in gl.static_range(SLABS):
                mbarrier.expect(landed, (slab + 1) * x.block_type.nbytes + w.block_type.nbytes, pred=slabs == slab + 1)
            load_bulk(w, corner, landed, ring.codes.index(stage))
            for some in range(slabs):
                target = ring.rows.index(stage * SLABS + some)
                load_bulk(x, [tile.row + some * SLAB, step * DEPTH], landed, target)
            done += 1


@gluon.jit
def _scales(scales: Scales, job: Job, ring: Ring, tile: Tile, step: tl.tensor) -> tl.tensor:
    ROWS: gl.constexpr = ring.weights.shape[1]
    COLUMNS: gl.constexpr = ring.weights.shape[2]
    RUN: gl.constexpr = gcd(scales.columns, COLUMNS * ROWS // 128)
    LAYOUT: gl.constexpr = by_rows(ROWS, COLUMNS // RUN)
    rows, runs = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS // RUN, gl.SliceLayout(0, LAYOUT))
    if job.transposed:
        return scales_at(scales, tile.matrix, step * ROWS + rows, rows >= 0, tile.column, runs, RUN)
    else:
        return scales_at(scales, tile.matrix, tile.column + rows, tile.column + rows < job.N, step * COLUMNS, runs, RUN)


@gluon.jit
def _for_each(scales: tl.tensor, codes: tl.tensor) -> tl.tensor:
    for _ in gl.static_range((codes.shape[1] // scales.shape[1]).bit_length() - 1):
        scales = gl.join(scales, scales).reshape(scales.shape[0], 2 * scales.shape[1])
    return gl.convert_layout(scales, codes.type.layout, assert_trivial=True)


@gluon.jit
def _ready(ring: Ring, done: tl.tensor) -> None:
    barrier()
    mbarrier.arrive(ring.full.index(done & STAGES - 1))


@gluon.jit
def _decode(scales: Scales, job: Job, ring: Ring, tile: Tile, done: tl.tensor) -> None:
    """To the model's dtype. Scales are read one step ahead."""
    ahead = _scales(scales, job, ring, tile, 0)
    for step in range(job.steps):
        stage, own = done + step & STAGES - 1, ahead
        ahead = _scales(scales, job, ring, tile, gl.minimum(step + 1, job.steps - 1))
        mbarrier.wait(ring.landed.index(stage), phase(done + step))
        codes = ring.codes.index(stage).load(by_rows(ring.codes.shape[1], ring.codes.shape[2]))
        own = _for_each(own, codes)
        factors = scale_values(own) if scales.bits == 8 else own  # here, FP8 is scaled faster in fp32
        ring.weights.index(stage).store(decoded(scales, codes, factors, ring.weights.dtype))
        hopper.fence_async_shared()
        _ready(ring, done + step)


@gluon.jit
def _widen(scales: Scales, job: Job, ring: Ring, tile: Tile, done: tl.tensor) -> None:
    LAYOUT: gl.constexpr = by_rows(WIDTH, 16)
    rows, shifts = (
        tile.column + gl.arange(0, WIDTH, gl.SliceLayout(1, LAYOUT)),
        gl.arange(0, 16, gl.SliceLayout(0, LAYOUT)) // 4 * 8,
    )
    tops = gl.load(scales.tops + tile.matrix.to(gl.int64) * job.N + rows, mask=rows < job.N, other=0)
    for step in range(job.steps):
        stage, before = done + step & STAGES - 1, done + step - ring.weights.shape[0]
        mbarrier.wait(ring.landed.index(stage), phase(done + step))
        mbarrier.wait(ring.empty.index(before & STAGES - 1), phase(before))
        own = ring.exponents.index(stage).load(rows.type.layout)[:, None] >> shifts[None, :] & 0xFF
        ring.weights.index(slot_of(ring, done + step)).store(widened(ring.codes.index(stage).load(LAYOUT), own, tops))
        hopper.fence_async_shared()
        _ready(ring, done + step)


@gluon.jit
def _both_scales(scales: Scales, job: Job, tile: Tile, step: tl.tensor) -> tl.tuple:
    """Those of the inputs, then that of each block of weights in the tile."""
    found: tl.tuple = (gl.load(_input_scales(scales, job, tile, step)),)
    for i in gl.static_range(WIDTH // scales.rows):
        block = tile.matrix.to(gl.int64) * scales.height + gl.minimum(tile.column // scales.rows + i, scales.height - 1)
        found += (gl.load(scales.blocks + block * scales.width + step),)
    return found


@gluon.jit
def _set_factors(scales: Scales, job: Job, ring: Ring, tile: Tile, done: tl.tensor) -> None:
    BLOCKS: gl.constexpr = WIDTH // scales.rows
    ahead = _both_scales(scales, job, tile, done * 0)
    for step in range(job.steps):
        stage, own = done + step & STAGES - 1, ahead
        ahead = _both_scales(scales, job, tile, gl.minimum(step + 1, job.steps - 1))
        mbarrier.wait(ring.landed.index(stage), phase(done + step))
        for i in gl.static_range(BLOCKS):
            ring.factors.index(stage * BLOCKS + i).store(own[0] * scale_values(own[1 + i]))
        _ready(ring, done + step)


@gluon.jit
def prepare(scales: Scales, job: Job, ring: Ring) -> None:
    """Take stages from landed to full, so that the consumers neither decode nor wait for memory."""
    down, done = bands(job), 0
    for index in range(gl.program_id(0), down * gl.cdiv(job.N, WIDTH), gl.num_programs(0)):
        tile = locate(job, index, down)
        if not scales.packed:
            _decode(scales, job, ring, tile, done)
        elif scales.widened:
            _widen(scales, job, ring, tile, done)
        else:
            _set_factors(scales, job, ring, tile, done)
        done += job.steps
