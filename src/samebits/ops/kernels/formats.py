"""Reading and writing rows that may be packed. `ops/formats.py` defines the values."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from samebits.ops import formats
from samebits.ops.backend import require
from samebits.ops.formats import Packed, Rows
from samebits.ops.kernels.launch import constant, member, power_of_2

FP8_MAX, FP8_LEAST = tl.constexpr(formats.FP8_MAX), tl.constexpr(formats.FP8_LEAST)
FP4_MAX, FP4_LEAST = tl.constexpr(formats.FP4_MAX), tl.constexpr(formats.FP4_LEAST)


class Stored(NamedTuple):
    """`Rows` as one kernel argument, laid end to end. A row is `body` channels of `data`, then `tail` of `plain`."""

    data: tl.tensor  # the model's dtype, FP8, or FP4 in bytes
    scales: tl.tensor  # if `group`
    plain: tl.tensor  # if `tail`
    stride: tl.constexpr  # of `data`
    plain_stride: tl.constexpr
    body: tl.constexpr
    tail: tl.constexpr
    group: tl.constexpr
    rounded_up: tl.constexpr  # scales are powers of 2


def stored(rows: Rows, tail: int = 0) -> Stored:
    """An unpacked row is cut `tail` channels before its end."""
    require(all(plane.is_contiguous() for plane in formats.planes(rows)), "on a GPU, a cache must be contiguous")
    width = rows.shape[-1]
    if not isinstance(rows, Packed):
        sizes = (width, width, width - tail, tail, 0, False)
        return Stored(rows, member(None), member(rows[..., width - tail :] if tail else None), *map(constant, sizes))
    codes, group, scale, tail = rows.format
    require(group in (0, power_of_2(group)), "on a GPU, a scale's group must be a power of 2")
    values = rows.codes.view(torch.float8_e4m3fn) if codes == "e4m3" else rows.codes
    sizes = (values.shape[-1], tail, width - tail, tail, group, scale != "fp32")
    return Stored(values, member(rows.scales), member(rows.plain), *map(constant, sizes))


@triton.jit
def read_plane(
    plane: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ONCE: tl.constexpr = False,
) -> tl.tensor:
    """`[rows, PADDED]`, zero outside the live rows and `WIDTH`. `live` may be None. Rows read `ONCE` leave L2 first."""
    EVICT: tl.constexpr = "evict_first" if ONCE else ""
    columns = tl.arange(0, PADDED)[None, :]
    pointers = plane + rows.to(tl.int64)[:, None] * stride + columns
    if live is None and WIDTH == PADDED:
        return tl.load(pointers, eviction_policy=EVICT)
    elif live is None:
        return tl.load(pointers, mask=columns < WIDTH, other=0.0, eviction_policy=EVICT)
    else:
        return tl.load(pointers, mask=live[:, None] & (columns < WIDTH), other=0.0, eviction_policy=EVICT)


@triton.jit
def fp4_values(codes: tl.tensor) -> tl.tensor:
    """The bits go into a float16, whose exponent's bias is 14 more."""
    wide = codes.to(tl.uint16)
    return (((wide & 7) << 9) | ((wide & 8) << 12)).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def scale_values(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:
        return tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)  # 2^-127 is subnormal
    else:
        return scales.to(tl.float32)


@triton.jit
def as_operand(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Unpacked values for a product, which then sums in the same order as for any others.

    If the compiler could see that they came from 8-bit loads, it would regroup K in some tilings. The move that hides
    that is impure, so that it stays in place, except on sm_100, whose pipeliner cannot take that.
    """
    PURE: tl.constexpr = cuda_capability_geq(10, 0) and not cuda_capability_geq(12, 0)
    values = values.to(DTYPE)
    if cuda_capability_geq(8, 9):
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=PURE, pack=2)
    return values


@triton.jit
def read_body(
    cache: Stored, rows: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr, ONCE: tl.constexpr = False
) -> tl.tensor:
    """Rows whose body is a power of 2 wide, unpacked to `DTYPE`."""
    if cache.data.dtype.element_ty == tl.uint8:
        codes = read_plane(cache.data, rows, live, cache.stride, cache.body // 2, cache.body // 2, ONCE)
        values = tl.interleave(fp4_values(codes), fp4_values(codes >> 4))
    else:
        values = read_plane(cache.data, rows, live, cache.stride, cache.body, cache.body, ONCE)
    if cache.group > 0:
        GROUPS: tl.constexpr = cache.body // cache.group
        scales = scale_values(read_plane(cache.scales, rows, live, GROUPS, GROUPS, GROUPS))
        spread = scales[:, :, None].broadcast_to(rows.shape[0], GROUPS, cache.group)
        values = as_operand(values.to(tl.float32) * spread.reshape(values.shape), DTYPE)
    elif values.dtype != DTYPE:
        values = as_operand(values, DTYPE)
    return values


@triton.jit
def _fp8(y: tl.tensor) -> tl.tensor:
    return tl.clamp(y, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL).to(tl.float8e4nv)


@triton.jit
def write_rows(cache: Stored, rows: tl.tensor, live: tl.tensor, y: tl.tensor, first: tl.tensor = 0) -> None:
    """Round and store the fp32 tile `y`, from column `first` on. Rows of 16 bits with a group are rounded as FP8."""
    HEIGHT: tl.constexpr = y.shape[0]
    PADDED: tl.constexpr = y.shape[1]
    FP4: tl.constexpr = cache.data.dtype.element_ty == tl.uint8
    rows, live, columns = rows.to(tl.int64)[:, None], live[:, None], first + tl.arange(0, PADDED)[None, :]
    if cache.tail > 0:
        in_tail = (columns >= cache.body) & (columns < cache.body + cache.tail)
        tl.store(cache.plain + rows * cache.plain_stride + columns - cache.body, y, mask=live & in_tail)
    if cache.group > 0:
        GROUPS: tl.constexpr = cache.body // cache.group
        groups = y.reshape(HEIGHT, PADDED // cache.group, cache.group)
        largest = tl.maximum(tl.max(tl.abs(groups), 2), FP4_LEAST if FP4 else FP8_LEAST).to(tl.float32)
        scales = largest * (1.0 / (FP4_MAX if FP4 else FP8_MAX))
        if cache.rounded_up:
            scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
        y = tl.div_rn(groups, scales[:, :, None])
        if cache.data.dtype.element_ty.primitive_bitwidth == 16:
            y = _fp8(y).to(tl.float32) * scales[:, :, None]
        else:
            if cache.scales.dtype.element_ty == tl.uint8:
                scales = scales.to(tl.int32, bitcast=True) >> 23
            group = first // cache.group + tl.arange(0, PADDED // cache.group)[None, :]
            tl.store(cache.scales + rows * GROUPS + group, scales, mask=live & (group < GROUPS))
        y = y.reshape(HEIGHT, PADDED)
    if FP4:
        size = tl.abs(y)
        codes = ((y.to(tl.int32, bitcast=True) >> 28) & 8) + (size > 0.25) + (size >= 0.75) + (size > 1.25)
        low, high = (
            (codes + (size >= 1.75) + (size > 2.5) + (size >= 3.5) + (size > 5.0))
            .reshape(HEIGHT, PADDED // 2, 2)
            .split()
        )
        pairs = first // 2 + tl.arange(0, PADDED // 2)[None, :]
        tl.store(cache.data + rows * cache.stride + pairs, low | (high << 4), mask=live & (pairs < cache.body // 2))
    else:
        if cache.data.dtype.element_ty == tl.float8e4nv:
            y = _fp8(y)
        tl.store(cache.data + rows * cache.stride + columns, y, mask=live & (columns < cache.body))
