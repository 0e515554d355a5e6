"""The rows of a trellis product, which are tokens or pairs, on their way to the tensor cores and back.

The tensor cores take fp16, so each row is scaled by a power of 2 that brings its largest element into [1, 2). Between
the kernels, a pair's row is at the pair's own index.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.grouped import Plan
from samebits.ops.kernels.launch import begin, cdiv, launch, operand, power_of_2
from samebits.ops.kernels.pairs import tile_pairs
from samebits.ops.kernels.trellis_decode import as_decoded
from samebits.ops.trellis import Trellis, padded

ROUTES = ["rows", "tiles", "first", "stop"]  # the integers of `Routes.arguments`, which cause no recompilation


class Routes(NamedTuple):
    """Which rows meet which matrix. With no `pairs`, all meet the only one."""

    total: int
    pairs: Plan | None = None
    experts: range = range(1)

    @property
    def unsorted(self) -> bool:
        """Whether there is a tile for each pair, which has to look for the others of its expert."""
        return self.pairs is not None and self.pairs.order is None

    def height(self, tallest: int) -> int:
        """Of a tile. Eight rows take the narrow tensor-core instruction, for which warps need not meet."""
        if self.pairs is None:
            return min(tallest, max(8, power_of_2(self.total)))
        return 8 if self.unsorted and len(self.pairs.ids) <= 8 else int(self.pairs.work.tiles.m)

    def tiles(self, height: int) -> int:
        return self.pairs.work.listings if self.pairs else cdiv(self.total, height)

    def arguments(self, height: int) -> dict[str, Any]:
        ids, order, work = self.pairs or (None, None, None)
        rows, slots = (self.total, 1) if ids is None else ids.shape
        counts = dict(zip(ROUTES, (rows, self.tiles(height), self.experts.start, self.experts.stop), strict=True))
        return {"ids": ids, "order": order, "work": work and work.listed, **counts, "SLOTS": slots, "BM": height}


class Rotated(NamedTuple):
    rows: Tensor  # fp16 [rows, the parts' padded widths]
    scales: Tensor  # fp32 [rows, parts]

    @classmethod
    def empty(cls, rows: int, width: int, parts: int, device: torch.device) -> "Rotated":
        values = torch.empty(rows, width, dtype=torch.float16, device=device)
        return cls(values, values.new_empty(rows, parts, dtype=torch.float32))


def starts_of(weight: Trellis) -> tuple[int, ...]:
    """Of the padded parts, and then their end."""
    return (0, *accumulate(map(padded, weight.parts)))


def rotate(x: Tensor, weight: Trellis, routes: Routes, spread: bool, transposed: bool, outer: int = 1) -> Rotated:
    """`hadamard(x * suh)` for each part, or that of `svh`. A transform in blocks of `outer` comes first."""
    x, parts, scales = operand(x), len(weight.parts), weight.svh if transposed else weight.suh
    if transposed:
        sources = (0, *accumulate(weight.parts)), weight.parts, starts_of(weight)
    else:
        sources = (0,) * parts, (weight.depth,) * parts, tuple(range(0, scales[0].numel() + 1, padded(weight.depth)))
    out = Rotated.empty(routes.total, sources[2][-1], parts, x.device)
    block, (ids, order, _) = min(8192, power_of_2(padded(max(sources[1])))), routes.pairs or (None, None, None)
    launch(
        _rotate,
        (routes.total, parts),
        *(x, scales, *out, ids, order, routes.experts.start, routes.experts.stop, x.stride(0), scales.stride(0)),
        *sources,
        SLOTS=ids.shape[1] if ids is not None and spread else 0,
        BLOCK=block,
        OUTER=outer,
        NATURAL=transposed,
        warps=max(1, block // 512),
    )
    return out


@triton.jit
def tile_rows(
    tile: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    work: tl.tensor,
    rows: tl.tensor,
    SLOTS: tl.constexpr,
    BM: tl.constexpr,
) -> tl.tuple:
    """As `tile_pairs`, also with no `ids`. A tile of one row is an unsorted pair by itself."""
    if ids is None:
        own = tile * BM + tl.arange(0, BM)
        return tile * 0, tl.where(own < rows, own, -1), own
    elif BM == 1:
        own = tile + tl.arange(0, 1)
        return tl.load(ids + tile), own, own
    else:
        return tile_pairs(tile, ids, order, work, rows, SLOTS, BM)


@triton.jit
def pick(options: tl.tuple, index: tl.tensor) -> tl.tensor:
    chosen = options[0]
    for i in tl.static_range(1, len(options)):
        chosen = tl.where(index == i, options[i], chosen)
    return chosen


@triton.jit
def part_of(starts: tl.tuple, column: tl.tensor) -> tl.tensor:
    part = column * 0
    for i in tl.static_range(1, len(starts) - 1):
        part += column >= starts[i]
    return part


@triton.jit
def butterflies(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`hadamard` times the square root of `SIZE`. An integer sum finds the partner, so no layout changes bits."""
    runs = x
    for level in tl.static_range(SIZE.bit_length() - 1):
        runs = runs.reshape(x.numel >> level + 1, 2, 1 << level)
        bits = runs.to(tl.int32, bitcast=True)
        partner = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        runs = tl.fma(runs, tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, :, None], partner)
    return runs.reshape(x.shape)


@triton.jit
def row_scale(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of 2 at or below `largest`, and its inverse."""
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 1), 253)
    return (exponent << 23).to(tl.float32, bitcast=True), (254 - exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def merged(sums: tl.tensor, live: tl.tensor, apart: tl.tensor, SEGMENTS: tl.constexpr) -> tl.tensor:
    """The inner product, rounded to fp16, whether or not its kernel has added the segments and rounded it."""
    total = tl.zeros(sums.shape, tl.float32)
    for segment in tl.static_range(SEGMENTS):
        total += tl.load(sums + segment * apart, mask=live, other=0.0).to(tl.float32)
    return total.to(tl.float16).to(tl.float32)


@triton.jit
def _scaled(x: tl.tensor, scales: tl.tensor, columns: tl.tensor, width: tl.tensor, OUTER: tl.constexpr) -> tl.tensor:
    row = tl.load(x + columns, mask=columns < width, other=0.0).to(tl.float32)
    if OUTER > 1:
        row = butterflies(row, OUTER) * OUTER**-0.5
    return row * tl.load(scales + columns, mask=columns < width, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["first", "stop"])
def _rotate(
    x: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    row_stride: tl.tensor,
    matrix_stride: tl.tensor,
    sources: tl.tuple,
    widths: tl.tuple,
    starts: tl.tuple,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTER: tl.constexpr,
    NATURAL: tl.constexpr,
) -> None:
    """One program takes one part of one row. With `SLOTS`, pairs read their token's row."""
    begin()
    own, part, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    pair = own if order is None else tl.load(order + own)
    if ids is not None:
        expert = tl.load(ids + pair)
        if (expert < first) | (expert >= stop):
            return
        scales += (expert - first).to(tl.int64) * matrix_stride
    x += (pair // SLOTS if SLOTS else own).to(tl.int64) * row_stride + pick(sources, part)
    width, start = pick(widths, part), pick(starts, part)
    out += pair.to(tl.int64) * starts[len(starts) - 1] + start
    row = _scaled(x, scales + start, lanes, width, OUTER)
    largest = tl.abs(row)
    for column in range(BLOCK, width, BLOCK):
        largest = tl.maximum(largest, tl.abs(_scaled(x, scales + start, column + lanes, width, OUTER)))
    scale, inverse = row_scale(tl.max(largest))
    tl.store(out_scales + pair * len(widths) + part, scale)
    for column in range(0, width, BLOCK):
        if column > 0:
            row = _scaled(x, scales + start, column + lanes, width, OUTER)
        rotated = butterflies(row * inverse, 128).to(tl.float16)
        live = column + lanes < tl.cdiv(width, 128) * 128
        tl.store(out + column + lanes, rotated if NATURAL else as_decoded(rotated), mask=live)
