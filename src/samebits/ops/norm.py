"""Residual add and RMSNorm."""

from torch import Tensor

from samebits.ops.backend import require, with_kernel


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Returns `(rms_norm(s) * (weight + offset), s)`, where `s = x + residual` is rounded to `x`'s dtype.

    `x` is `[rows, width]`. The norm is computed in fp32 and rounded once. Gemma-style norms have `offset=1`.
    """
    require(x.ndim == 2 and weight.shape == x.shape[1:], "add_norm takes x [rows, width] and weight [width]")
    require(residual is None or (residual.shape, residual.dtype) == (x.shape, x.dtype), "residual must be like x")
    return _add_norm(x, residual, weight, float(eps), float(offset))


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    wide = x.float().contiguous()
    scale = (wide * wide).sum(-1, keepdim=True).div_(x.shape[-1]).add_(eps).rsqrt_()
    return (wide * scale).mul_(weight.float() + offset).to(x.dtype)


@with_kernel("norm.add_norm")
def _add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return rms_norm(total, weight, eps, offset), total
