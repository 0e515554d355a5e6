"""Linear layers, with an optional gated activation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel

_WIDENED_ROWS = 4096


class Gate(NamedTuple):
    """`g * sigmoid(alpha * g) * (u + shift)`, with `g <= limit` and `|u| <= limit`. The defaults give SwiGLU."""

    alpha: float = 1.0
    limit: float = math.inf
    shift: float = 0.0


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gate: Gate | None = None, fp32: bool = False
) -> Tensor:
    """`x @ weight.T + bias` for `x [rows, K]` and `weight [N, K]`, summed in fp32 along K and never split.

    The result has `x`'s dtype, or is left unrounded with `fp32`. With `gate`, the first half of the outputs gates the
    second, both rounded to `x`'s dtype first, and the result is `[rows, N / 2]`.
    """
    require(x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1], "linear takes x [rows, K] and weight [N, K]")
    require(x.dtype == weight.dtype, "x and weight must have one dtype")
    require(bias is None or bias.shape == weight.shape[:1], "bias must be [N]")
    require(gate is None or (weight.shape[0] % 2 == 0 and not fp32), "a gated linear needs an even N and no fp32")
    return _linear(x[:, None], weight[None], bias, gate, fp32)[:, 0]


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`linear` with a matrix for each head: `x [rows, heads, K]`, which may be a strided view, by `[heads, N, K]`."""
    require(x.ndim == weight.ndim == 3 and x.shape[1:] == weight.shape[::2], "head_linear takes weight [heads, N, K]")
    require(x.dtype == weight.dtype, "x and weight must have one dtype")
    return _linear(x, weight, None, None, False)


def activate(y: Tensor, gate: Gate) -> Tensor:
    """In fp32."""
    g, u = y.float().chunk(2, -1)
    g, u = g.clamp(max=gate.limit), u.clamp(-gate.limit, gate.limit)
    return g * fixed.sigmoid(g * gate.alpha) * (u + gate.shift)


@with_kernel("matmul.linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, gate: Gate | None, fp32: bool) -> Tensor:
    def product(rows: Tensor, matrix: Tensor) -> Tensor:
        if not fp32 and bias is None:
            return fixed.matmul(rows, matrix)
        wide = rows.float()
        y = torch.cat([fixed.matmul(wide, part.float()) for part in matrix.split(_WIDENED_ROWS)], 1)
        y = y if bias is None else y + bias
        return y if fp32 else y.to(x.dtype)

    heads = list(map(product, x.unbind(1), weight.unbind()))
    y = heads[0][:, None] if len(heads) == 1 else torch.stack(heads, 1)
    return y if gate is None else activate(y, gate).to(x.dtype)
