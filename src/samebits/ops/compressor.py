"""DeepSeek-V4's compressor: a gated pooling of each group of positions into one entry."""

import math

import torch
from torch import Tensor

from samebits.ops.backend import require, with_kernel
from samebits.ops.paging import Paging


def compress(state: Tensor, bias: Tensor, paging: Paging, overlap: bool) -> Tensor:
    """For each row that ends a group, and each channel, the softmax-weighted mean over the group's positions.

    `state` is an fp32 cache `[2, slots, columns]` of values and gates, and `bias [ratio, columns]` adds to the gates.
    With `overlap`, an entry takes the first half of the columns from the group before, and the second half from its
    own. Returns fp32 `[rows, width]`, undefined in the other rows.
    """
    require(bias.ndim == 2 and state.shape[::2] == (2, bias.shape[1]), "state must be [2, slots, columns of bias]")
    require(state.dtype == bias.dtype == torch.float32, "state and bias must be fp32")
    return _compress(state, bias, paging, overlap)


@with_kernel("compressor.compress")
def _compress(state: Tensor, bias: Tensor, paging: Paging, overlap: bool) -> Tensor:
    ratio, groups = len(bias), 1 + overlap
    out = torch.empty(len(paging.positions), bias.shape[1] // groups, dtype=torch.float32)
    rows = (paging.positions % ratio == ratio - 1).nonzero()[:, 0]
    positions = paging.positions[rows, None] + torch.arange(1 - groups * ratio, 1)
    values, gates = state[:, paging.slots(paging.sequences[rows, None], positions.clamp(min=0))]
    gates = (gates + bias.repeat(groups, 1)).where(positions[..., None] >= 0, -math.inf)
    if overlap:
        half = out.shape[1]
        values, gates = (torch.cat([x[:, :ratio, :half], x[:, ratio:, half:]], 1) for x in (values, gates))
    out[rows] = (values.mT.contiguous() * gates.mT.contiguous().softmax(2)).sum(2)
    return out
