"""Residual add and RMSNorm. One program takes one row, in a layout that follows the width alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.formats import Stored
from samebits.ops.kernels.launch import aligned, begin, launch, power_of_2, program
from samebits.ops.kernels.rounding import emit, target
from samebits.ops.rounding import Rounded


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float, into: Rounded | None = None
) -> tuple[Tensor, Tensor]:
    x = aligned(x)
    out, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    block = power_of_2(x.shape[1])
    launch(
        _add_norm,
        (len(x),),
        *(x, None if residual is None else aligned(residual), aligned(weight), out, total, target(into), eps, offset),
        WIDTH=x.shape[1],
        BLOCK=block,
        warps=min(8, max(1, block // 512)),
    )
    return out, total


def backward(total: Tensor, weight: Tensor, d_out: Tensor, d_total: Tensor | None, eps: float, offset: float) -> Tensor:
    dx, block = total.new_empty(total.shape), power_of_2(total.shape[1])
    launch(
        _add_norm_backward,
        (len(dx),),
        *(aligned(total), aligned(weight), aligned(d_out), None if d_total is None else aligned(d_total), dx),
        *(eps, offset),
        WIDTH=dx.shape[1],
        BLOCK=block,
        warps=min(8, max(1, block // 512)),
    )
    return dx


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + eps)


@triton.jit
def rms_gradient(unit: tl.tensor, scale: tl.tensor, grad: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return (grad - unit * (tl.sum(grad * unit, -1, keep_dims=True) / WIDTH)) * scale


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    into: Stored,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    columns = tl.arange(0, BLOCK)
    live = columns < WIDTH
    at = program(0) * WIDTH + columns
    gain = tl.load(weight + columns, mask=live).to(tl.float32) + offset
    row = tl.load(x + at, mask=live, other=0.0)
    if residual is not None:
        row = (row.to(tl.float32) + tl.load(residual + at, mask=live, other=0.0).to(tl.float32)).to(row.dtype)
        tl.store(total + at, row, mask=live)
    wide = row.to(tl.float32)
    y = wide * inverse_rms(wide, eps, WIDTH) * gain
    tl.store(out + at, y, mask=live)
    emit(into, 0, y, out.dtype.element_ty)


@triton.jit
def _add_norm_backward(
    total: tl.tensor,
    weight: tl.tensor,
    d_out: tl.tensor,
    d_total: tl.tensor,
    dx: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    columns = tl.arange(0, BLOCK)
    live = columns < WIDTH
    at = program(0) * WIDTH + columns
    gain = tl.load(weight + columns, mask=live, other=0.0).to(tl.float32) + offset
    row = tl.load(total + at, mask=live, other=0.0).to(tl.float32)
    grad = tl.load(d_out + at, mask=live, other=0.0).to(tl.float32) * gain
    if d_total is not None:
        passing = tl.load(d_total + at, mask=live)
    scale = inverse_rms(row, eps, WIDTH)
    grad = rms_gradient(row * scale, scale, grad, WIDTH)
    if d_total is not None:
        grad += passing.to(tl.float32)
    tl.store(dx + at, grad, mask=live)
