"""Per-head norm, RoPE, rounding and the cache write. One program takes some heads of one part of one row."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.formats import Packed
from samebits.ops.kernels.formats import Stored, stored, write_rows
from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, member, power_of_2, program, strided, triton_dtype
from samebits.ops.kernels.norm import inverse_rms
from samebits.ops.kernels.paged import Places, places, slot_of
from samebits.ops.rope import HeadNorm, Heads

ELEMENTS = 4096  # for one program


class Part(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    cos: Tensor
    sin: Tensor
    out: Stored
    at: Places
    slots: int
    weighted: tl.constexpr
    biased: tl.constexpr
    in_place: tl.constexpr
    paged: tl.constexpr
    first_program: tl.constexpr
    programs: tl.constexpr
    height: tl.constexpr  # heads for each program
    heads: tl.constexpr
    width: tl.constexpr
    padded: tl.constexpr
    row_stride: tl.constexpr
    head_stride: tl.constexpr
    normed: tl.constexpr  # channels
    eps: tl.constexpr
    offset: tl.constexpr
    first: tl.constexpr
    half: tl.constexpr
    pairs: tl.constexpr
    sign: tl.constexpr
    hadamard: tl.constexpr
    every: tl.constexpr
    precision: tl.constexpr


def norm_rope_store(first: Tensor, parts: Sequence[Heads]) -> None:
    arguments, programs = [], 0
    for x, norm, rope, hadamard, out, paging, every in parts:
        assert isinstance(out, Tensor | Packed)
        in_place, (_, heads, width) = out is x, x.shape
        x, padded = x if in_place else strided(x), power_of_2(width)
        height = max(1, min(power_of_2(heads), ELEMENTS // padded))
        weight, eps, offset, bias = norm or HeadNorm(None, 0.0)
        tensors = (weight, bias, *(rope[:2] if rope else (None, None)))
        constants = (
            *(weight is not None, bias is not None, in_place, paging is not None),
            *(programs, cdiv(heads, height), height, heads, width, padded, *x.stride()[:2]),
            *(0 if norm is None else width if weight is None else len(weight), float(eps), float(offset)),
            *(
                (rope.first, rope.cos.shape[1], rope.pairs, -1.0 if rope.inverse else 1.0)
                if rope
                else (0, 0, False, 1.0)
            ),
            *(hadamard, every, triton_dtype(out.dtype)),
        )
        where = (places(paging), out.shape[1]) if paging else (None, None)
        operands = (
            x,
            *(None if each is None else aligned(each) for each in tensors),
            None if in_place else stored(out),
        )
        arguments.append(Part(*map(member, (*operands, *where)), *map(tl.constexpr, constants)))
        programs += cdiv(heads, height)
    launch(_norm_rope_store, (len(first), programs), tuple(arguments))


@triton.jit
def _norm_rope_store(parts: tl.tuple) -> None:
    begin()
    for i in tl.static_range(len(parts)):
        chunk = tl.program_id(1) - parts[i].first_program
        wanted = (chunk >= 0) & (chunk < parts[i].programs)
        if parts[i].every > 1:
            wanted &= tl.load(parts[i].at.positions + program(0)) % parts[i].every == parts[i].every - 1
        if wanted:
            _heads(parts[i], program(0), chunk * parts[i].height + tl.arange(0, parts[i].height))


@triton.jit
def _rounded(x: tl.tensor, part: Part) -> tl.tensor:
    return x.to(part.precision).to(tl.float32)


@triton.jit
def _normed(x: tl.tensor, mean: tl.tensor, scale: tl.tensor, channels: tl.tensor, part: Part) -> tl.tensor:
    inside = (channels >= 0) & (channels < part.normed)
    y = (x - mean if part.biased else x) * scale
    if part.weighted:
        y *= tl.load(part.weight + channels, mask=inside, other=0.0).to(tl.float32) + part.offset
    if part.biased:
        y += tl.load(part.bias + channels, mask=inside, other=0.0).to(tl.float32)
    return tl.where(inside, _rounded(y, part), x)


@triton.jit
def _heads(part: Part, row: tl.tensor, heads: tl.tensor) -> None:
    channels = tl.arange(0, part.padded)[None, :]
    live = (heads < part.heads)[:, None] & (channels < part.width)
    source = part.x + row * part.row_stride + heads[:, None] * part.head_stride + channels
    if not part.paged:
        targets = row * part.heads + heads
    else:
        slot = slot_of(part.at, tl.load(part.at.sequences + row), tl.load(part.at.positions + row))
        targets = heads.to(tl.int64) * part.slots + slot // part.every
    y = _rounded(tl.load(source, mask=live, other=0.0), part)

    if part.normed > 0:
        mean = 0.0
        if part.biased:
            mean = tl.sum(tl.where(channels < part.normed, y, 0.0), 1, keep_dims=True) / part.normed
        scale = inverse_rms(tl.where(channels < part.normed, y - mean, 0.0), part.eps, part.normed)
        y = _normed(y, mean, scale, channels, part)

    if part.half > 0:
        lane = channels - part.first
        turns = (lane >= 0) & (lane < 2 * part.half)
        if part.pairs:
            even, odd = y.reshape(part.height, part.padded // 2, 2).split()
            partner, leads, angle = tl.interleave(odd, even), channels % 2 == 0, lane // 2
        else:
            leads = lane < part.half
            step, angle = tl.where(leads, part.half, -part.half), lane - tl.where(leads, 0, part.half)
            partner = _rounded(tl.load(source + step, mask=live & turns, other=0.0), part)
            if part.normed > 0:
                partner = _normed(partner, mean, scale, channels + step, part)
        cos = tl.load(part.cos + row * part.half + angle, mask=turns, other=0.0)
        sin = tl.load(part.sin + row * part.half + angle, mask=turns, other=0.0) * tl.where(
            leads, -part.sign, part.sign
        )
        y = tl.where(turns, _rounded(y * cos + partner * sin, part), y)

    if part.hadamard:
        # The sign of element (i, j) is the parity of i & j.
        common = tl.arange(0, part.padded)[:, None] & channels
        signs = 1 - 2 * ((0x6996 >> ((common ^ (common >> 4)) & 15)) & 1)
        y = _rounded(tl.dot(y.to(part.precision), signs.to(part.precision)) * part.width**-0.5, part)

    if part.in_place:
        tl.store(source, y, mask=live)
    else:
        write_rows(part.out, targets, heads < part.heads, y)
