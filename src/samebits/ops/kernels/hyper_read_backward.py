"""The backward pass of `hyper_read`, in three launches.

The first finds each row's products among its streams and its incoming gradient, which are all that the second needs to
go back through the norms and the coefficients. The third writes the streams' gradient, a tile of rows at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels import hyper_write_backward
from samebits.ops.kernels.hyper_coefficients import coefficients_backward
from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, power_of_2
from samebits.ops.mixing import Hyper

ROWS, COLUMNS, STEPS = 16, 64, 8


def backward(
    streams: Tensor,
    hyper: Hyper,
    weight: Tensor,
    eps: float,
    products: Tensor,
    dx: Tensor | None,
    d_coefficients: Tensor | None,
    wanted: bool,
) -> tuple[Tensor | None, Tensor]:
    streams, (rows, n, width), count = aligned(streams), streams.shape, len(hyper.fn)
    dx, inner = None if dx is None else aligned(dx), products.new_empty(rows, 1 + n, n)
    hyper_write_backward.backward(streams, streams, dx, None, None, None, inner, weight)
    terms, factors = coefficients_backward(inner, products, hyper, d_coefficients, eps)
    if not wanted:
        return None, terms
    out = torch.empty_like(streams)
    launch(
        _streams_backward,
        (cdiv(rows, ROWS * STEPS) * cdiv(width, COLUMNS),),
        *(streams, dx, aligned(weight), aligned(hyper.fn), terms, factors, out, rows),
        COUNT=count,
        N=n,
        WIDTH=width,
        BM=ROWS,
        BN=COLUMNS,
        BK=max(16, power_of_2(count)),
        STEPS=STEPS,
        warps=2,
    )
    return out, terms


@triton.jit(do_not_specialize=["M"])
def _streams_backward(
    streams: tl.tensor,
    dx: tl.tensor,
    weight: tl.tensor,
    fn: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    COUNT: tl.constexpr,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """A program keeps its columns of `fn` while it goes through `STEPS` tiles of rows."""
    begin()
    DTYPE: tl.constexpr = out.dtype.element_ty
    across, depth = tl.cdiv(WIDTH, BN), tl.arange(0, BK)
    columns = tl.program_id(0) % across * BN + tl.arange(0, BN)[None, :]
    matrices: tl.tuple = ()
    for i in tl.static_range(N):
        mask = (depth[:, None] < COUNT) & (columns < WIDTH)
        matrices += (_halves(tl.load(fn + (depth[:, None] * N + i) * WIDTH + columns, mask=mask, other=0.0), DTYPE),)
    gain = tl.load(weight + columns, mask=columns < WIDTH).to(tl.float32)
    start = tl.program_id(0) // across * (STEPS * BM)
    for first in range(start, tl.minimum(start + STEPS * BM, M), BM):
        rows = (first + tl.arange(0, BM)).to(tl.int64)[:, None]
        live, rows = (rows < M) & (columns < WIDTH), tl.minimum(rows, M - 1)
        own = factors + rows * (N + 3)
        d_products = tl.load(terms + rows * (3 * COUNT) + depth[None, :], mask=depth[None, :] < COUNT, other=0.0)
        d_high, d_low = _halves(d_products, DTYPE)
        tiles: tl.tuple = ()
        for i in tl.static_range(N):
            tiles += (tl.load(streams + (rows * N + i) * WIDTH + columns, mask=live),)
        if dx is not None:
            d_mixed = tl.load(dx + rows * WIDTH + columns, mask=live).to(tl.float32) * gain * tl.load(own + N)
            for i in tl.static_range(N):
                d_mixed = tl.fma(tiles[i].to(tl.float32), -tl.load(own + i) * tl.load(own + N + 1), d_mixed)
        for i in tl.static_range(N):
            total = tiles[i].to(tl.float32) * -tl.load(own + N + 2)
            if dx is not None:
                total = tl.fma(d_mixed, tl.load(own + i), total)
            high, low = matrices[i]
            total += tl.dot(d_high, high, tl.dot(d_high, low, tl.dot(d_low, high)))
            tl.store(out + (rows * N + i) * WIDTH + columns, total, mask=live)


@triton.jit
def _halves(x: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two operands for the tensor cores, whose sum has twice the precision of one."""
    return x.to(DTYPE), (x - x.to(DTYPE).to(tl.float32)).to(DTYPE)
