"""The arithmetic that all attention kernels share.

A query's keys are cut into parts at fixed places. Each part gives a *partial*: its normalised output, rounded to the
model's dtype, and its fp32 log-sum-exp in base 2. Partials are merged in order. One whose log-sum-exp is minus
infinity is empty, and changes nothing.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.launch import begin, cdiv, launch, program

SCRATCH_BYTES = 1 << 30
LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = math.log(2)


class Parts(NamedTuple):
    """Pointers to the first partial of some rows, and to its log-sum-exps. The next are `group` rows further."""

    partials: tl.tensor
    sums: tl.tensor
    count: tl.tensor
    group: tl.constexpr
    width: tl.constexpr


def score_scale(width: int) -> float:
    return LOG2_E.value / math.sqrt(width)


def scratch(q: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    """Partials and log-sum-exps for as many rows as fit, laid out `[rows, kv_heads, parts, group]`."""
    rows = max(1, min(len(q), SCRATCH_BYTES // (q.shape[1] * parts * q.shape[2] * q.itemsize)))
    return q.new_empty(rows, q.shape[1] * parts, q.shape[2]), q.new_empty(rows, q.shape[1] * parts, dtype=torch.float32)


@triton.jit
def empty(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The running maximum, denominator and output before any key. A finite maximum keeps masked tiles free of NaN."""
    return tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS, 8), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def with_sink(top: tl.tensor, logit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The empty state's maximum after a logit that has no value, and what that adds to the denominator."""
    return tl.maximum(top, logit * LOG2_E), tl.where(logit * LOG2_E > top, 1.0, 0.0)[:, None]


@triton.jit
def weigh(
    top: tl.tensor, scores: tl.tensor, visible: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax: the new maximum, the keys' weights, and the factor for what has been summed.

    A row that sees none of the keys keeps its state, bit for bit.
    """
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    return new_top, tl.exp2(tl.fma(scores, scale, -new_top[:, None])).to(DTYPE), tl.exp2(top - new_top)[:, None]


@triton.jit
def add_mass(p: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """The denominator is a product with ones: `tl.sum` orders by the tile's layout, and the tensor core does not."""
    return tl.dot(p, tl.full((p.shape[1], 8), 1.0, p.dtype), mass)


@triton.jit
def absorb(
    state: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, visible: tl.tensor, scale: tl.tensor, FIRST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top, p, fade = weigh(state[0], tl.dot(q, k.T), visible, scale, v.dtype)
    return (
        top,
        add_mass(p, state[1] if FIRST else state[1] * fade),
        tl.dot(p, v, state[2] if FIRST else state[2] * fade),
    )


@triton.jit
def finish(top: tl.tensor, mass: tl.tensor, out: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The partial and its log-sum-exp."""
    if len(mass.shape) == 2:
        mass = tl.max(mass, 1)  # its columns are equal
    return (out * (1.0 / mass)[:, None]).to(DTYPE), top + tl.log2(mass)


def merge(
    partials: Tensor, sums: Tensor, out: Tensor, group: int, lse: Tensor | None = None, unshuffle: bool = False
) -> None:
    """Fill `out [rows, heads, width]`, and fp32 `lse [rows, heads]` in base 2, from the first rows of the scratch.

    With `unshuffle`, the partials' channels are `shuffled`.
    """
    count, parts = out.shape[0] * out.shape[1], partials.shape[1] // out.shape[1]
    rows = 1 if count <= 256 else min(8, max(1, 1024 // out.shape[2]))
    launch(
        _merge,
        (cdiv(count, rows),),
        *(partials, sums, out, lse, count, parts),
        UNSHUFFLE=unshuffle,
        GROUP=group,
        WIDTH=out.shape[2],
        ROWS=rows,
        UNROLL=4 if parts <= 4 else 16,
        warps=max(1, rows * out.shape[2] // 256),
    )


@triton.jit(do_not_specialize=["count", "parts"])
def _merge(
    partials: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    UNSHUFFLE: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    begin()
    rows = program(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    base = rows // GROUP * parts * GROUP + rows % GROUP
    own = Parts(partials + base * WIDTH + channels, sums + base, tl.where(rows < count, parts, 0), GROUP, WIDTH)
    result, log_sum = _merged(own, parts, UNROLL, ROWS == 1)
    tl.store(out + rows * WIDTH + channels, shuffled(result) if UNSHUFFLE else result, mask=rows < count)
    if lse is not None:
        tl.store(lse + rows, log_sum, mask=rows < count)


@triton.jit
def _log_sums(of: Parts, first: tl.tensor, UNROLL: tl.constexpr) -> tl.tuple:
    found: tl.tuple = ()
    for i in tl.static_range(UNROLL):
        found += (tl.load(of.sums + (first + i) * of.group, mask=first + i < of.count, other=-float("inf")),)
    return found


@triton.jit
def _add(
    of: Parts,
    first: tl.tensor,
    log_sums: tl.tuple,
    top: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    EAGER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """All loads are issued before the first is used."""
    loaded: tl.tuple = ()
    for i in tl.static_range(len(log_sums)):
        wanted = first + i < of.count if EAGER else log_sums[i] != -float("inf")
        loaded += (tl.load(of.partials + (first + i) * (of.group * of.width), mask=wanted, other=0.0),)
    for i in tl.static_range(len(log_sums)):
        weight, partial = tl.exp2(log_sums[i] - top), loaded[i].to(tl.float32)
        mass += weight
        total = tl.fma(tl.where(log_sums[i] != -float("inf"), partial, 0.0) if EAGER else partial, weight, total)
    return mass, total


@triton.jit
def _merged(of: Parts, parts: tl.tensor, UNROLL: tl.constexpr, EAGER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The output and its log-sum-exp. If `EAGER`, partials are read without waiting to learn whether they are empty."""
    log_sums = _log_sums(of, 0, UNROLL)
    top = log_sums[0]
    for first in range(UNROLL, parts, UNROLL):
        later = _log_sums(of, first, UNROLL)
        for i in tl.static_range(UNROLL):
            top = tl.maximum(top, later[i])
    for i in tl.static_range(1, UNROLL):
        top = tl.maximum(top, log_sums[i])
    mass, total = _add(of, 0, log_sums, top, 0.0, 0.0, EAGER)
    for first in range(UNROLL, parts, UNROLL):
        mass, total = _add(of, first, _log_sums(of, first, UNROLL), top, mass, total, EAGER)
    return (total * (1.0 / mass)).to(of.partials.dtype.element_ty), top + tl.log2(mass)


@triton.jit
def shuffled(x: tl.tensor) -> tl.tensor:
    """Each 32 columns, as 4 by 4 pairs, transposed. Doing so twice undoes it."""
    return x.reshape(x.numel // 32, 4, 4, 2).permute(0, 2, 1, 3).reshape(x.shape)
