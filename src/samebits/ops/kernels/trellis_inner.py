"""Rotated rows by a trellis weight's inner values.

The sum is cut into *segments* that follow the matrix's shape alone. Each is one chain of tensor-core steps; they are
added in order in fp32, and rounded to fp16. With few rows each segment has a program of its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels import trellis_wide
from samebits.ops.kernels.launch import begin, cdiv, chip, launch, power_of_2
from samebits.ops.kernels.product import place, write
from samebits.ops.kernels.trellis_decode import Codes, codes_of, decode, open_table, prefetch, with_table
from samebits.ops.kernels.trellis_rows import ROUTES, Routes, part_of, pick, starts_of, tile_rows
from samebits.ops.trellis import Trellis

TABLE_PROGRAMS = 16
TALLEST = 128
AHEAD = True


class Sums(NamedTuple):
    terms: Tensor  # fp32 [segments, rows, outputs], or fp16 [1, ...]; if transposed, fp16 [parts, rows, inputs]
    factor: float  # undoes their scale and that of two `butterflies`


def segment_length(outputs: int, blocks: int) -> int:
    """In blocks of 128 inputs. Changing this changes bits."""
    return cdiv(blocks, max(1, min(cdiv(24576, outputs), (blocks + 4) // 8, 8)))


def tiling(height: int, tabled: bool) -> tuple[int, int]:
    """The rows of the weight in a tile, each with two threads, and the stages."""
    stages = min(3, (chip().shared - 16384 - 65536 * tabled) // (256 * height + 16384))
    return 64 if height <= 32 and not tabled else 128, max(1, stages)


def multiply(rows: Tensor, weight: Trellis, routes: Routes, transposed: bool) -> Sums:
    starts, blocks, codes = starts_of(weight), weight.codes.shape[2], codes_of(weight)
    outputs, depth = (blocks * 128, max(weight.parts) + 127 & -128) if transposed else (starts[-1], blocks * 128)
    # An input's block adds up to at most 128 * 22.7, and no value is above 5.5, so this keeps any sum within fp16.
    scale, length = 512 / power_of_2(depth), blocks if transposed else segment_length(outputs, blocks)
    segments = cdiv(blocks, length)
    if routes.pairs is None and trellis_wide.suits(len(rows), weight):
        return Sums(trellis_wide.multiply(rows, weight, length, scale, transposed), 1 / (128 * scale))
    height = routes.height(TALLEST)
    (n, stages), tiles = tiling(height, codes.entries.value == 65536), routes.tiles(height)
    across = outputs // (128 if transposed else n)
    split = segments > 1 and height <= 64 and tiles * across < 8 * chip().cores
    terms = len(weight.parts) if transposed else segments if split else 1
    sums = rows.new_empty(terms, len(rows), outputs, dtype=torch.float32 if split else torch.float16)
    if weight.table is not None:  # a program takes several tiles for one copy of the table
        across = cdiv(across, cdiv(across * tiles * terms, TABLE_PROGRAMS * chip().cores) or 1)
    launch(
        with_table(_inner, weight),
        (tiles * across, terms),
        *(rows, codes, sums, starts, scale, length),
        **routes.arguments(height),
        BN=n,
        MERGE=segments > 1 and not split,
        TRANSPOSED=transposed,
        AHEAD=AHEAD and routes.pairs is None and not transposed and height <= 32,
        warps=n // 16,
        stages=stages,
    )
    return Sums(sums, 1 / (128 * scale))


@triton.jit
def _chain(
    inputs: tl.tensor,
    live: tl.tensor,
    codes: Codes,
    table: tl.tensor,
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
            total = tl.dot(a, decode(codes, table, matrix, k, column // 128, BN, True), total)
        else:
            total = tl.dot(decode(codes, table, matrix, column, k // 128, BN, False), a.T, total)
    return total


@triton.jit(do_not_specialize=[*ROUTES, "length"])
def _inner(
    x: tl.tensor,
    codes: Codes,
    sums: tl.tensor,
    starts: tl.tuple,
    scale: tl.tensor,
    length: tl.tensor,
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
    AHEAD: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = len(starts) - 1
    COLUMNS: tl.constexpr = 128 if TRANSPOSED else BN
    across, term, N, K = tl.num_programs(0) // tiles, tl.program_id(1), starts[PARTS], codes.blocks * 128
    tile, n = place(tl.program_id(0), tiles, across)
    if AHEAD:
        prefetch(codes, n * BN, term * length, length, BN)
    begin()
    expert, pairs, _ = tile_rows(tile, ids, order, work, rows, SLOTS, BM)
    if (expert < first) | (expert >= stop):
        return
    table, matrix, live, outputs = open_table(codes), expert - first, pairs >= 0, K if TRANSPOSED else N
    inputs = x + pairs.to(tl.int64) * (N if TRANSPOSED else PARTS * K)
    sums += term.to(tl.int64) * rows * SLOTS * outputs
    for turn in range(1 if codes.entries == 0 else tl.cdiv(outputs // COLUMNS - n, across)):
        column = (n + turn * across) * COLUMNS
        if TRANSPOSED:
            total = _chain(
                inputs, live, codes, table, matrix, column, pick(starts, term), pick(starts, term + 1), BN, True
            )
        else:
            own, step = inputs + part_of(starts, column) * K, length * 128
            if MERGE:
                total = tl.zeros((BN, BM), tl.float32)
                for k in range(0, K, step):
                    total += _chain(own, live, codes, table, matrix, column, k, tl.minimum(k + step, K), BN, False)
            else:
                k = term * step
                total = _chain(own, live, codes, table, matrix, column, k, tl.minimum(k + step, K), BN, False)
            total = total.T
        write(sums, pairs, live, column, outputs, total * scale)
