"""The backward pass of `hyper_write`. One program goes along one row.

That of `hyper_read` uses it for the products alone.
"""

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.launch import aligned, begin, launch, power_of_2, program


def backward(
    grad: Tensor,
    streams: Tensor,
    branch: Tensor | None,
    coefficients: Tensor | None,
    d_streams: Tensor | None,
    d_branch: Tensor | None,
    products: Tensor | None,
    gain: Tensor | None = None,
) -> None:
    """`products [rows, 1 + n, n]` are those of `branch * gain`, and of each of `streams`, with each of `grad`."""
    rows, n, width = streams.shape
    block = max(64, min(1024, power_of_2(width)))
    inputs = (None if each is None else aligned(each) for each in (grad, streams, branch, gain, coefficients))
    launch(
        _write_backward,
        (rows,),
        *(*inputs, d_streams, d_branch, products),
        N=n,
        WIDTH=width,
        BLOCK=block,
        warps=max(1, block // 256),
    )


@triton.jit
def _write_backward(
    grad: tl.tensor,
    streams: tl.tensor,
    branch: tl.tensor,
    gain: tl.tensor,
    coefficients: tl.tensor,
    d_streams: tl.tensor,
    d_branch: tl.tensor,
    products: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row, lanes = program(0), tl.arange(0, N)[:, None]
    cells = row * (N + N * N) + lanes
    # A thread holds 8 columns, and keeps its own sums until the row ends.
    sums = (tl.zeros((N, BLOCK // 8), tl.float32),) * (1 + N)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        live = columns < WIDTH
        incoming = _read(grad + (row * N + lanes) * WIDTH + columns, live)
        if products is not None:
            source = 0.0 if branch is None else _read(branch + row * WIDTH + columns, live)
            source = source if gain is None else source * _read(gain + columns, live)
            updated: tl.tuple = (_added(sums[0], incoming * source),)
            for i in tl.static_range(N):
                source = _read(streams + (row * N + i) * WIDTH + columns, live)
                updated += (_added(sums[1 + i], incoming * source),)
            sums = updated
        if d_branch is not None:
            total = tl.sum(incoming * tl.load(coefficients + cells), 0, keep_dims=True)
            tl.store(d_branch + row * WIDTH + columns, total, mask=live)
        if d_streams is not None:
            for i in tl.static_range(N):
                total = tl.sum(incoming * tl.load(coefficients + cells + (1 + i) * N), 0, keep_dims=True)
                tl.store(d_streams + (row * N + i) * WIDTH + columns, total, mask=live)
    if products is not None:
        for i in tl.static_range(1 + N):
            tl.store(products + cells + i * N, tl.sum(sums[i], 1, keep_dims=True))


@triton.jit
def _read(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=live, other=0.0).to(tl.float32)


@triton.jit
def _added(sums: tl.tensor, terms: tl.tensor) -> tl.tensor:
    return sums + tl.sum(terms.reshape(sums.shape[0], sums.shape[1], 8), 2)
