"""The part of `hyper_read`'s backward pass that has only a few numbers for each row."""

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, program
from samebits.ops.mixing import Hyper


def coefficients_backward(
    inner: Tensor, products: Tensor, hyper: Hyper, d_coefficients: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`inner [rows, 1 + n, n]` has the products of the normed mix's gradient, and of each stream, with each stream.

    Returns the terms of `mixing.read_backward`, and each row's *factors*: its `n` shares, then what multiplies that
    gradient and the mix to make the mix's gradient, and what multiplies the streams for their own norm.
    """
    (rows, _, n), count = inner.shape, len(hyper.fn)
    terms, factors = inner.new_empty(rows, 3, count), inner.new_empty(rows, n + 3)
    d_coefficients = None if d_coefficients is None else aligned(d_coefficients)
    launch(
        _coefficients_backward,
        (cdiv(rows, 8),),
        *(inner, products, aligned(hyper.base), aligned(hyper.scale), d_coefficients, terms, factors),
        *(rows, eps, float(hyper.eps)),
        ITERATIONS=hyper.iterations,
        SEGMENTS=products.shape[1],
        COUNT=count,
        N=n,
        WIDTH=hyper.fn.shape[1] // n,
        ROWS=8,
        warps=1,
    )
    return terms, factors


@triton.jit
def _logits(
    at: tl.tuple, cells: tl.tensor, KIND: tl.constexpr, SEGMENTS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    """The logits, and the normed products that they come from."""
    products, _, base, scale, norm = at
    total = tl.load(products + cells)
    for segment in tl.static_range(1, SEGMENTS):
        total += tl.load(products + segment * COUNT + cells)
    return total * norm * tl.load(scale + KIND) + tl.load(base + cells), total * norm


@triton.jit
def _record(
    at: tl.tuple, cells: tl.tensor, unit: tl.tensor, d_logits: tl.tensor, KIND: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Stores the terms, and returns the product of the normed streams with their gradient, times the norm."""
    _, terms, _, scale, norm = at
    d_products = d_logits * tl.load(scale + KIND) * norm
    tl.store(terms + cells, d_products)
    tl.store(terms + COUNT + cells, d_logits)
    tl.store(terms + 2 * COUNT + cells, d_logits * unit)
    return _total(d_products * unit)


@triton.jit
def _total(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _sinkhorn_gradient(logits: tl.tensor, grad: tl.tensor, floor: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    softmax = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    softmax /= tl.sum(softmax, 2, keep_dims=True)
    steps: tl.tuple = (softmax + floor,)
    for step in tl.static_range(STEPS):
        steps += (steps[step] / (tl.sum(steps[step], 1 + step % 2, keep_dims=True) + floor),)
    grad *= steps[STEPS]
    for step in tl.static_range(STEPS - 1, -1, -1):
        grad -= steps[step + 1] * tl.sum(grad, 1 + step % 2, keep_dims=True)
    grad *= tl.where(steps[0] > 0, softmax / steps[0], 0.0)
    return grad - softmax * tl.sum(grad, 2, keep_dims=True)


@triton.jit(do_not_specialize=["M"])
def _coefficients_backward(
    inner: tl.tensor,
    products: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    d_coefficients: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    M: tl.tensor,
    eps: tl.tensor,
    floor: tl.tensor,
    ITERATIONS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    COUNT: tl.constexpr,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Tiles are `[rows, n, n]`. Rows past the end repeat the last one."""
    begin()
    rows = tl.minimum(program(0) * ROWS + tl.arange(0, ROWS), M - 1)[:, None, None]
    down, across = tl.arange(0, N)[None, :, None], tl.arange(0, N)[None, None, :]
    gram = tl.load(inner + rows * (N + N * N) + N + down * N + across)
    norm = tl.rsqrt(_total(tl.where(down == across, gram, 0.0)) / (N * WIDTH) + eps)
    at = (products + rows * (SEGMENTS * COUNT), terms + rows * (3 * COUNT), base, scale, norm)

    logits, unit = _logits(at, down, 0, SEGMENTS, COUNT)
    shares = tl.sigmoid(logits) + floor
    with_grad = tl.load(inner + rows * (N + N * N) + down)
    with_mix = tl.sum(gram * shares.trans(0, 2, 1), 2, keep_dims=True)
    gain = tl.rsqrt(tl.maximum(_total(with_mix * shares), 0.0) / WIDTH + eps)
    pull = gain * gain * (gain * _total(with_grad * shares) / WIDTH)
    d_logits = (gain * with_grad - pull * with_mix) * tl.sigmoid(logits) * tl.sigmoid(-logits)
    radial = _record(at, down, unit, d_logits, 0, COUNT)

    if COUNT > N:
        logits, unit = _logits(at, N + down, 1, SEGMENTS, COUNT)
        d_logits = tl.zeros_like(logits)
        if d_coefficients is not None:
            d_logits = (
                tl.load(d_coefficients + rows * (N + N * N) + down) * 2.0 * tl.sigmoid(logits) * tl.sigmoid(-logits)
            )
        radial += _record(at, N + down, unit, d_logits, 1, COUNT)
        cells = down * N + across
        matrix, units = _logits(at, 2 * N + cells, 2, SEGMENTS, COUNT)
        d_matrix = tl.zeros_like(matrix)
        if d_coefficients is not None:
            d_matrix = _sinkhorn_gradient(
                matrix, tl.load(d_coefficients + rows * (N + N * N) + N + cells), floor, 2 * ITERATIONS - 1
            )
        radial += _record(at, 2 * N + cells, units, d_matrix, 2, COUNT)

    factors += rows * (N + 3)
    tl.store(factors + down, shares)
    tl.store(factors + N, gain)
    tl.store(factors + N + 1, pull)
    tl.store(factors + N + 2, radial * norm / (N * WIDTH))
