"""A weight's gradient. A program owns a tile of it, and turns each span's product into integers in its registers."""

import functools
from itertools import pairwise

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.exact import ExactSum
from samebits.ops.kernels.exact import deposit, include, nothing
from samebits.ops.kernels.launch import begin, cdiv, chip, launch, power_of_2, program, strided
from samebits.ops.outer import Members
from samebits.ops.paging import Spans, upload

SPAN_STEP, MEMBER_STEP = 128, 64  # rows


@functools.lru_cache(maxsize=32)
def _pieces(cuts: tuple[int, ...], device: torch.device) -> list[Tensor]:
    """The bounds of the spans when cut into steps, and whether each is a span's last."""
    bounds = [*(row for first, stop in pairwise(cuts) for row in range(first, stop, SPAN_STEP)), cuts[-1]]
    return upload([np.array(bounds, np.int32), np.isin(bounds[1:], cuts).astype(np.int32)], device)


def add_outer(left: Tensor, right: Tensor, total: ExactSum, spans: Spans | Members) -> None:
    groups, height, width = total.shape
    bounds, ends = _pieces(tuple(spans.cuts), left.device) if isinstance(spans, Spans) else (spans.bounds, None)
    operands = [(strided(left), height, width), (strided(right), width, 1)]
    listed = [spans.left, spans.right] if isinstance(spans, Members) else [None, None]
    if height < width:  # the tensor cores want the long side first
        operands.reverse()
        listed.reverse()
    (a, rows, row_step), (b, columns, column_step) = operands
    across = min(64, max(16, power_of_2(columns)))
    launch(
        _add_outer,
        (cdiv(rows, 64) * cdiv(columns, across), groups),
        *(a, b, *listed, bounds, ends, total, bounds.shape[-1] - 1, rows, columns, row_step, column_step),
        *(*a.stride()[:2], *b.stride()[:2]),
        BM=64,
        BN=across,
        BK=MEMBER_STEP if ends is None else SPAN_STEP,
        warps=8 if across == 64 else 4,
        stages=(4 if ends is None else 7) if chip().shared > 200_000 else 3,
    )


@triton.jit
def _rows(
    x: tl.tensor, listed: tl.tensor, at: tl.tensor, stop: tl.tensor, stride: tl.tensor, live: tl.tensor
) -> tl.tensor:
    rows = at if listed is None else tl.load(listed + at, mask=at < stop, other=0)
    return tl.load(x + rows.to(tl.int64)[:, None] * stride, mask=(at < stop)[:, None] & live[None, :], other=0.0)


@triton.jit(do_not_specialize=["spans"])
def _add_outer(
    a: tl.tensor,
    b: tl.tensor,
    a_listed: tl.tensor,
    b_listed: tl.tensor,
    bounds: tl.tensor,
    ends: tl.tensor,
    into: ExactSum,
    spans: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    m_step: tl.tensor,
    n_step: tl.tensor,
    a_stride: tl.tensor,
    a_group: tl.tensor,
    b_stride: tl.tensor,
    b_group: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    begin()
    m = tl.program_id(0) // tl.cdiv(N, BN) * BM + tl.arange(0, BM)
    n = tl.program_id(0) % tl.cdiv(N, BN) * BN + tl.arange(0, BN)
    if a_listed is None:
        a += program(1) * a_group
        b += program(1) * b_group
    else:
        bounds += program(1) * (spans + 1)
    longest = 0
    for first in range(0, spans, 128):
        some = tl.minimum(first + tl.arange(0, 128), spans - 1)
        longest = tl.maximum(longest, tl.max(tl.load(bounds + some + 1) - tl.load(bounds + some)))
    if longest == 0:
        return
    # There is one loop, so that reading runs ahead across short spans. Each gets as many steps as the longest needs,
    # unless the host has cut them into pieces and marked their `ends`.
    total, term, steps = nothing(BM, BN), tl.zeros((BM, BN), tl.float32), tl.cdiv(longest, BK)
    tl.assume(spans * steps > 0)
    for step in range(spans * steps):
        start, stop = tl.load(bounds + step // steps), tl.load(bounds + step // steps + 1)
        last = (step % steps == steps - 1) & (start < stop) if ends is None else tl.load(ends + step) != 0
        at = start + step % steps * BK + tl.arange(0, BK)
        left = _rows(a + m[None, :], a_listed, at, stop, a_stride, m < M)
        term = tl.dot(left.T, _rows(b + n[None, :], b_listed, at, stop, b_stride, n < N), term)
        if last:
            total, term = include(total, term), tl.zeros_like(term)
    offsets = program(1) * M * N + m.to(tl.int64)[:, None] * m_step + n.to(tl.int64)[None, :] * n_step
    deposit(into, offsets, (m < M)[:, None] & (n < N)[None, :], total)
