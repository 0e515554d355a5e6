"""Many rows by a packed weight on Hopper, for linear layers and experts alike. The bits are those of `product`.

A program stays on its core and takes tiles in turn. One warp group fills a ring in shared memory, and decodes each
weight once for up to 256 rows; two more do nothing but multiply. It is in Gluon because Triton gives all warps one job.
"""

import triton
import triton.experimental.gluon.language as gl
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import tma

from samebits.ops.grouped import Plan
from samebits.ops.kernels.launch import begin, cdiv, chip, launch, member
from samebits.ops.kernels.scaled import Scales
from samebits.ops.kernels.tall_feed import copy, prepare
from samebits.ops.kernels.tall_sums import Output, consume, output_of
from samebits.ops.kernels.tall_tiles import HEIGHT, SLAB, SLABS, STAGES, WIDTH, Job, Ring
from samebits.ops.kernels.tiles import Adapted, stored_codes
from samebits.ops.kernels.warps import barriers, descriptor
from samebits.ops.quantized import Quantized

_ROW_BYTES = 128  # of the inputs, in one step
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


def takes(x: Tensor, weight: Quantized) -> bool:
    """`x` is as `operands` gives it. K must be whole steps that fill the ring, and a row has at most 4 factors."""
    steps, spare = divmod(x.shape[-1] * x.itemsize, _ROW_BYTES)
    fine = x.itemsize == 1 and weight.tops is None and weight.blocks.rows < 32
    return chip().wgmma and steps >= STAGES.value and not spare and not fine


def multiply(
    x: Tensor,
    weight: Quantized,
    scales: Scales,
    bias: Tensor | None,
    lora: Adapted | None,
    out: Tensor,
    transposed: bool,
    pairs: Plan | None = None,
    first: int = 0,
    spread: bool = False,
) -> None:
    """Fill `out [rows, N]` from `x [rows, K]`, or with `pairs` as `multiply_stack` does."""
    (rows, columns), depth, per = out.shape, _ROW_BYTES // x.itemsize, 1 if weight.blocks.per_byte == 1 else 8
    listed, down, order, slots = None, cdiv(rows, HEIGHT.value), None, 1
    if pairs is not None:
        down, order, slots = pairs.work.listings, pairs.order, pairs.ids.shape[1]
        listed = pairs.ids.new_empty(down + 1, 4)
        launch(_list, (1,), pairs.work.listed, listed, down, first, first + len(weight))
    if spread or scales.packed.value:
        gathered = x.new_empty(rows, x.shape[1]) if spread else None
        # A tile reads scales for all its rows, so the last step's are followed by some that mean nothing.
        inputs = scales.inputs.new_empty(x.shape[1] // depth * rows + HEIGHT.value) if scales.packed.value else None
        planes, sizes = (x, scales.inputs, gathered, inputs), (rows, first, first + len(weight), x.shape[1])
        launch(_arrange, (cdiv(rows, 16),), *planes, pairs and pairs.ids, order, *sizes, SLOTS=slots * spread, ROWS=16)
        x, scales = x if gathered is None else gathered, scales._replace(inputs=member(inputs))
    block = (depth, WIDTH.value // per) if transposed else (WIDTH.value, depth // per)
    launch(
        _tall,
        (min(chip().cores, down * cdiv(columns, WIDTH.value)),),
        *(descriptor(x, SLAB.value, depth), descriptor(stored_codes(weight).flatten(0, 1), *block), scales, lora),
        output_of(out, bias, order, slots, pairs is not None and not spread),
        *(listed, rows, first, columns, x.shape[1] // depth),
        TRANSPOSED=transposed,
    )


@triton.jit(do_not_specialize=["tiles", "first", "stop"])
def _list(work: tl.tensor, listed: tl.tensor, tiles: tl.tensor, first: tl.tensor, stop: tl.tensor) -> None:
    """Join the plan's tiles into tall ones. With no idle ones among them, every program gets as many."""
    begin()
    found = 0
    for start in range(0, tiles, 1024):
        tile = start + tl.arange(0, 1024)
        expert = tl.load(work + tile * 4, mask=tile < tiles, other=-1)
        left, earlier = tl.load(work + tile * 4 + 1, mask=tile < tiles), tl.load(work + tile * 4 + 3, mask=tile < tiles)
        kept = (expert >= first) & (expert < stop) & (left > 0) & (earlier % HEIGHT == 0)
        entry = listed + 4 * (found + tl.cumsum(kept.to(tl.int32), 0))
        tl.store(entry, expert, mask=kept)
        tl.store(entry + 1, tl.minimum(left, HEIGHT), mask=kept)
        tl.store(entry + 2, tl.load(work + tile * 4 + 2, mask=kept), mask=kept)
        found += tl.sum(kept.to(tl.int32))
    tl.store(listed, found)


@triton.jit(do_not_specialize=["rows", "first", "stop"])
def _arrange(
    x: tl.tensor,
    scales: tl.tensor,
    gathered: tl.tensor,
    by_step: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    K: tl.tensor,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """With `SLOTS`, give each sorted pair its token's row, as bulk copies cannot gather. Scales are transposed."""
    begin()
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    live, source = own < rows, own.to(tl.int64)
    if SLOTS:
        pair = tl.load(order + own, mask=live, other=0)
        expert, source = tl.load(ids + pair), (pair // SLOTS).to(tl.int64)
        live &= (expert >= first) & (expert < stop)
        for k in range(0, K, 512):
            columns = k + tl.arange(0, 512)[None, :]
            inside = live & (columns < K)
            row = tl.load(x + source * K + columns, mask=inside)
            tl.store(gathered + own.to(tl.int64) * K + columns, row, mask=inside)
    if by_step is not None:
        for start in range(0, K // 128, 32):
            steps = start + tl.arange(0, 32)[None, :]
            wanted = live & (steps < K // 128)
            values = tl.load(scales + source * (K // 128) + steps, mask=wanted)
            tl.store(by_step + steps.to(tl.int64) * rows + own, values, mask=wanted)


@gluon.jit
def _run(
    x: "tma.tensor_descriptor", w: "tma.tensor_descriptor", scales: Scales, lora: Adapted, output: Output, job: Job
) -> None:
    DEPTH: gl.constexpr = x.block_shape[1]
    rows = gl.allocate_shared_memory(x.dtype, [STAGES * SLABS, SLAB, DEPTH], x.layout)
    codes = gl.allocate_shared_memory(w.dtype, [STAGES, w.block_shape[0], w.block_shape[1]], w.layout)
    COPIED: gl.constexpr = scales.packed and not scales.widened
    weights, factors, exponents = codes, codes, codes
    if not COPIED:
        SLOTS: gl.constexpr = STAGES - 1 if scales.packed else STAGES  # which leaves room for the scales
        weights = gl.allocate_shared_memory(
            x.dtype, [SLOTS, DEPTH, WIDTH] if job.transposed else [SLOTS, WIDTH, DEPTH], x.layout
        )
    if scales.packed:
        factors = gl.allocate_shared_memory(
            gl.float32, [STAGES * (WIDTH // scales.rows if COPIED else 1), HEIGHT], _PLAIN
        )
        if scales.widened:
            exponents = gl.allocate_shared_memory(gl.int32, [STAGES, WIDTH], _PLAIN)
    ring = Ring(rows, codes, weights, factors, exponents, barriers(STAGES, 1), barriers(STAGES, 1), barriers(STAGES, 2))
    # Given more, ptxas starts one FP8 product before the last is added, and spills.
    REGISTERS: gl.constexpr = 224 if COPIED else 216 if scales.packed else 200
    gl.warp_specialize(
        [
            (prepare, (scales, job, ring)),
            (consume, (scales, lora, job, ring, output, gl.constexpr(0))),
            (consume, (scales, lora, job, ring, output, gl.constexpr(1))),
            (copy, (x, w, scales, job, ring)),
        ],
        [4, 4, 1],
        [REGISTERS, REGISTERS, 24],
    )


@gluon.jit(do_not_specialize=["rows", "first", "steps"])
def _tall(
    x: "tma.tensor_descriptor",
    w: "tma.tensor_descriptor",
    scales: Scales,
    lora: Adapted,
    output: Output,
    listed: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    N: tl.tensor,
    steps: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> None:
    begin()
    _run(x, w, scales, lora, output, Job(listed, rows, first, N, steps, TRANSPOSED))
