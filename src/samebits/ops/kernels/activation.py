"""The gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.activation import Gate
from samebits.ops.kernels.formats import Stored
from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, program
from samebits.ops.kernels.rounding import emit, target
from samebits.ops.rounding import Rounded

BLOCK = tl.constexpr(1024)


def gate_constant(gate: Gate | None) -> tuple[float, ...] | None:
    return gate and tuple(map(float, gate))


def activate(y: Tensor, gate: Gate, weights: Tensor | None = None, into: Rounded | None = None) -> Tensor:
    out = y.new_empty(len(y), y.shape[1] // 2)
    launch(
        _activate,
        (len(y), cdiv(out.shape[1], BLOCK.value)),
        aligned(y),
        weights,
        out,
        target(into),
        WIDTH=out.shape[1],
        GATE=gate_constant(gate),
    )
    return out


def backward(y: Tensor, gate: Gate, weights: Tensor | None, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
    y = aligned(y)
    results = torch.empty_like(y), None if weights is None else torch.empty_like(weights)
    launch(
        _backward, (len(y),), y, weights, aligned(upstream), *results, WIDTH=y.shape[1] // 2, GATE=gate_constant(gate)
    )
    return results


@triton.jit
def _clamped(g: tl.tensor, u: tl.tensor, GATE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return (
        tl.minimum(g, GATE[1], propagate_nan=tl.PropagateNan.ALL),
        tl.clamp(u, -GATE[1], GATE[1], propagate_nan=tl.PropagateNan.ALL),
    )


@triton.jit
def gated(g: tl.tensor, u: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    g, u = _clamped(g, u, GATE)
    return g * tl.sigmoid(g * GATE[0]) * (u + GATE[2])


@triton.jit
def _halves(y: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    at, live = y + program(0) * 2 * WIDTH + columns, columns < WIDTH
    return tl.load(at, mask=live, other=0.0).to(tl.float32), tl.load(at + WIDTH, mask=live, other=0.0).to(tl.float32)


@triton.jit
def _activate(
    y: tl.tensor, weights: tl.tensor, out: tl.tensor, into: Stored, WIDTH: tl.constexpr, GATE: tl.constexpr
) -> None:
    begin()
    first = tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    g, u = _halves(y, columns, WIDTH)
    result = gated(g, u, GATE)
    if weights is not None:
        result *= tl.load(weights + program(0))
    tl.store(out + program(0) * WIDTH + columns, result, mask=columns < WIDTH)
    emit(into, first, result, out.dtype.element_ty)


@triton.jit
def _backward(
    y: tl.tensor,
    weights: tl.tensor,
    upstream: tl.tensor,
    dy: tl.tensor,
    dweights: tl.tensor,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    begin()
    row, total = program(0), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        raw_g, raw_u = _halves(y, columns, WIDTH)
        g, u = _clamped(raw_g, raw_u, GATE)
        d = tl.load(upstream + row * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
        s = tl.sigmoid(g * GATE[0])
        if weights is not None:
            total += d * (g * s * (u + GATE[2]))
            d *= tl.load(weights + row)
        dg = d * (u + GATE[2]) * s * (1.0 + g * GATE[0] * (1.0 - s))
        at = dy + row * 2 * WIDTH + columns
        tl.store(at, tl.where(raw_g > g, 0.0, dg), mask=columns < WIDTH)
        tl.store(at + WIDTH, tl.where(tl.abs(raw_u) > GATE[1], 0.0, d * g * s), mask=columns < WIDTH)
    if weights is not None:
        tl.store(dweights + row, tl.sum(total))
