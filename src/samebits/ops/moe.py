"""Gated MLPs, grouped by expert."""

import torch
from torch import Tensor

from samebits.ops.backend import require, with_kernel
from samebits.ops.matmul import Gate, activate, linear


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, gate: Gate, *, weigh_first: bool = False
) -> Tensor:
    """The sum over a row's slots of `weight * down[id] @ gate(gate_up[id] @ x)`.

    `x` is `[rows, hidden]`; `ids` (int32, distinct within a row) and `weights` (fp32) are `[rows, slots]`; `gate_up`
    is `[experts, 2 * width, hidden]` and `down` is `[experts, hidden, width]`. Each expert computes what `linear`
    does. Their outputs are added in fp32 in slot order, and rounded once. With `weigh_first`, as in DeepSeek-V4, the
    weight is applied before the gated result is rounded, not after `down`.
    """
    require(x.ndim == 2 and down.ndim == 3 and down.shape[1] == x.shape[1], "down must be [experts, hidden, width]")
    require(gate_up.shape == (len(down), 2 * down.shape[2], x.shape[1]), "gate_up must be [experts, 2 * width, hidden]")
    require(x.dtype == gate_up.dtype == down.dtype, "x and the experts must have one dtype")
    require(ids.ndim == 2 and len(ids) == len(x) and ids.shape == weights.shape, "ids, weights must be [rows, slots]")
    require((ids.dtype, weights.dtype) == (torch.int32, torch.float32), "ids must be int32 and weights fp32")
    return _experts(x, ids, weights, gate_up, down, gate, weigh_first)


@with_kernel("moe.experts")
def _experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, gate: Gate, weigh_first: bool
) -> Tensor:
    outputs = x.new_empty(*ids.shape, x.shape[1])
    for expert in ids.unique().tolist():
        rows, slots = torch.where(ids == expert)
        gated = activate(linear(x[rows], gate_up[expert]), gate)
        gated = gated * weights[rows, slots, None] if weigh_first else gated
        outputs[rows, slots] = linear(gated.to(x.dtype), down[expert])
    total = torch.zeros_like(x, dtype=torch.float32)
    for output, weight in zip(outputs.unbind(1), weights.unbind(1), strict=True):
        total += output if weigh_first else output * weight[:, None]
    return total.to(x.dtype)
