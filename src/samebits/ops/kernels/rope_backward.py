"""The steps of `norm_rope_store` in reverse. If a part's weight has a gradient, one program takes all its heads."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.heads import Gradients, Heads
from samebits.ops.kernels.launch import aligned, begin, launch, member, program
from samebits.ops.kernels.norm import inverse_rms, rms_gradient
from samebits.ops.kernels.rope import (
    Part,
    closes,
    describe,
    mean_of,
    neighbours,
    partners,
    rounded,
    targets_of,
    turned,
    weighted,
)

ELEMENTS = 1024  # for one program, which is one warp and so needs no barriers


class Into(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    wants_x: tl.constexpr
    wants_weight: tl.constexpr
    wants_bias: tl.constexpr


def backward(first: Tensor, parts: Sequence[Heads], gradients: Sequence[Gradients]) -> None:
    arguments, into, programs = [], [], 0
    for part, wanted in zip(parts, gradients, strict=True):
        assert isinstance(part.out, Tensor)
        sums = wanted.weight is not None or wanted.bias is not None
        arguments.append(describe(part._replace(out=aligned(part.out)), programs, ELEMENTS, 1 if sums else None))
        into.append(Into(*map(member, wanted), *(tl.constexpr(each is not None) for each in wanted)))
        programs += arguments[-1].programs.value
    launch(_rope_backward, (len(first), programs), tuple(arguments), tuple(into), warps=1)


@triton.jit
def _rope_backward(parts: tl.tuple, into: tl.tuple) -> None:
    begin()
    for i in tl.static_range(len(parts)):
        chunk = tl.program_id(1) - parts[i].first_program
        if (chunk >= 0) & (chunk < parts[i].programs):
            _part(parts[i], into[i], program(0), chunk)


@triton.jit
def _part(part: Part, into: Into, row: tl.tensor, chunk: tl.tensor) -> None:
    channels = tl.arange(0, part.padded)[None, :]
    inside, written = channels < part.normed, part.heads
    if part.every > 1:
        written = tl.where(closes(part, row), part.heads, 0)
    d_weight, d_bias = tl.zeros((1, part.padded), tl.float32), tl.zeros((1, part.padded), tl.float32)
    for first in range(0, part.heads, part.height * part.programs):
        heads = first + chunk * part.height + tl.arange(0, part.height)
        live = (heads < written)[:, None] & (channels < part.width)
        if part.normed > 0:
            source = part.x + row * part.row_stride + heads[:, None] * part.head_stride + channels
            y = rounded(tl.load(source, mask=live, other=0.0), part)
        grad = _before_rope(part, row, heads, channels, live)
        if part.normed > 0:
            y = tl.where(inside, y - mean_of(y, channels, part), 0.0)
            scale = inverse_rms(y, part.eps, part.normed)
            unit = y * scale
            if into.wants_weight:
                d_weight += tl.sum(tl.where(live, grad * unit, 0.0), 0, keep_dims=True)
            if into.wants_bias:
                d_bias += tl.sum(tl.where(live, grad, 0.0), 0, keep_dims=True)
            dy = rms_gradient(unit, scale, weighted(grad, row, channels, inside, part), part.normed)
            grad = tl.where(inside, dy - mean_of(dy, channels, part), grad)
        if into.wants_x:
            target = into.x + (row * part.heads + heads[:, None]) * part.width + channels
            grad = tl.where(live, grad, 0.0) if part.every > 1 else grad
            tl.store(target, grad, mask=(heads < part.heads)[:, None] & (channels < part.width))
    if into.wants_weight:
        tl.store(into.weight + row * part.normed + channels, d_weight, mask=inside)
    if into.wants_bias:
        tl.store(into.bias + row * part.normed + channels, d_bias, mask=inside)


@triton.jit
def _before_rope(part: Part, row: tl.tensor, heads: tl.tensor, channels: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The incoming gradient, taken back through the Hadamard transform and RoPE."""
    source = part.out.data + targets_of(part, row, heads)[:, None] * part.width + channels
    grad = tl.load(source, mask=live, other=0.0).to(tl.float32)
    if part.hadamard:
        grad = _butterflies(grad, 1) * part.width**-0.5
    if part.half > 0:
        turns, step = partners(channels, part)
        if part.pairs:
            partner = neighbours(grad)
        elif part.hadamard:
            partner = tl.gather(grad, tl.where(turns, channels + step, channels).broadcast_to(grad.shape), 1)
        else:
            partner = tl.load(source + step, mask=live & turns, other=0.0).to(tl.float32)
        grad = tl.where(turns, turned(grad, partner, row, channels, turns, part), grad)
    return grad


@triton.jit
def _butterflies(y: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    """The steps of a fast Hadamard transform, from the one that pairs channels `APART` on."""
    if y.shape[1] == APART:
        return y
    else:
        pairs = y.reshape(y.shape[0], y.shape[1] // (2 * APART), 2, APART)
        weights = (tl.arange(0, 2) * -2.0)[None, None, :, None]
        return _butterflies(tl.fma(pairs, weights, tl.sum(pairs, 2, keep_dims=True)).reshape(y.shape), 2 * APART)
