"""Rotated rows by a trellis weight's inner values.

The sum is cut into *segments* that follow the matrix's shape alone. Each is one chain of tensor-core steps; they are
added in order in fp32, and rounded to fp16. With few rows each segment has a program of its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels import trellis_table, trellis_wide
from samebits.ops.kernels.chains import settled
from samebits.ops.kernels.formats import as_operand
from samebits.ops.kernels.launch import begin, cdiv, chip, launch, power_of_2
from samebits.ops.kernels.pairs import same_expert
from samebits.ops.kernels.product import place, write
from samebits.ops.kernels.trellis_decode import Codes, codes_of, decode
from samebits.ops.kernels.trellis_rows import ROUTES, Routes, part_of, pick, starts_of, tile_rows
from samebits.ops.trellis import Trellis


class Sums(NamedTuple):
    terms: Tensor  # fp32 [segments, rows, outputs], or fp16 [1, ...]; if transposed, fp16 [parts, rows, inputs]
    factor: float  # undoes their scale and that of two `butterflies`


def segment_length(outputs: int, blocks: int) -> int:
    """In blocks of 128 inputs. Changing this changes bits."""
    return cdiv(blocks, max(1, min(16384 // outputs, (blocks + 4) // 8, 8)))


def splits(height: int, programs: int) -> bool:
    """Whether so few tiles need a program for each segment to fill the chip."""
    return programs < (8 if height <= 64 else 1) * chip().cores


def _tiling(weight: Trellis, height: int, transposed: bool) -> tuple[int, int]:
    """The rows of the weight in a tile, each with two threads, and the stages."""
    n = 64 if height <= 32 else 128
    decoded = 0 if chip().wgmma and not transposed else 256 * n
    stage = 256 * height + 8 * n * (weight.codes.shape[3] + 1)
    return n, max(1, min(3, (chip().shared - decoded) // stage))


def multiply(rows: Tensor, weight: Trellis, routes: Routes, transposed: bool) -> Sums:
    starts, blocks, codes = starts_of(weight), weight.codes.shape[2], codes_of(weight)
    outputs, depth = (blocks * 128, max(weight.parts) + 127 & -128) if transposed else (starts[-1], blocks * 128)
    # An input's block adds up to at most 128 * 22.7, and no value is above 5.5, so this keeps any sum within fp16.
    scale, length = 512 / power_of_2(depth), blocks if transposed else segment_length(outputs, blocks)
    segments = cdiv(blocks, length)
    if routes.pairs is None and trellis_wide.suits(len(rows), weight):
        return Sums(trellis_wide.multiply(rows, weight, length, scale, transposed), 1 / (128 * scale))
    tabled = weight.table is not None and chip().wgmma and not transposed
    # A second accumulator, or a tile or a table in shared memory, leaves no room for the tallest.
    height = routes.height(256 if segments == 1 and chip().wgmma and not transposed and not tabled else 128)
    (n, stages), tiles = _tiling(weight, height, transposed), routes.tiles(height)
    across = outputs // (128 if transposed or tabled else n)
    split = segments > 1 and (routes.unsorted or splits(height, tiles * across))
    terms = len(weight.parts) if transposed else segments if split else 1
    sums = rows.new_empty(terms, len(rows), outputs, dtype=torch.float32 if split else torch.float16)
    operands = rows, codes, sums, starts, scale, length
    options = {**routes.arguments(height), "MERGE": segments > 1 and not split}
    if tabled:
        trellis_table.multiply(tiles * across * terms, *operands, terms, **options)
    else:
        if routes.unsorted:  # looking for pairs takes time, so a program then takes turns at several columns
            across = cdiv(across, cdiv(across * tiles * terms, 16 * chip().cores) or 1)
        tiling = {"BN": n, "TRANSPOSED": transposed, "warps": n // 16, "stages": stages}
        launch(_inner, (tiles * across * terms,), *operands, across, **options, **tiling)
    return Sums(sums, 1 / (128 * scale))


@triton.jit
def _chain(
    inputs: tl.tensor,
    live: tl.tensor,
    codes: Codes,
    matrix: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    BN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Unless `TRANSPOSED`, the weight is on the left, where it stays in registers, and the result is `[BN, rows]`."""
    BK: tl.constexpr = BN if TRANSPOSED else 128
    total = tl.zeros((live.shape[0], 128) if TRANSPOSED else (BN, live.shape[0]), tl.float32)
    tl.assume(stop > start)
    for k in range(start, stop, BK):
        a = tl.load(inputs[:, None] + tl.multiple_of(k, BK) + tl.arange(0, BK)[None, :], mask=live[:, None], other=0.0)
        if TRANSPOSED:
            tile = decode(codes, matrix, k, column // 128, BN, True)
            total = tl.dot(a, as_operand(tile, tl.float16) if live.shape[0] < 64 else tile, total)
        else:
            total = settled(tl.dot(decode(codes, matrix, column, k // 128, BN, False), a.T, total))
    return total


@triton.jit(do_not_specialize=[*ROUTES, "length", "across"])
def _inner(
    x: tl.tensor,
    codes: Codes,
    sums: tl.tensor,
    starts: tl.tuple,
    scale: tl.tensor,
    length: tl.tensor,
    across: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    work: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    SLOTS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    MERGE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """A tile's programs are adjacent, so that the busy ones spread evenly over the cores if later tiles are idle."""
    PARTS: tl.constexpr = len(starts) - 1
    COLUMNS: tl.constexpr = 128 if TRANSPOSED else BN
    tile, within = place(tl.program_id(0), tiles, tl.num_programs(0) // tiles)
    term, n, N, K = within // across, within % across, starts[PARTS], codes.blocks * 128
    UNSORTED: tl.constexpr = ids is not None and work is None
    if UNSORTED:  # the tiles of an expert's pairs all have the same rows, and share out the columns
        lanes, slots = tl.arange(0, BM), tl.arange(0, triton.next_power_of_2(SLOTS))
        # The kernel before makes `x`, and had waited for `ids` when it let this one start.
        expert, pairs = same_expert(tile, ids, rows, lanes, slots, SLOTS, True)
        n += across * tl.sum(((pairs >= 0) & (pairs < tile)).to(tl.int32))
        across *= tl.sum((pairs >= 0).to(tl.int32))
        begin()
    else:
        begin()
        expert, pairs, _ = tile_rows(tile, ids, order, work, rows, SLOTS, BM)
    if (expert < first) | (expert >= stop):
        return
    matrix, live, outputs = expert - first, pairs >= 0, K if TRANSPOSED else N
    inputs = x + pairs.to(tl.int64) * (N if TRANSPOSED else PARTS * K)
    sums += term.to(tl.int64) * rows * SLOTS * outputs
    for turn in range(tl.cdiv(outputs // COLUMNS - n, across) if UNSORTED else 1):
        column = (n + turn * across) * COLUMNS
        if TRANSPOSED:
            total = _chain(inputs, live, codes, matrix, column, pick(starts, term), pick(starts, term + 1), BN, True)
        else:
            own, step = inputs + part_of(starts, column) * K, length * 128
            if MERGE:
                total = tl.zeros((BN, BM), tl.float32)
                for k in range(0, K, step):
                    total += _chain(own, live, codes, matrix, column, k, tl.minimum(k + step, K), BN, False)
            else:
                k = term * step
                total = _chain(own, live, codes, matrix, column, k, tl.minimum(k + step, K), BN, False)
            total = total.T
        write(sums, pairs, live, column, outputs, total * scale)
