"""A weight's gradient. A program owns a tile of it, and turns each span's product into integers in its registers."""

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.exact import ExactSum
from samebits.ops.kernels.exact import deposit, include, nothing
from samebits.ops.kernels.launch import begin, cdiv, launch, power_of_2, program, strided
from samebits.ops.outer import Members
from samebits.ops.paging import Spans


def add_outer(left: Tensor, right: Tensor, total: ExactSum, spans: Spans | Members) -> None:
    (groups, height, width), count = total.shape, spans.bounds.shape[-1] - 1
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
        *(a, b, *listed, spans.bounds, total, count, rows, columns, row_step, column_step),
        *(*a.stride()[:2], *b.stride()[:2]),
        BM=64,
        BN=across,
        BK=128 if isinstance(spans, Spans) else 64,
        warps=8 if across == 64 else 4,
        stages=3,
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
    if tl.load(bounds) == tl.load(bounds + spans):
        return
    total = nothing(BM, BN)
    for span in range(spans):
        start, stop = tl.load(bounds + span), tl.load(bounds + span + 1)
        if start < stop:
            term = tl.zeros((BM, BN), tl.float32)
            for first in range(start, stop, BK):
                at = first + tl.arange(0, BK)
                left = _rows(a + m[None, :], a_listed, at, stop, a_stride, m < M)
                term = tl.dot(left.T, _rows(b + n[None, :], b_listed, at, stop, b_stride, n < N), term)
            total = include(total, term)
    offsets = program(1) * M * N + m.to(tl.int64)[:, None] * m_step + n.to(tl.int64)[None, :] * n_step
    deposit(into, offsets, (m < M)[:, None] & (n < N)[None, :], total)
