"""The compressor. One program pools some channels of one group, in a layout that follows the model alone."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, power_of_2, program
from samebits.ops.kernels.paged import Places, places, slot_of
from samebits.ops.paging import Paging


class Groups(NamedTuple):
    state: Tensor
    bias: Tensor
    at: Places
    slots: int
    bias_stride: tl.constexpr  # 0 if the rows share it
    ratio: tl.constexpr
    count: tl.constexpr  # of groups in an entry
    width: tl.constexpr
    height: tl.constexpr
    block: tl.constexpr


def _describe(state: Tensor, bias: Tensor, paging: Paging, overlap: bool) -> tuple[Groups, int, int]:
    """Also returns the number of programs for an entry, and their warps."""
    (ratio, columns), count = bias.shape[-2:], 1 + overlap
    width, height = columns // count, power_of_2(count * ratio)
    block = min(power_of_2(width), max(16, 8192 // height))
    constants = (ratio * columns if bias.ndim == 3 else 0, ratio, count, width, height, block)
    groups = Groups(aligned(state), aligned(bias), places(paging), state.shape[1], *map(tl.constexpr, constants))
    return groups, cdiv(width, block), 8 if height * block > 4096 else 4


def compress(state: Tensor, bias: Tensor, paging: Paging, overlap: bool) -> Tensor:
    groups, programs, warps = _describe(state, bias, paging, overlap)
    out = state.new_empty(len(paging.positions), groups.width.value)
    launch(_compress, (len(out), programs), groups, out, warps=warps)
    return out


def backward(
    state: Tensor,
    bias: Tensor,
    paging: Paging,
    overlap: bool,
    grad: Tensor,
    d_state: Tensor | None,
    d_bias: Tensor | None,
) -> None:
    groups, programs, warps = _describe(state, bias, paging, overlap)
    step = power_of_2(bias.shape[-2])
    grid = (cdiv(len(grad), step) * programs,)
    launch(_compress_backward, grid, groups, aligned(grad), d_state, d_bias, len(grad), STEP=step, warps=warps)


@triton.jit
def _members(
    groups: Groups, row: tl.tensor, last: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Values and unnormalised weights `[members, channels]`, their mask, and offsets of values, gates and biases."""
    COLUMNS: tl.constexpr = groups.count * groups.width
    members = tl.arange(0, groups.height)[:, None]
    positions = last + 1 - groups.count * groups.ratio + members
    present = (positions >= 0) & (positions <= last)
    live = present & (channels < groups.width)[None, :]
    columns = members // groups.ratio * groups.width + channels[None, :]
    slots = slot_of(groups.at, tl.load(groups.at.sequences + row), tl.where(present, positions, last)).to(tl.int64)
    values, gates = slots * COLUMNS + columns, (slots + groups.slots) * COLUMNS + columns
    biases = members % groups.ratio * COLUMNS + columns
    value = tl.load(groups.state + values, mask=live, other=0.0)
    gate = tl.load(groups.state + gates, mask=live, other=-1e30)
    gate += tl.load(groups.bias + row * groups.bias_stride + biases, mask=live, other=0.0)
    return value, tl.exp(gate - tl.max(gate, 0)[None, :]), live, values, gates, biases


@triton.jit
def _compress(groups: Groups, out: tl.tensor) -> None:
    begin()
    row = program(0)
    last = tl.load(groups.at.positions + row)
    if last % groups.ratio != groups.ratio - 1:
        return
    channels = tl.program_id(1) * groups.block + tl.arange(0, groups.block)
    value, weight, _, _, _, _ = _members(groups, row, last, channels)
    pooled = tl.sum(value * weight, 0) / tl.sum(weight, 0)
    tl.store(out + row * groups.width + channels, pooled, mask=channels < groups.width)


@triton.jit(do_not_specialize=["count"])
def _compress_backward(
    groups: Groups, grad: tl.tensor, d_state: tl.tensor, d_bias: tl.tensor, count: tl.tensor, STEP: tl.constexpr
) -> None:
    """A program takes the entries that end among `STEP` rows. Within a sequence that is one."""
    begin()
    across = tl.cdiv(groups.width, groups.block)
    channels = tl.program_id(0) % across * groups.block + tl.arange(0, groups.block)
    rows = tl.program_id(0) // across * STEP + tl.arange(0, STEP)
    positions = tl.load(groups.at.positions + rows, mask=rows < count, other=0)
    waiting = tl.where(positions % groups.ratio == groups.ratio - 1, rows, count)
    row = tl.min(waiting).to(tl.int64)
    while row < count:
        incoming = tl.load(grad + row * groups.width + channels[None, :], mask=channels[None, :] < groups.width)
        value, weight, live, values, gates, biases = _members(groups, row, tl.load(groups.at.positions + row), channels)
        weight *= 1.0 / tl.sum(weight, 0, keep_dims=True)
        d_value = weight * incoming
        d_gate = d_value * (value - tl.sum(value * weight, 0, keep_dims=True))
        if d_state is not None:
            tl.store(d_state + values, d_value, mask=live)
            tl.store(d_state + gates, d_gate, mask=live)
        if d_bias is not None:
            tl.store(d_bias + row * (groups.ratio * groups.count * groups.width) + biases, d_gate, mask=live)
        row = tl.min(tl.where(waiting > row, waiting, count)).to(tl.int64)
