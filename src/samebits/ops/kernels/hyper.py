"""Hyper-connections. After the projection, one program takes a row through the mix and the norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops import limits
from samebits.ops.kernels.formats import Stored
from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, power_of_2, program
from samebits.ops.kernels.norm import inverse_rms
from samebits.ops.kernels.rounding import emit, target
from samebits.ops.kernels.routing import segment_logits
from samebits.ops.mixing import Hyper
from samebits.ops.rounding import Rounded


def read(
    streams: Tensor, hyper: Hyper, weight: Tensor, eps: float, into: Rounded | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    streams, (rows, n, width) = aligned(streams), streams.shape
    limits.check_streams(n)
    logits = segment_logits(streams.flatten(1), hyper.fn)
    x, coefficients = streams.new_empty(rows, width), logits.new_empty(rows, len(hyper.fn) - n)
    launch(
        _read,
        (rows,),
        *(streams, logits, aligned(hyper.base), aligned(hyper.scale), aligned(weight), x, target(into)),
        *(coefficients if len(hyper.fn) > n else None, eps, float(hyper.eps)),
        SEGMENTS=logits.shape[1],
        ALL_SEGMENTS=power_of_2(logits.shape[1]),
        COUNT=len(hyper.fn),
        N=n,
        WIDTH=width,
        BLOCK=power_of_2(width),
        warps=min(8, max(1, power_of_2(width) // 1024)),
    )
    if len(hyper.fn) > n:
        sizes = {"ITERATIONS": hyper.iterations, "N": n, "ROWS": 32}
        launch(_sinkhorn, (cdiv(rows, 32),), coefficients, rows, float(hyper.eps), **sizes, warps=1)
    return x, coefficients, logits


def write(streams: Tensor, branch: Tensor, coefficients: Tensor) -> Tensor:
    streams, (rows, n, width) = aligned(streams), streams.shape
    out = torch.empty_like(streams)
    launch(
        _write,
        (rows, cdiv(width, 1024)),
        streams,
        aligned(branch),
        aligned(coefficients),
        out,
        N=n,
        WIDTH=width,
        BLOCK=1024,
    )
    return out


@triton.jit
def _logits(
    logits: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ALL_SEGMENTS: tl.constexpr,
) -> tl.tensor:
    segments = tl.arange(0, ALL_SEGMENTS)[:, None]
    return tl.sum(
        tl.load(logits + segments * COUNT + FIRST + tl.arange(0, SIZE), mask=segments < SEGMENTS, other=0.0), 0
    )


@triton.jit
def _read(
    streams: tl.tensor,
    logits: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    x: tl.tensor,
    into: Stored,
    coefficients: tl.tensor,
    eps: tl.tensor,
    floor: tl.tensor,
    SEGMENTS: tl.constexpr,
    ALL_SEGMENTS: tl.constexpr,
    COUNT: tl.constexpr,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row, lanes, columns = program(0), tl.arange(0, N), tl.arange(0, BLOCK)
    tile = tl.load(streams + (row * N + lanes[:, None]) * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(
        tl.float32
    )
    gain = tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    logits += row * (SEGMENTS * COUNT)
    reads = _logits(logits, 0, N, COUNT, SEGMENTS, ALL_SEGMENTS)
    if coefficients is not None:
        writes = _logits(logits, N, N, COUNT, SEGMENTS, ALL_SEGMENTS)
        remix = _logits(logits, 2 * N, N * N, COUNT, SEGMENTS, ALL_SEGMENTS)
    norm = tl.rsqrt(tl.sum(tl.sum(tile * tile, 0)) / (N * WIDTH) + eps)

    shares = tl.sigmoid(reads * norm * tl.load(scale) + tl.load(base + lanes)) + floor
    mixed = tl.sum(tile * shares[:, None], 0).to(x.dtype.element_ty).to(tl.float32)
    y = mixed * inverse_rms(mixed, eps, WIDTH) * gain
    tl.store(x + row * WIDTH + columns, y, mask=columns < WIDTH)
    emit(into, 0, y, x.dtype.element_ty)

    if coefficients is not None:
        target, cells = coefficients + row * (N + N * N), tl.arange(0, N * N)
        tl.store(target + lanes, 2.0 * tl.sigmoid(writes * norm * tl.load(scale + 1) + tl.load(base + N + lanes)))
        tl.store(target + N + cells, remix * norm * tl.load(scale + 2) + tl.load(base + 2 * N + cells))


@triton.jit
def _normalized(matrix: tl.tuple, before: tl.tensor, after: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """Each row over its sum plus `before`, and then plus `after`. The result is transposed."""
    inverses, out = (), ()
    for i in tl.static_range(N):
        total = matrix[i * N]
        for j in tl.static_range(1, N):
            total += matrix[i * N + j]
        inverses += (1.0 / (total + before),)  # type: ignore[assignment]
    for cell in tl.static_range(N * N):
        out += (tl.fma(matrix[cell % N * N + cell // N], inverses[cell % N], after),)  # type: ignore[assignment]
    return out


@triton.jit(do_not_specialize=["M"])
def _sinkhorn(
    coefficients: tl.tensor,
    M: tl.tensor,
    floor: tl.tensor,
    ITERATIONS: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """From logits, in place. A thread has a whole matrix, as a tuple, so the long chain of sums needs no shuffles."""
    begin()
    rows = program(0) * ROWS + tl.arange(0, ROWS)
    cells, matrix = coefficients + rows * (N + N * N) + N, ()
    for i in tl.static_range(N):
        logits, top = (), tl.full((ROWS,), -float("inf"), tl.float32)
        for j in tl.static_range(N):
            logits += (tl.load(cells + i * N + j, mask=rows < M, other=0.0),)  # type: ignore[assignment]
            top = tl.maximum(top, logits[j])
        for j in tl.static_range(N):
            matrix += (tl.exp(logits[j] - top),)  # type: ignore[assignment]
    matrix = _normalized(_normalized(matrix, 0.0, floor, N), floor, 0.0, N)
    for _ in range(ITERATIONS - 1):
        matrix = _normalized(_normalized(matrix, floor, 0.0, N), floor, 0.0, N)
    for cell in tl.static_range(N * N):
        tl.store(cells + cell, matrix[cell], mask=rows < M)


@triton.jit
def _write(
    streams: tl.tensor,
    branch: tl.tensor,
    coefficients: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row, lanes = program(0), tl.arange(0, N)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    shares, live = coefficients + row * (N + N * N) + lanes, columns < WIDTH
    total = tl.load(shares) * tl.load(branch + row * WIDTH + columns, mask=live).to(tl.float32)
    for i in tl.static_range(N):
        total += tl.load(shares + (1 + i) * N) * tl.load(streams + (row * N + i) * WIDTH + columns, mask=live).to(
            tl.float32
        )
    tl.store(out + (row * N + lanes) * WIDTH + columns, total, mask=live)
