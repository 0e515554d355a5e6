"""DeepSeek-V4's hyper-connections: the residual is several streams, which each sublayer reads and writes by weight."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from samebits.ops import mixing
from samebits.ops.backend import require
from samebits.ops.exact import exact_total
from samebits.ops.gradients import differentiating
from samebits.ops.mixing import Hyper
from samebits.ops.norm import gain_gradient
from samebits.ops.outer import outer
from samebits.ops.rounding import Rounded, check_emit

__all__ = ["Hyper", "hyper_read", "hyper_write"]


def hyper_read(
    streams: Tensor, hyper: Hyper, weight: Tensor, eps: float, *, emit: Rounded | None = None
) -> tuple[Tensor, Tensor]:
    """From `streams [rows, n, width]`, a sublayer's input, rounded and then RMS-normed with `weight` and `eps`.

    Also returns `hyper_write`'s fp32 coefficients, `[rows, n + n * n]`, or `[rows, 0]` before the head.
    """
    require(streams.ndim == 3 and weight.shape == streams.shape[2:], "hyper_read takes streams [rows, n, width]")
    n, (count, columns) = streams.shape[1], hyper.fn.shape
    require(count in (n, n * (n + 2)) and columns == n * len(weight), "fn must be [n or n * (n + 2), n * width]")
    require(hyper.base.shape == (count,) and len(hyper.scale) == (1 if count == n else 3), "base, scale must fit fn")
    check_emit(emit, len(streams), len(weight))
    operands = streams, weight, hyper.fn, hyper.base, hyper.scale
    if differentiating(*operands):
        return _Read.apply(*operands, hyper.eps, hyper.iterations, float(eps), emit)
    return mixing.read(streams, hyper, weight, float(eps), emit)[:2]


def hyper_write(streams: Tensor, branch: Tensor, coefficients: Tensor) -> Tensor:
    """The streams remixed, plus their share of a sublayer's output `branch [rows, width]`: in fp32, rounded once."""
    require(streams.ndim == 3 and branch.shape == streams.shape[::2], "hyper_write takes streams [rows, n, width]")
    require(coefficients.shape == (len(streams), streams.shape[1] * (streams.shape[1] + 1)), "coefficients do not fit")
    body = _Write.apply if differentiating(streams, branch, coefficients) else mixing.write
    return body(streams, branch, coefficients)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> tuple[Tensor, Tensor]:
        streams, weight, *hyper, eps, emit = operands
        x, coefficients, products = mixing.read(streams, Hyper(*hyper), weight, eps, emit)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(products, *operands[:5])
        ctx.settings = operands[5:8]
        return x, coefficients

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dx: Tensor | None, d_coefficients: Tensor | None) -> tuple[Tensor | None, ...]:
        (products, streams, weight, fn, base, scale), (floor, iterations, eps) = ctx.saved_tensors, ctx.settings
        hyper, n, wanted = Hyper(fn, base, scale, floor, iterations), streams.shape[1], ctx.needs_input_grad
        d_coefficients = d_coefficients if len(hyper.fn) > n else None
        d_streams = d_weight = d_fn = d_base = d_scale = None
        if dx is not None and wanted[1]:
            ones = torch.ones_like(weight)
            d_weight = gain_gradient(lambda rows: mixing.read(rows, hyper, ones, eps)[0], streams, dx, weight.dtype)
        if (dx is not None or d_coefficients is not None) and (wanted[0] or any(wanted[2:])):
            d_streams, terms = mixing.read_backward(
                streams, hyper, weight, eps, products, dx, d_coefficients, wanted[0]
            )
            if wanted[2]:
                d_fn = outer(terms[:, :1].to(streams.dtype), streams.flatten(1)[:, None], hyper.fn.dtype)[0]
            if wanted[3]:
                d_base = exact_total(terms[:, 1])
            if wanted[4]:
                d_scale = torch.stack(
                    [exact_total(kind.flatten()) for kind in terms[:, 2].split(mixing.kinds(hyper, n), 1)]
                )
        return d_streams, d_weight, d_fn, d_base, d_scale, None, None, None, None


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, streams: Tensor, branch: Tensor, coefficients: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(streams, branch, coefficients)
        return mixing.write(streams, branch, coefficients)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        operands = ctx.saved_tensors
        into = [x.new_empty(x.shape) if want else None for x, want in zip(operands, ctx.needs_input_grad, strict=True)]
        mixing.write_backward(grad, *operands, *into)
        return tuple(into)
