"""Per-head norm, RoPE and the cache write. One program takes one part of one row."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.launch import aligned, begin, launch, power_of_2, program
from samebits.ops.kernels.norm import inverse_rms
from samebits.ops.kernels.paged import Places, places, slot_of
from samebits.ops.paging import Paging
from samebits.ops.rope import Heads


def norm_rope_store(
    x: Tensor, parts: Sequence[Heads], cos: Tensor, sin: Tensor, paging: Paging, eps: float, offset: float
) -> list[Tensor]:
    outs = [x.new_empty(len(x), part.heads, part.width) if part.cache is None else part.cache for part in parts]
    shapes, column = [], 0
    for part in parts:
        padded = (power_of_2(part.heads), power_of_2(part.width))
        shapes.append((column, part.heads, part.width, *padded, part.rotate))
        column += part.heads * part.width
    launch(
        _norm_rope_store,
        (len(x), len(parts)),
        aligned(x),
        tuple(outs),
        tuple(None if part.cache is None else part.cache.shape[1] for part in parts),
        tuple(None if part.norm is None else aligned(part.norm) for part in parts),
        *(aligned(cos), aligned(sin), places(paging), eps, offset),
        SHAPES=tuple(shapes),
        COLUMNS=column,
        HALF=cos.shape[1],
        warps=8 if column > 4096 else 4,
    )
    return [out for out, part in zip(outs, parts, strict=True) if part.cache is None]


@triton.jit
def _norm_rope_store(
    x: tl.tensor,
    outs: tl.tuple,
    slots: tl.tuple,
    norms: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    at: Places,
    eps: tl.tensor,
    offset: tl.tensor,
    SHAPES: tl.constexpr,
    COLUMNS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    begin()
    row = program(0)
    for i in tl.static_range(len(outs)):
        if tl.program_id(1) == i:
            _part(
                x + row * COLUMNS + SHAPES[i][0],
                outs[i],
                slots[i],
                norms[i],
                cos + row * HALF,
                sin + row * HALF,
                at,
                row,
                eps,
                offset,
                SHAPES[i][1],
                SHAPES[i][2],
                SHAPES[i][3],
                SHAPES[i][4],
                HALF if SHAPES[i][5] else 0,
            )


@triton.jit
def _part(
    x: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    at: Places,
    row: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    ALL_CHANNELS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    heads, channels = tl.arange(0, ALL_HEADS)[:, None], tl.arange(0, ALL_CHANNELS)[None, :]
    live = (heads < HEADS) & (channels < WIDTH)
    if slots is None:
        target = row * HEADS + heads
    else:
        target = heads.to(tl.int64) * slots + slot_of(at, tl.load(at.sequences + row), tl.load(at.positions + row))
    y = tl.load(x + heads * WIDTH + channels, mask=live, other=0.0).to(tl.float32)
    if norm is not None:
        scale = inverse_rms(y, eps, WIDTH)
        y = _normed(y, scale, norm + channels, channels < WIDTH, offset, x.dtype.element_ty)
    if HALF > 0:
        turns = channels < 2 * HALF
        step = tl.where(channels < HALF, HALF, -HALF)
        partner = tl.load(x + heads * WIDTH + channels + step, mask=live & turns, other=0.0).to(tl.float32)
        if norm is not None:
            partner = _normed(partner, scale, norm + channels + step, turns, offset, x.dtype.element_ty)
        angle = channels - tl.where(channels < HALF, 0, HALF)
        across = partner * tl.load(sin + angle, mask=turns, other=0.0)
        turned = y * tl.load(cos + angle, mask=turns, other=0.0) + tl.where(channels < HALF, -across, across)
        y = tl.where(turns, turned, y)
    tl.store(out + target * WIDTH + channels, y, mask=live)


@triton.jit
def _normed(
    x: tl.tensor, scale: tl.tensor, weight: tl.tensor, live: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    gain = tl.load(weight, mask=live, other=0.0).to(tl.float32) + offset
    return (x * scale * gain).to(DTYPE).to(tl.float32)
