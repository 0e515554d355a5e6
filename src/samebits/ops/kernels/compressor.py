"""The compressor. One program pools some channels of one group, in a layout that follows the model alone."""

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, power_of_2, program
from samebits.ops.kernels.paged import Places, places, slot_of
from samebits.ops.paging import Paging


def compress(state: Tensor, bias: Tensor, paging: Paging, overlap: bool) -> Tensor:
    ratio, groups = len(bias), 1 + overlap
    out = state.new_empty(len(paging.positions), bias.shape[1] // groups)
    height = power_of_2(groups * ratio)
    block = min(power_of_2(out.shape[1]), max(16, 8192 // height))
    launch(
        _compress,
        (len(out), cdiv(out.shape[1], block)),
        *(state[0], state[1], aligned(bias), out, places(paging)),
        RATIO=ratio,
        GROUPS=groups,
        WIDTH=out.shape[1],
        HEIGHT=height,
        BLOCK=block,
        warps=8 if height * block > 4096 else 4,
    )
    return out


@triton.jit
def _compress(
    values: tl.tensor,
    gates: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    at: Places,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row = program(0)
    last = tl.load(at.positions + row)
    if last % RATIO != RATIO - 1:
        return
    members, channels = tl.arange(0, HEIGHT)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    positions = last + 1 - GROUPS * RATIO + members
    present = (positions >= 0) & (positions <= last)
    live, columns = present & (channels < WIDTH)[None, :], members // RATIO * WIDTH + channels[None, :]
    slots = slot_of(at, tl.load(at.sequences + row), tl.where(present, positions, last))
    source = slots.to(tl.int64) * (GROUPS * WIDTH) + columns
    value = tl.load(values + source, mask=live, other=0.0)
    gate = tl.load(gates + source, mask=live, other=-1e30)
    gate += tl.load(bias + members % RATIO * (GROUPS * WIDTH) + columns, mask=live, other=0.0)
    weight = tl.exp(gate - tl.max(gate, 0)[None, :])
    tl.store(out + row * WIDTH + channels, tl.sum(value * weight, 0) / tl.sum(weight, 0), mask=channels < WIDTH)
