"""Residual add and RMSNorm."""

from torch import Tensor

from samebits.ops import fixed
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


@with_kernel("norm.add_norm")
def _add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    wide = total.float().contiguous()
    return (wide * fixed.inverse_rms(wide, eps)).mul_(weight.float() + offset).to(x.dtype), total
