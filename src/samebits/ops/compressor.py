"""DeepSeek-V4's compressor: a gated pooling of each group of positions into one entry."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from samebits.ops.backend import require, with_kernel
from samebits.ops.exact import exact_total
from samebits.ops.gradients import differentiating
from samebits.ops.paging import Paging


def compress(state: Tensor, bias: Tensor, paging: Paging, overlap: bool) -> Tensor:
    """For each row that ends a group, and each channel, the softmax-weighted mean over the group's positions.

    `state` is an fp32 cache `[2, slots, columns]` of values and gates, and `bias [ratio, columns]` adds to the gates.
    It may be `[rows, ratio, columns]`, and an entry then takes that of the row that ends its group.
    With `overlap`, an entry takes the first half of the columns from the group before, and the second half from its
    own. Returns fp32 `[rows, width]`, undefined in the other rows, whose incoming gradient is ignored.
    With gradients, sequences must not share pages.
    """
    fits = bias.ndim >= 2 and bias.shape[:-2] in ((), paging.positions.shape)
    require(fits, "bias must be [ratio, columns] or [rows, ratio, columns]")
    require(state.shape[::2] == (2, bias.shape[-1]), "state must be [2, slots, columns of bias]")
    require(state.dtype == bias.dtype == torch.float32, "state and bias must be fp32")
    return (_Compress.apply if differentiating(state, bias) else _compress)(state, bias, paging, overlap)


class _Compress(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Tensor, bias: Tensor, paging: Paging, overlap: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(state, bias)
        ctx.paging, ctx.overlap = paging, overlap
        return _compress(state, bias, paging, overlap)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (state, bias), paging, wanted = ctx.saved_tensors, ctx.paging, ctx.needs_input_grad
        summed = wanted[1] and bias.ndim == 2
        if summed:  # a term for every row would take too much memory, so keep little more than those that end a group
            rows = (paging.positions % len(bias)).argsort(descending=True)[: len(grad) // len(bias) + len(paging.table)]
            paging = replace(paging, positions=paging.positions[rows], sequences=paging.sequences[rows], ranges=())
            grad = grad[rows]
        d_state = state.new_zeros(state.shape) if wanted[0] else None
        d_bias = bias.new_zeros(len(grad), *bias.shape[-2:]) if wanted[1] else None
        _backward(state, bias, paging, ctx.overlap, grad, d_state, d_bias)
        return d_state, exact_total(d_bias) if summed and d_bias is not None else d_bias, None, None


def _entries(state: Tensor, bias: Tensor, paging: Paging, overlap: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each entry's row, its slots (-1 before position 0), and values and weights `[entries, width, members]`."""
    ratio, groups = bias.shape[-2], 1 + overlap
    rows = (paging.positions % ratio == ratio - 1).nonzero()[:, 0]
    positions = paging.positions[rows, None] + torch.arange(1 - groups * ratio, 1)
    slots = paging.slots(paging.sequences[rows, None], positions.clamp(min=0))
    values, gates = state[:, slots]
    gates = gates + (bias if bias.ndim == 2 else bias[rows]).tile(groups, 1)
    gates = gates.where(positions[..., None] >= 0, -math.inf)
    if overlap:
        half = state.shape[2] // 2
        values, gates = (torch.cat([x[:, :ratio, :half], x[:, ratio:, half:]], 1) for x in (values, gates))
    return rows, slots.where(positions >= 0, -1), values.mT.contiguous(), gates.mT.contiguous().softmax(2)


@with_kernel("compressor.compress")
def _compress(state: Tensor, bias: Tensor, paging: Paging, overlap: bool) -> Tensor:
    rows, _, values, weights = _entries(state, bias, paging, overlap)
    out = torch.empty(len(paging.positions), values.shape[1], dtype=torch.float32)
    out[rows] = (values * weights).sum(2)
    return out


@with_kernel("compressor.backward")
def _backward(
    state: Tensor,
    bias: Tensor,
    paging: Paging,
    overlap: bool,
    grad: Tensor,
    d_state: Tensor | None,
    d_bias: Tensor | None,
) -> None:
    """Fills in `d_state` and `d_bias [rows, ratio, columns]`, which start as zeros."""
    rows, slots, values, weights = _entries(state, bias, paging, overlap)
    ratio, width, d_values = bias.shape[-2], grad.shape[1], weights * grad[rows, :, None]
    both = torch.stack([d_values, d_values * (values - (values * weights).sum(2, keepdim=True))]).mT
    for group, (members, terms) in enumerate(zip(slots.split(ratio, 1), both.split(ratio, 2), strict=True)):
        present, columns = members[:, 0] >= 0, slice(group * width, (group + 1) * width)
        if d_state is not None:
            d_state[:, members[present], columns] = terms[:, present]
        if d_bias is not None:
            d_bias[rows[present], :, columns] = terms[1, present]
