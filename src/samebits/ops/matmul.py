"""Linear layers, with an optional gated activation and LoRA."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from samebits.ops import fixed
from samebits.ops.activation import Activate, Gate, activate
from samebits.ops.backend import require, with_kernel
from samebits.ops.exact import exact_total
from samebits.ops.formats import stand_in
from samebits.ops.gradients import differentiating
from samebits.ops.lora import Lora, expand, factor_gradient, factors_of, shrink
from samebits.ops.outer import outer

_WIDENED_ROWS = 4096


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gate: Gate | None = None,
    fp32: bool = False,
    lora: Lora | None = None,
    detached: int = 0,
    unread: bool = False,
) -> Tensor:
    """`x @ weight.T + bias` for `x [rows, K]` and `weight [N, K]`, summed in fp32 along K and never split.

    The result has `x`'s dtype, or is left unrounded with `fp32`. With `gate`, the first half of the outputs gates the
    second, both rounded to `x`'s dtype first, and the result is `[rows, N / 2]`. `lora` lengthens the sum by its rank.
    The last `detached` outputs pass no gradient back. `unread` is for a recomputation's last op, of which only the
    backward pass is wanted: if it is differentiated, the result's values are undefined.
    """
    require(x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1], "linear takes x [rows, K] and weight [N, K]")
    require(bias is None or bias.shape == weight.shape[:1], "bias must be [N]")
    require(gate is None or (weight.shape[0] % 2 == 0 and not fp32), "a gated linear needs an even N and no fp32")
    require(0 <= detached < len(weight), "detached must leave some outputs")
    return _linear(x[:, None], weight[None], bias, gate, fp32, lora, detached, unread and gate is None).squeeze(1)


def head_linear(x: Tensor, weight: Tensor, *, lora: Lora | None = None) -> Tensor:
    """`linear` with a matrix for each head: `x [rows, heads, K]`, which may be a strided view, by `[heads, N, K]`."""
    require(x.ndim == weight.ndim == 3 and x.shape[1:] == weight.shape[::2], "head_linear takes weight [heads, N, K]")
    return _linear(x, weight, None, None, False, lora, 0, False)


def slot_linear(x: Tensor, weights: Lora, fp32: bool = False) -> Tensor:
    """`linear` by the `a` of each row's slot, or zeros. No gradient goes to `x`."""
    x, (a, _) = x.detach()[:, None], factors_of(weights)
    return (_SlotLinear.apply(x, a, weights, fp32) if differentiating(a) else shrink(x, weights, False, fp32)).squeeze(
        1
    )


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Gate | None,
    fp32: bool,
    lora: Lora | None,
    detached: int,
    unread: bool,
) -> Tensor:
    require(x.dtype == weight.dtype, "x and weight must have one dtype")
    if lora is not None:
        lora.check(x, weight)
    if not differentiating(x, weight, bias, *factors_of(lora)):
        return product(x, weight, bias, gate, fp32, lora, lora and shrink(x, lora), False)
    y = _Linear.apply(x, weight, bias, *factors_of(lora), fp32, lora, detached, unread)
    return y if gate is None else Activate.apply(y.squeeze(1), gate)[:, None]


@with_kernel("matmul.product")
def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Gate | None,
    fp32: bool,
    lora: Lora | None,
    shrunk: Tensor | None,
    transposed: bool,
) -> Tensor:
    """For `x [rows, matrices, K]`, and `shrunk` from `lora`. If `transposed`, `weight` is `[matrices, K, N]`."""
    weight = weight.mT if transposed else weight
    if not fp32 and bias is None:
        y = fixed.matmul_each(x, weight)
    else:
        wide = x.float()
        y = torch.cat([fixed.matmul_each(wide, part.float()) for part in weight.split(_WIDENED_ROWS, 1)], 2)
        y = y if bias is None else y + bias
    if lora is not None and shrunk is not None:
        expand(y, shrunk, lora, transposed)
    y = y if fp32 else y.to(x.dtype)
    return y if gate is None else activate(y[:, 0], gate)[:, None]


def input_gradient(upstream: Tensor, weight: Tensor, lora: Lora | None, shrunk: Tensor | None = None) -> Tensor:
    """dX, for `upstream [rows, matrices, N]` in the weight's dtype."""
    shrunk = shrink(upstream, lora, True) if lora and shrunk is None else shrunk
    return product(upstream, weight, None, None, False, lora, shrunk, True)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        a, b, fp32, lora, detached, unread = rest
        shrunk = lora and shrink(x, lora)
        _, for_weight, _, for_a, *_ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight or for_a else None, weight, bias, shrunk, a, b)
        ctx.lora, ctx.live = lora, weight.shape[1] - detached
        if unread:
            return stand_in((*x.shape[:2], weight.shape[1]), torch.float32 if fp32 else x.dtype, x.device)
        return product(x, weight, bias, None, fp32, lora, shrunk, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, shrunk, _, _), lora, live = ctx.saved_tensors, ctx.lora, ctx.live
        dy, wanted = upstream[..., :live].to(weight.dtype), ctx.needs_input_grad
        dshrunk = lora and shrink(dy, lora, True)
        dx = input_gradient(dy, weight[:, :live], lora, dshrunk) if wanted[0] else None
        dweight = dbias = None
        if wanted[1]:
            dweight = torch.zeros_like(weight)
            dweight[:, :live] = outer(dy, x, weight.dtype)
        if wanted[2]:
            dbias = torch.zeros_like(bias)
            dbias[:live] = exact_total(dy[:, 0])
        da = factor_gradient(lora, 0, dshrunk, x, lora.spans_for(len(dy))) if wanted[3] else None
        db = factor_gradient(lora, 1, dy, shrunk, lora.spans_for(len(dy))) if wanted[4] else None
        return dx, dweight, dbias, da, db, None, None, None, None


class _SlotLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, weights: Lora, fp32: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weights = weights
        return shrink(x, weights, False, fp32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weights = ctx.saved_tensors, ctx.weights
        return None, factor_gradient(weights, 0, upstream.to(x.dtype), x, weights.spans_for(len(x))), None, None
