"""Decoders for weights with a scale for each block. `ops/quantized.py` gives the order of 4-bit codes in a word."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from samebits.ops import quantized
from samebits.ops.kernels.formats import fp4_values, scale_values
from samebits.ops.kernels.launch import aligned, begin, cdiv, constant, launch, member, program
from samebits.ops.scaled import Blocks

WIDENED_RANGE = tl.constexpr(quantized.WIDENED_RANGE)


class Scales(NamedTuple):
    """How codes become values, as one kernel argument."""

    blocks: Tensor
    tops: Tensor  # if `widened`
    inputs: Tensor  # the scales of the other operand, if `packed`
    height: int  # of a matrix of scales
    width: int
    bits: tl.constexpr  # of a code
    integer: tl.constexpr
    rows: tl.constexpr  # of a block
    columns: tl.constexpr
    widened: tl.constexpr
    packed: tl.constexpr


def scales_of(scales: Tensor, blocks: Blocks, tops: Tensor | None = None, inputs: Tensor | None = None) -> Scales:
    constants = map(
        constant,
        (
            8 // blocks.per_byte,
            blocks.codes == "int4",
            blocks.rows,
            blocks.columns,
            tops is not None,
            inputs is not None,
        ),
    )
    return Scales(scales, member(tops), member(inputs), *scales.shape[-2:], *constants)


@triton.constexpr_function
def gcd(a: int, b: int) -> int:
    return math.gcd(a, b)


@triton.jit
def block_scales(
    of: Scales, matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """As they are stored, for `COLUMNS` from `first` on: one for each of some equal runs."""
    RUN: tl.constexpr = gcd(of.columns, COLUMNS)
    return scales_at(of, matrix, rows, live, first, tl.arange(0, COLUMNS // RUN), RUN)


@triton.jit
def scales_at(
    of: Scales,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    runs: tl.tensor,
    RUN: tl.constexpr,
) -> tl.tensor:
    index = first // RUN + runs[None, :] if of.columns == RUN else (first + runs[None, :] * RUN) // of.columns
    starts = (tl.cast(matrix, tl.int64) * of.height + rows // of.rows) * of.width
    return tl.load(of.blocks + starts[:, None] + index, mask=live[:, None] & (index < of.width), other=0)


@triton.jit
def _spread(x: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    if x.shape[1] < COLUMNS:
        x = x[:, :, None].broadcast_to(x.shape[0], x.shape[1], COLUMNS // x.shape[1]).reshape(x.shape[0], COLUMNS)
    return x


@triton.jit
def _nibble_values(nibbles: tl.tensor, INTEGER: tl.constexpr) -> tl.tensor:
    return (nibbles & 15).to(tl.float32) - 8.0 if INTEGER else fp4_values(nibbles)


@triton.jit
def _pair(
    words: tl.tensor, scales: tl.tensor, J: tl.constexpr, INTEGER: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Nibbles `J` and `J + 4`, scaled and joined. In bf16 both are made in place, and rounded as in fp32."""
    if cuda_capability_geq(8, 0) and tl.bfloat16 == DTYPE and (scales.dtype == tl.uint8 or scales.dtype == tl.bfloat16):
        if scales.dtype == tl.uint8:
            factor = tl.maximum(scales.to(tl.uint32) << 7, 0x40)
        else:
            factor = scales.to(tl.uint16, bitcast=True).to(tl.uint32)
        if not INTEGER:  # the sign goes on top, and the rest where it reads as the value times 2^-126
            both = (words >> (J // 2 * 8)) & (0x000F000F << J % 2 * 4)  # two pairs share a shift
            both, gain, shift = (both * (0x1040 >> J % 2 * 4)) & 0x81C081C0, 0x7E80, 0x8000
        else:  # 128 + the code
            both, gain, shift = (words >> (4 * J)) & 0x000F000F | 0x43004300, 0x3F80, 0xC308
        operands = [both, (both & 0) + gain, (both & 0) + shift, _spread(factor, words.shape[1])]
        both = tl.inline_asm_elementwise(
            "{ .reg .b32 y, z; mov.b32 z, 0x80008000; fma.rn.bf16x2 y, $1, $2, $3; fma.rn.bf16x2 $0, y, $4, z; }",
            "=r,r,r,r,r",
            [operands[0], operands[1] * 0x10001, operands[2] * 0x10001, operands[3] * 0x10001],
            tl.uint32,
            is_pure=True,
            pack=1,
        )
        return tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    else:
        factor = _spread(scale_values(scales), words.shape[1])
        low, high = _nibble_values(words >> (4 * J), INTEGER), _nibble_values(words >> (4 * J + 16), INTEGER)
        return tl.join(low * factor, high * factor).to(DTYPE)


@triton.jit
def fp8_values(codes: tl.tensor, factors: tl.tensor, SCALES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """`SCALES` is how the factors were stored. Powers of 2 scale two values at once in bf16, rounding as fp32 would."""
    if cuda_capability_geq(9, 0) and tl.bfloat16 == DTYPE and tl.uint8 == SCALES:
        # The sign fills a high byte, and the rest goes where it reads as the value times 2^-120.
        return tl.inline_asm_elementwise(
            """{ .reg .b32 a, gain, z; mov.b32 gain, 0x7B807B80; mov.b32 z, 0x80008000;
            cvt.u32.u16 a, $1; prmt.b32 a, a, 0, 0x9180; mul.lo.u32 a, a, 16; and.b32 a, a, 0x87F087F0;
            fma.rn.bf16x2 a, a, gain, z; fma.rn.bf16x2 $0, a, $2, z; }""",
            "=r,h,r",
            [codes.to(tl.uint8, bitcast=True), (factors.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)],
            tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        return (codes.to(tl.float32) * factors).to(DTYPE)


@triton.jit
def decoded(of: Scales, codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A tile of FP8 codes, or of words of 4-bit ones, as values."""
    ROWS: tl.constexpr = codes.shape[0]
    if of.bits == 8:
        return fp8_values(codes, _spread(scale_values(scales), codes.shape[1]), scales.dtype, DTYPE)
    else:
        words = codes.to(tl.uint32, bitcast=True)
        low = tl.join(_pair(words, scales, 0, of.integer, DTYPE), _pair(words, scales, 1, of.integer, DTYPE))
        high = tl.join(_pair(words, scales, 2, of.integer, DTYPE), _pair(words, scales, 3, of.integer, DTYPE))
        values = tl.join(low, high).reshape(ROWS, codes.shape[1] // 4, 4, 2, 2, 2)
        values = values.permute(0, 1, 3, 2, 5, 4) if of.widened else values.permute(0, 1, 5, 4, 2, 3)
        return values.reshape(ROWS, codes.shape[1] * 8)


@triton.jit
def _bytes(words: tl.tensor) -> tl.tensor:
    """`[..., 2, 2]`, the lowest first."""
    even, odd = (
        tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8)),
        tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8)),
    )
    return tl.join(even, odd).to(tl.float8e4nv, bitcast=True)


@triton.jit
def widened(codes: tl.tensor, scales: tl.tensor, tops: tl.tensor) -> tl.tensor:
    """Words of FP4 codes as FP8, which times `widened_scale` are their values."""
    words = codes.to(tl.uint32, bitcast=True)
    steps = _spread((scales.to(tl.int32) - tops.to(tl.int32)[:, None] + WIDENED_RANGE).to(tl.uint32), words.shape[1])
    small, large = steps * 0x08080800 + 0x14100800, steps * 0x08080808 + 0x24201C18  # the eight magnitudes, a byte each
    if cuda_capability_geq(8, 9):
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 m, n, s, t;
            and.b32 m, $2, 0x77777777; shl.b32 t, $2, 4;
            prmt.b32 n, $3, $4, m; prmt.b32 s, t, $2, 0x5140; lop3.b32 n, s, 0x80808080, n, 0xEA;
            shr.u32 m, m, 16;
            prmt.b32 m, $3, $4, m; prmt.b32 s, t, $2, 0x7362; lop3.b32 $1, s, 0x80808080, m, 0xEA;
            mov.b32 $0, n; }""",
            "=r,=r,r,r,r",
            [words, small, large],
            (tl.uint32, tl.uint32),
            is_pure=True,
            pack=1,
        )
    else:
        low, high = _looked_up(words, small, large), _looked_up(words >> 16, small, large)
    values = tl.join(_bytes(low), _bytes(high)).reshape(words.shape[0], words.shape[1] // 4, 4, 4, 2)
    return values.permute(0, 1, 4, 2, 3).reshape(words.shape[0], words.shape[1] * 8)


@triton.jit
def _looked_up(words: tl.tensor, small: tl.tensor, large: tl.tensor) -> tl.tensor:
    result = tl.zeros_like(words)
    for i in tl.static_range(4):
        code = words >> (4 * i)
        size = (tl.where((code & 4) == 0, small, large) >> ((code & 3) * 8)) & 0x7F
        result |= (size | ((code & 8) << 4)) << (8 * i)
    return result


@triton.jit
def widened_scale(tops: tl.tensor) -> tl.tensor:
    return scale_values((tl.maximum(tops, WIDENED_RANGE) - 6).to(tl.uint8))


def dequantize(codes: Tensor, scales: Tensor, blocks: Blocks, dtype: torch.dtype) -> Tensor:
    out = codes.new_empty(len(codes), codes.shape[1] * blocks.per_byte, dtype=dtype)
    source = aligned(codes).view(torch.float8_e4m3fn) if blocks.codes == "e4m3" else aligned(codes)
    grid = cdiv(len(out), 8) * cdiv(out.shape[1], 512)
    launch(_dequantize, (grid,), source, scales_of(aligned(scales), blocks), out, *out.shape, ROWS=8, COLUMNS=512)
    return out


@triton.jit
def _dequantize(
    codes: tl.tensor, of: Scales, out: tl.tensor, N: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    begin()
    rows, first = (
        program(0) // tl.cdiv(K, COLUMNS) * ROWS + tl.arange(0, ROWS),
        tl.program_id(0) % tl.cdiv(K, COLUMNS) * COLUMNS,
    )
    columns, live = first + tl.arange(0, COLUMNS)[None, :], rows[:, None] < N
    if of.bits == 8:
        values = tl.load(codes + rows[:, None] * K + columns, mask=live & (columns < K), other=0.0).to(tl.float32)
    else:
        pairs = first // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        both = tl.load(codes + rows[:, None] * (K // 2) + pairs, mask=live & (pairs < K // 2), other=0)
        values = tl.interleave(_nibble_values(both, of.integer), _nibble_values(both >> 4, of.integer))
    values *= _spread(scale_values(block_scales(of, 0, rows, rows < N, first, COLUMNS)), COLUMNS)
    tl.store(out + rows[:, None] * K + columns, values, mask=live & (columns < K))
