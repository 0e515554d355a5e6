"""A few rows by an FP8 matrix on Hopper. The bits are those of `product`.

So few tiles leave each scheduler one warp, and nothing to hide its waits. So a stage of the ring holds several steps,
and one is decoded or scaled while another is multiplied. It is in Gluon because Triton waits for each product.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from samebits.ops.kernels.formats import scale_values
from samebits.ops.kernels.launch import begin, cdiv, chip, launch, power_of_2
from samebits.ops.kernels.prefetch import Wanted, prefetch, wanted
from samebits.ops.kernels.product import first_row
from samebits.ops.kernels.scaled import Scales, fp8_values, gcd, scales_at
from samebits.ops.kernels.tall_sums import Output, completed, output_of
from samebits.ops.kernels.tall_tiles import Job, Tile
from samebits.ops.kernels.tiles import Adapted, stored_codes
from samebits.ops.kernels.warps import barrier, barriers, by_rows, descriptor, load_bulk, reinterpret
from samebits.ops.quantized import FP8_STEP, Quantized

WIDTH, STEP = gl.constexpr(64), gl.constexpr(FP8_STEP)
FACTORS = gl.constexpr(32)  # steps whose scales are in shared memory at once, with FP8 inputs
TABLE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class Ring(NamedTuple):
    x: "tma.tensor_descriptor"
    w: "tma.tensor_descriptor"
    rows: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor
    landed: gl.shared_memory_descriptor
    turns: tl.tensor  # each takes one stage


def _height(rows: int, outputs: int) -> int | None:
    """Of the lowest tiles that each have a core."""
    heights = (height for height in (8, 16, 32, 64, 128) if cdiv(rows, height) * cdiv(outputs, 64) <= chip().cores)
    return next(heights, None)


def takes(x: Tensor, weight: Quantized) -> bool:
    """`x` is as `operands` gives it. If that is FP8, a tile must lie within one row of blocks."""
    packed = x.itemsize == 1
    fits = weight.blocks.codes == "e4m3" and (not packed or weight.blocks.rows >= WIDTH.value)
    return chip().wgmma and fits and (len(x) <= (32 if packed else 16) or bool(_height(len(x), weight.shape[1])))


def _tiling(rows: int, outputs: int, packed: bool) -> tuple[int, int, int]:
    """The rows of a tile, the steps of a stage, and the stages. Programs that decode are small if they share cores."""
    alone = _height(rows, outputs)
    height = alone or max(8, power_of_2(rows))
    steps = 4 if (height <= 64 if packed else alone and height <= 32) else 2
    stage = steps * STEP.value * (WIDTH.value + height * (1 if packed else 2))
    return height, steps, min(5 if packed else 3, 200 * 1024 // stage)


def multiply(
    x: Tensor, weight: Quantized, scales: Scales, bias: Tensor | None, lora: Adapted | None, out: Tensor
) -> None:
    """Fill `out [rows, N]` from `x [rows, K]`."""
    (rows, columns), codes = out.shape, stored_codes(weight)[0]
    height, steps, stages = _tiling(rows, columns, x.itemsize == 1)
    launch(
        _short,
        (cdiv(rows, height) * cdiv(columns, WIDTH.value),),
        *(descriptor(x, height, steps * STEP.value), descriptor(codes, WIDTH.value, steps * STEP.value)),
        *(scales, wanted(weight, rows), lora, output_of(out, bias), rows, columns, cdiv(x.shape[1], STEP.value)),
        STAGES=stages,
    )


@gluon.jit
def _request(ring: Ring, tile: Tile, turn: tl.tensor) -> None:
    stage, k, inside = turn % ring.rows.shape[0], turn * ring.rows.shape[2], turn < ring.turns
    landed = ring.landed.index(stage)
    mbarrier.expect(landed, ring.x.block_type.nbytes + ring.w.block_type.nbytes, pred=inside)
    load_bulk(ring.w, [tile.column, k], landed, ring.codes.index(stage), pred=inside)
    load_bulk(ring.x, [tile.row, k], landed, ring.rows.index(stage), pred=inside)


@gluon.jit
def _refill(ring: Ring, tile: Tile, turn: tl.tensor) -> None:
    """The stage before this turn's."""
    barrier()
    _request(ring, tile, turn + ring.rows.shape[0] - 1)


@gluon.jit
def _landed(ring: Ring, turn: tl.tensor) -> tl.tuple:
    stage = turn % ring.rows.shape[0]
    mbarrier.wait(ring.landed.index(stage), turn // ring.rows.shape[0] & 1)
    return ring.codes.index(stage), ring.rows.index(stage)


@gluon.jit
def _factors(scales: Scales, job: Job, tile: Tile, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """`[FACTORS, ROWS]`. Past the last step they are -0, which changes no bit of a sum."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    step = first + gl.arange(0, FACTORS, gl.SliceLayout(1, LAYOUT))[:, None]
    rows, inside = tile.row + gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))[None, :], step < job.steps
    inputs = gl.load(scales.inputs + rows * job.steps + step, mask=(rows < job.rows) & inside, other=0.0)
    blocks = gl.load(scales.blocks + tile.column // scales.rows * job.steps + step, mask=inside)
    return inputs * gl.where(inside, scale_values(blocks), -1.0)


@gluon.jit
def _fp8_sums(scales: Scales, job: Job, ring: Ring, tile: Tile, zeros: tl.tensor) -> tl.tensor:
    STEPS: gl.constexpr = ring.rows.shape[2] // STEP
    table, total = gl.allocate_shared_memory(gl.float32, [FACTORS, zeros.shape[1]], TABLE), zeros
    factors = reinterpret(table, gl.float32, table.shape, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for first in range(0, job.steps, FACTORS):
        barrier()
        table.store(_factors(scales, job, tile, first, zeros.shape[1]))
        barrier()
        for turn in range(first // STEPS, gl.minimum(ring.turns, (first + FACTORS) // STEPS)):
            codes, rows = _landed(ring, turn)
            running: tl.tuple = ()
            for i in gl.static_range(STEPS):
                left, right = codes.slice(i * STEP, STEP, 1), rows.slice(i * STEP, STEP, 1).permute((1, 0))
                running += (hopper.warpgroup_mma(left, right, zeros, use_acc=False, is_async=True),)
            _refill(ring, tile, turn)
            for i in gl.static_range(STEPS):
                factor = factors.index(turn * STEPS - first + i).load(gl.SliceLayout(0, zeros.type.layout))
                total = gl.fma(hopper.warpgroup_mma_wait(STEPS - 1 - i, (running[i],)), factor[None, :], total)
    return total


@gluon.jit
def _half_sums(scales: Scales, job: Job, ring: Ring, tile: Tile, total: tl.tensor) -> tl.tensor:
    """In the model's dtype. Scales are read one turn ahead."""
    DEPTH: gl.constexpr = ring.rows.shape[2]
    RUN: gl.constexpr = gcd(scales.columns, STEP)
    RUNS: gl.constexpr = STEP // RUN
    LEFT: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    table = gl.allocate_shared_memory(gl.float32, [WIDTH, DEPTH // RUN], TABLE)
    own = tile.column + gl.arange(0, WIDTH, gl.SliceLayout(1, by_rows(WIDTH, DEPTH // RUN)))
    runs = gl.arange(0, DEPTH // RUN, gl.SliceLayout(0, own.type.layout.parent))
    ahead = scales_at(scales, 0, own, own < job.N, 0, runs, RUN)
    gl.assume(ring.turns > 0)
    for turn in range(ring.turns):
        _refill(ring, tile, turn)
        table.store(scale_values(ahead))
        ahead = scales_at(scales, 0, own, own < job.N, (turn + 1) * DEPTH, runs, RUN)
        barrier()
        codes, rows = _landed(ring, turn)
        lefts: tl.tuple = ()
        for i in gl.static_range(DEPTH // STEP):
            some = codes.slice(i * STEP, STEP, 1).load(LEFT).reshape(WIDTH, RUNS, RUN)
            factors = table.slice(i * RUNS, RUNS, 1).load(gl.SliceLayout(2, some.type.layout))
            values = fp8_values(some, factors[:, :, None], ahead.dtype, rows.dtype)
            lefts += (gl.convert_layout(values.reshape(WIDTH, STEP), LEFT, assert_trivial=True),)
            total = hopper.warpgroup_mma(lefts[i], rows.slice(i * STEP, STEP, 1).permute((1, 0)), total, is_async=True)
        total = hopper.warpgroup_mma_wait(0, (total,) + lefts)[0]  # noqa: RUF005
    return total


@gluon.jit
def _run(scales: Scales, lora: Adapted, output: Output, job: Job, ring: Ring) -> None:
    ROWS: gl.constexpr = ring.rows.shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 32 if scales.packed else 16])
    row = first_row(gl.program_id(0) % gl.cdiv(job.rows, ROWS), job.rows, ROWS)
    tile = Tile(row * 0, row, job.rows - row, gl.program_id(0) // gl.cdiv(job.rows, ROWS) * WIDTH)
    for turn in range(ring.rows.shape[0] - 1):
        _request(ring, tile, turn)
    zeros = gl.zeros([WIDTH, ROWS], gl.float32, SUMS)
    total = _fp8_sums(scales, job, ring, tile, zeros) if scales.packed else _half_sums(scales, job, ring, tile, zeros)
    y = completed(total.permute(1, 0), lora, job, tile, output, 0)
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, y.type.layout))[:, None]
    columns = tile.column + gl.arange(0, WIDTH, gl.SliceLayout(0, y.type.layout))[None, :]
    inside = (rows < job.rows) & (columns < job.N)
    gl.store(output.out + rows * job.N + columns, y.to(output.out.dtype.element_ty), mask=inside)


@gluon.jit(do_not_specialize=["M", "steps"])
def _short(
    x: "tma.tensor_descriptor",
    w: "tma.tensor_descriptor",
    scales: Scales,
    early: Wanted,
    lora: Adapted,
    output: Output,
    M: tl.tensor,
    N: tl.tensor,
    steps: tl.tensor,
    STAGES: tl.constexpr,
) -> None:
    prefetch(early, 0, gl.program_id(0), gl.num_programs(0), gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])))
    rows = gl.allocate_shared_memory(x.dtype, [STAGES, x.block_shape[0], x.block_shape[1]], x.layout)
    codes = gl.allocate_shared_memory(w.dtype, [STAGES, WIDTH, w.block_shape[1]], w.layout)
    ring = Ring(x, w, rows, codes, barriers(STAGES, 1), gl.cdiv(steps * STEP, w.block_shape[1]))
    begin()
    _run(scales, lora, output, Job(None, M, 0, N, steps, False), ring)
