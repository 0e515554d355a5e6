"""The two warp groups of `tall` that multiply, as `chains` does. Each takes every other slab of a tile."""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from samebits.ops.kernels.chains import settled
from samebits.ops.kernels.launch import aligned, constant, member
from samebits.ops.kernels.product import NO_SLOT, STEP, factor_of, slots_of
from samebits.ops.kernels.scaled import Scales, widened_scale
from samebits.ops.kernels.tall_tiles import SLAB, SLABS, STAGES, WIDTH, Job, Ring, Tile, bands, locate, phase, slot_of
from samebits.ops.kernels.tiles import Adapted
from samebits.ops.kernels.warps import adjacent, barrier

# A thread gets 8 adjacent columns by two shuffles. In one go, the compiler would use shared memory, which is full.
HALFWAY, STORED = gl.constexpr(adjacent(WIDTH.value, 16, [8, 4])), gl.constexpr(adjacent(WIDTH.value, 4, [8, 16]))


class Output(NamedTuple):
    out: tl.tensor
    bias: tl.tensor  # if `biased`
    order: tl.tensor  # for experts
    biased: tl.constexpr
    slots: tl.constexpr
    scattered: tl.constexpr  # a sorted pair goes to its own index


def output_of(
    out: Tensor, bias: Tensor | None, order: Tensor | None = None, slots: int = 1, scattered: bool = False
) -> Output:
    options = map(constant, (bias is not None, slots, scattered))
    return Output(out, member(bias if bias is None else aligned(bias)), member(order), *options)


@gluon.constexpr_function
def _sums(bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 256 // bits])


@gluon.jit
def _release(ring: Ring, done: tl.tensor, wanted: tl.tensor) -> None:
    barrier()
    mbarrier.arrive(ring.empty.index(done & STAGES - 1), pred=wanted)


@gluon.jit
def _factors(ring: Ring, stage: tl.tensor, FIRST: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """For the slab that starts at row `FIRST` of the tile."""
    BLOCKS: gl.constexpr = ring.factors.shape[0] // STAGES
    lanes, factors = (
        gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :],
        gl.zeros([SLAB, WIDTH], gl.float32, LAYOUT),
    )
    for i in gl.static_range(BLOCKS):
        own = ring.factors.index(stage * BLOCKS + i).slice(FIRST, SLAB).load(gl.SliceLayout(1, LAYOUT))
        factors = gl.where(lanes >= i * WIDTH // BLOCKS, own[:, None], factors)
    return factors


@gluon.jit
def _fp8_sums(job: Job, ring: Ring, done: tl.tensor, SLAB_AT: tl.constexpr, OWN: tl.constexpr) -> tl.tuple:
    """While one warp group scales and adds a step's product, the other has the tensor cores."""
    zeros = gl.zeros([SLAB, WIDTH], gl.float32, _sums(8))
    totals = (zeros,) * OWN
    for step in range(job.steps):
        stage = done + step & STAGES - 1
        added: tl.tuple = ()
        mbarrier.wait(ring.full.index(stage), phase(done + step))
        weights = ring.weights.index(slot_of(ring, done + step)).permute((1, 0))
        for i in gl.static_range(OWN):
            slab = ring.rows.index(stage * SLABS + SLAB_AT + 2 * i)
            running = hopper.warpgroup_mma(slab, weights, zeros, use_acc=False, is_async=True)
            factors = _factors(ring, stage, (SLAB_AT + 2 * i) * SLAB, _sums(8))
            product = hopper.warpgroup_mma_wait(0, (running,))
            if i == OWN - 1:
                _release(ring, done + step, True)
            added += (settled(gl.fma(product, factors, totals[i])),)
        totals = added
    return totals


@gluon.jit
def _awaited(sums: tl.tuple, RUNNING: tl.constexpr) -> tl.tuple:
    ready = hopper.warpgroup_mma_wait(RUNNING, sums)
    return (ready,) if len(sums) == 1 else ready


@gluon.jit
def _half_sums(job: Job, ring: Ring, done: tl.tensor, SLAB_AT: tl.constexpr, OWN: tl.constexpr) -> tl.tuple:
    totals = (gl.zeros([SLAB, WIDTH], gl.float32, _sums(16)),) * OWN
    gl.assume(job.steps > 0)
    for step in range(job.steps):
        stage = done + step & STAGES - 1
        added: tl.tuple = ()
        mbarrier.wait(ring.full.index(stage), phase(done + step))
        weights = ring.weights.index(stage) if job.transposed else ring.weights.index(stage).permute((1, 0))
        for i in gl.static_range(OWN):
            slab = ring.rows.index(stage * SLABS + SLAB_AT + 2 * i)
            added += (hopper.warpgroup_mma(slab, weights, totals[i], is_async=True),)
        totals = _awaited(added, OWN)
        _release(ring, done + step - 1, step > 0)
    totals = _awaited(totals, 0)
    _release(ring, done + job.steps - 1, True)
    return totals


@gluon.jit
def _adapt(total: tl.tensor, lora: Adapted, job: Job, tile: Tile, output: Output, FIRST: tl.constexpr) -> tl.tensor:
    """As `product.adapt`. The factors go straight from memory to the operands' registers."""
    WARPS: gl.constexpr = [4, 1] if total.shape[1] == WIDTH else [1, 4]
    LOW_RANK: gl.constexpr = gl.NVMMADistributedLayout([2, 0], WARPS, [16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, LOW_RANK, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, LOW_RANK, 2)
    lanes, matrix = FIRST + gl.arange(0, total.shape[0], gl.SliceLayout(1, LEFT)), tile.matrix + job.first
    rows, live = tile.row + lanes, lanes < tile.count
    slots = slots_of(
        lora, gl.load(output.order + rows, mask=live) // output.slots if job.listed is not None else rows, live
    )
    shrunk = (lora.shrunk + rows.to(gl.int64) * lora.rank)[:, None] + gl.arange(0, STEP, gl.SliceLayout(0, LEFT))[
        None, :
    ]
    columns = tile.column + gl.arange(0, total.shape[1], gl.SliceLayout(0, RIGHT))[None, :]
    depth = gl.arange(0, STEP, gl.SliceLayout(1, RIGHT))[:, None]
    total, slot = gl.convert_layout(total, LOW_RANK), gl.min(slots, 0)
    while slot != NO_SLOT:
        factor, rank, first = factor_of(lora, slot, not job.transposed, lora.shrunk)
        rank = gl.where(matrix >= first, rank, 0) // STEP * STEP
        factor += (matrix - first).to(gl.int64) * rank * job.N
        for k in range(0, rank, STEP):
            at = factor + ((k + depth) * job.N + columns if job.transposed else columns * rank + k + depth)
            a = gl.load(shrunk + k, mask=(slots == slot)[:, None], other=0.0)
            total = ampere.mma_v2(a, gl.load(at, mask=columns < job.N, other=0.0), total)
        slot = gl.min(gl.where(slots > slot, slots, NO_SLOT), 0)
    return total


@gluon.jit
def completed(total: tl.tensor, lora: Adapted, job: Job, tile: Tile, output: Output, FIRST: tl.constexpr) -> tl.tensor:
    """With LoRA and the bias."""
    if lora is not None:
        total = _adapt(total, lora, job, tile, output, FIRST)
    if output.biased:
        columns = tile.column + gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))
        total += gl.load(output.bias + columns, mask=columns < job.N, other=0.0).to(gl.float32)[None, :]
    return total


@gluon.jit
def _finish(
    total: tl.tensor, scales: Scales, lora: Adapted, job: Job, tile: Tile, output: Output, FIRST: tl.constexpr
) -> None:
    """For the slab that starts at row `FIRST` of the tile."""
    lanes = FIRST + gl.arange(0, SLAB, gl.SliceLayout(1, STORED))
    rows, live = tile.row + lanes, lanes < tile.count
    if output.scattered:
        rows = gl.load(output.order + rows, mask=live)
    if scales.widened and scales.packed:
        columns = tile.column + gl.arange(0, WIDTH, gl.SliceLayout(0, total.type.layout))
        tops = gl.load(scales.tops + tile.matrix.to(gl.int64) * job.N + columns, mask=columns < job.N, other=0)
        total *= widened_scale(tops)[None, :]
    total = completed(total, lora, job, tile, output, FIRST)
    columns = tile.column + gl.arange(0, WIDTH, gl.SliceLayout(0, STORED))[None, :]
    values = gl.convert_layout(gl.convert_layout(total.to(output.out.dtype.element_ty), HALFWAY), STORED)
    gl.store(output.out + rows.to(gl.int64)[:, None] * job.N + columns, values, mask=live[:, None] & (columns < job.N))


@gluon.jit
def _slabs(
    scales: Scales,
    lora: Adapted,
    job: Job,
    ring: Ring,
    output: Output,
    tile: Tile,
    done: tl.tensor,
    SLAB_AT: tl.constexpr,
    OWN: tl.constexpr,
) -> None:
    if scales.packed:
        totals = _fp8_sums(job, ring, done, SLAB_AT, OWN)
    else:
        totals = _half_sums(job, ring, done, SLAB_AT, OWN)
    for i in gl.static_range(OWN):
        _finish(totals[i], scales, lora, job, tile, output, (SLAB_AT + 2 * i) * SLAB)


@gluon.jit
def consume(scales: Scales, lora: Adapted, job: Job, ring: Ring, output: Output, SLAB_AT: tl.constexpr) -> None:
    down, done = bands(job), 0
    for index in range(gl.program_id(0), down * gl.cdiv(job.N, WIDTH), gl.num_programs(0)):
        tile = locate(job, index, down)
        if tile.count > (SLAB_AT + 2) * SLAB:
            _slabs(scales, lora, job, ring, output, tile, done, SLAB_AT, 2)
        elif tile.count > SLAB_AT * SLAB:
            _slabs(scales, lora, job, ring, output, tile, done, SLAB_AT, 1)
        else:
            for step in range(job.steps):  # Triton 3.6 would lose `done`, if it were only a loop's bound
                mbarrier.wait(ring.full.index(done + step & STAGES - 1), phase(done + step))
                _release(ring, done + step, True)
        done += job.steps
