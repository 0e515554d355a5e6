"""`ExactSum` in registers. A *total* is the tuple (top, high, low) of one tile.

A kernel starts from `nothing`, calls `include` for each term, and ends with `deposit`. No two programs of a launch may
deposit into one element.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops import exact
from samebits.ops.exact import ExactSum
from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, program

TOP_BITS, SPOILED, UNIT = map(tl.constexpr, (exact.TOP_BITS, exact.SPOILED, exact.UNIT))


@triton.jit
def nothing(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((ROWS, COLUMNS), tl.int64), tl.zeros((ROWS, COLUMNS), tl.int64)


@triton.jit
def _raised(total: tl.tuple, top: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    level = total[0] == top
    return tl.where(level, total[1], 0), tl.where(level, total[2], tl.where(total[0] + 1 == top, total[1], 0))


@triton.jit
def _merged(a: tl.tuple, b: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.maximum(a[0], b[0])
    a_high, a_low = _raised(a, top)
    b_high, b_low = _raised(b, top)
    return top, a_high + b_high, a_low + b_low


@triton.jit
def digits(term: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The total of one term."""
    bits = term.to(tl.float32).to(tl.int32, bitcast=True)
    exponent = (bits >> 23) & 255
    mantissa = (bits & 0x7FFFFF) | tl.where(exponent > 0, 0x800000, 0)
    first_bit = tl.maximum(exponent, 1) + 23
    wide = mantissa.to(tl.int64) << ((first_bit & 31) + 9).to(tl.int64)
    high, low = (wide >> 32) & 0xFFFFFFFF, wide & 0xFFFFFFFF
    top = tl.where(exponent == 255, SPOILED, first_bit >> 5)
    return top, tl.where(bits < 0, -high, high), tl.where(bits < 0, -low, low)


@triton.jit
def include(total: tl.tuple, term: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return _merged(total, digits(term))


@triton.jit
def deposit(into: ExactSum, offsets: tl.tensor, mask: tl.tensor, total: tl.tuple) -> None:
    words, low = tl.load(into.high + offsets, mask=mask), tl.load(into.low + offsets, mask=mask)
    top, high, low = _merged(((words & SPOILED).to(tl.int32), words >> TOP_BITS, low), total)
    tl.store(into.high + offsets, (high << TOP_BITS) | top, mask=mask)
    tl.store(into.low + offsets, low, mask=mask)


def add(terms: Tensor, total: ExactSum) -> None:
    count, size = terms.shape
    rows = 1 if size >= 1 << 15 else 64
    launch(_add, (cdiv(size, 512 // rows),), aligned(terms), total, count, size, ROWS=rows, COLUMNS=512 // rows)


def value(words: Tensor, low: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(low, dtype=dtype)
    launch(_value, (cdiv(out.numel(), 1024),), words, low, out, out.numel(), BLOCK=1024)
    return out


@triton.jit(do_not_specialize=["count"])
def _add(
    terms: tl.tensor, into: ExactSum, count: tl.tensor, size: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    begin()
    columns = program(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = nothing(ROWS, COLUMNS)
    for first in range(0, count, ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        total = include(total, tl.load(terms + rows * size + columns, mask=(rows < count) & (columns < size), other=0))
    top = tl.max(total[0], 0)
    high, low = _raised(total, top[None, :])
    deposit(into, columns, columns < size, (top, tl.sum(high, 0), tl.sum(low, 0)))


@triton.jit
def _value(words: tl.tensor, low: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    begin()
    at = program(0) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(words + at, mask=at < size)
    top = word & SPOILED
    whole = (word >> TOP_BITS).to(tl.float64) + tl.load(low + at, mask=at < size).to(tl.float64) * 2.0**-32
    scaled = whole * ((32 * top + UNIT + 1023) << 52).to(tl.float64, bitcast=True)
    scaled = tl.where(top == SPOILED, float("nan"), scaled)
    tl.store(out + at, scaled if out.dtype.element_ty == tl.float64 else scaled.to(tl.float32), mask=at < size)
