"""Gated MLPs, grouped by expert."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from samebits.ops.activation import Gate, activate, activate_backward
from samebits.ops.backend import require
from samebits.ops.exact import ExactSum
from samebits.ops.formats import stand_in
from samebits.ops.gradients import differentiating
from samebits.ops.grouped import Plan, combine, multiply_pairs, plan, shrink_pairs
from samebits.ops.lora import Lora, factor_gradient, factors_of
from samebits.ops.outer import Members, add_outer
from samebits.ops.paging import SPAN, Spans

Loras = tuple[Lora | None, Lora | None]


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate: Gate,
    *,
    weigh_first: bool = False,
    lora: Loras = (None, None),
    unread: bool = False,
) -> Tensor:
    """The sum over a row's slots of `weight * down[id] @ gate(gate_up[id] @ x)`.

    `x` is `[rows, hidden]`; `ids` (int32, distinct within a row) and `weights` (fp32) are `[rows, slots]`; `gate_up`
    is `[experts, 2 * width, hidden]` and `down` is `[experts, hidden, width]`. Each expert computes what `linear`
    does. Their outputs are added in fp32 in slot order, and rounded once. With `weigh_first`, as in DeepSeek-V4, the
    weight is applied before the gated result is rounded, not after `down`. `lora` is for `gate_up` and for `down`,
    and `unread` is as in `linear`.
    """
    require(x.ndim == 2 and down.ndim == 3 and down.shape[1] == x.shape[1], "down must be [experts, hidden, width]")
    require(gate_up.shape == (len(down), 2 * down.shape[2], x.shape[1]), "gate_up must be [experts, 2 * width, hidden]")
    require(x.dtype == gate_up.dtype == down.dtype, "x and the experts must have one dtype")
    require(ids.ndim == 2 and len(ids) == len(x) and ids.shape == weights.shape, "ids, weights must be [rows, slots]")
    require((ids.dtype, weights.dtype) == (torch.int32, torch.float32), "ids must be int32 and weights fp32")
    for each, weight in zip(lora, (gate_up, down), strict=True):
        if each is not None:
            each.check(x, weight)
    inputs = (x, weights, gate_up, *factors_of(lora[0]), down, *factors_of(lora[1]))
    if differentiating(*inputs):
        return _Experts.apply(*inputs, ids, gate, weigh_first, lora, unread)
    pairs = plan(ids, len(down), False)
    gated, _ = _product(x, pairs, gate_up, lora[0], True, False, gate, weights if weigh_first else None)
    outputs, _ = _product(gated, pairs, down, lora[1], False, False)
    return combine(outputs, ids.shape[1], None if weigh_first else weights)


def _product(
    x: Tensor, pairs: Plan, weight: Tensor, lora: Lora | None, spread: bool, transposed: bool, *gating: Any
) -> tuple[Tensor, Any]:
    shrunk = lora and shrink_pairs(x, pairs, lora, spread, transposed)
    return multiply_pairs(x, pairs, weight, lora, shrunk, spread, transposed, *gating), shrunk


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        gate_up, _, _, down, _, _, ids, gate, weigh_first, lora, unread = rest
        pairs = plan(ids, len(down), True)
        shares = weights.flatten()[pairs.order]
        raw, first_shrunk = _product(x, pairs, gate_up, lora[0], True, False)
        gated = activate(raw, gate, shares if weigh_first else None)
        second_shrunk = lora[1] and shrink_pairs(gated, pairs, lora[1], False, False)
        ctx.save_for_backward(x, shares, raw, gated, first_shrunk, second_shrunk, *rest[:7])
        ctx.settings = pairs, gate, weigh_first, lora
        if unread:
            return stand_in(x.shape, x.dtype, x.device)
        outputs = multiply_pairs(gated, pairs, down, lora[1], second_shrunk, False, False)
        return combine(outputs, ids.shape[1], None if weigh_first else weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """The routing weight is applied where pairs are narrowest, so `upstream` is never copied for each pair."""
        x, shares, raw, gated, first_shrunk, second_shrunk, gate_up, _, _, down, *_ = ctx.saved_tensors
        (pairs, gate, weigh_first, lora), wanted = ctx.settings, ctx.needs_input_grad
        dgated, second_back = _product(upstream, pairs, down, lora[1], True, True)
        draw, dshares = activate_backward(raw, gate, shares, dgated)
        dpairs, first_back = _product(draw, pairs, gate_up, lora[0], False, True)
        assert dshares is not None
        dweights = torch.empty_like(dshares).index_copy_(0, pairs.order.long(), dshares).view(pairs.ids.shape)
        results: list[Tensor | None] = [combine(dpairs, pairs.ids.shape[1], None), dweights, *[None] * 11]
        if not any(wanted[2:]):
            return tuple(results)

        def weighed(narrow: Tensor) -> Tensor:
            return narrow if weigh_first else (narrow * shares[:, None]).to(narrow.dtype)

        known = next(filter(None, lora), None)
        spans = known.spans_for(len(x)) if known else Spans.build([range(len(x))], SPAN, x.device)
        bounds, rows = _bounds(pairs, len(down), spans), pairs.order // pairs.ids.shape[1]
        own = torch.arange(len(rows), dtype=torch.int32, device=x.device)
        # For the weight, `a` and `b` of each product: its gradient's two operands, and where a sorted pair is in them.
        operands = [
            lambda: (draw, x, own, rows),
            lambda: (first_back, x, own, rows),
            lambda: (draw, first_shrunk, own, own),
            lambda: (upstream, weighed(gated), rows, own),
            lambda: (weighed(second_back), gated, own, own),
            lambda: (upstream, weighed(second_shrunk), rows, own),
        ]
        for i in filter(wanted[2:].__getitem__, range(6)):
            (left, right, *listed), (stage, which) = operands[i](), divmod(i, 3)
            if which:
                members = Members(bounds[next(iter(lora[stage].factors.values())).first :], *listed)
                results[2 + i] = factor_gradient(lora[stage], which - 1, left[:, None], right[:, None], members)
            else:
                total = ExactSum.zeros((gate_up, down)[stage].shape, x.device)
                add_outer(total, left[:, None], right[:, None], Members(bounds, *listed))
                results[2 + i] = total.value(x.dtype)
        return tuple(results)


def _bounds(pairs: Plan, count: int, spans: Spans) -> Tensor:
    """`Members.bounds`: where each span of each expert starts among the sorted pairs."""
    assert pairs.order is not None
    keys = pairs.ids.flatten()[pairs.order].long() * len(pairs.order) + pairs.order
    firsts = torch.arange(count, device=keys.device)[:, None] * len(pairs.order) + spans.bounds * pairs.ids.shape[1]
    return torch.searchsorted(keys, firsts, out_int32=True)
