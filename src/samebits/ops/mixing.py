"""The references of the hyper-connections, in both directions."""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import with_kernel
from samebits.ops.norm import add_norm, rms_gradient
from samebits.ops.rounding import Rounded


class Hyper(NamedTuple):
    """fp32 weights for `n` streams. The rows of `fn` are `n` to read, then `n` to write and `n * n` to remix.

    The one before the model's head only reads. `scale` has a value for each of these kinds.
    """

    fn: Tensor  # [coefficients, n * width]
    base: Tensor  # [coefficients]
    scale: Tensor
    eps: float
    iterations: int  # of Sinkhorn's normalisation


def kinds(hyper: Hyper, n: int) -> list[int]:
    """How many rows of `fn` each value of `scale` is for."""
    return [n, n, n * n][: len(hyper.scale)]


def _total(x: Tensor, dim: int) -> Tensor:
    return fixed.running_total(x, dim).unsqueeze(dim)


def _scales(hyper: Hyper, n: int) -> Tensor:
    return hyper.scale.repeat_interleave(torch.tensor(kinds(hyper, n)))


def _sinkhorn(logits: Tensor, hyper: Hyper) -> list[Tensor]:
    """The softmax of `[rows, n, n]`, then the matrix before the first normalisation and after each."""
    steps = [logits.softmax(2)]
    steps.append(steps[0] + hyper.eps)
    for step in range(2 * hyper.iterations - 1):
        steps.append(steps[-1] / (_total(steps[-1], 1 + step % 2) + hyper.eps))
    return steps


def _sinkhorn_gradient(logits: Tensor, hyper: Hyper, grad: Tensor) -> Tensor:
    """It carries the gradient of the matrix's log, which needs no step's divisor."""
    softmax, first, *steps = _sinkhorn(logits, hyper)
    grad = grad * steps[-1]
    for step, matrix in reversed(list(enumerate(steps))):
        grad = grad - matrix * _total(grad, 1 + step % 2)
    grad = grad * (softmax / first).where(first > 0, 0)
    return grad - softmax * _total(grad, 2)


@with_kernel("hyper.read")
def read(
    streams: Tensor, hyper: Hyper, weight: Tensor, eps: float, emit: Rounded | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns the products with `fn`, as `[rows, segments, coefficients]` to be added up."""
    n, wide = streams.shape[1], streams.float().contiguous()
    products = fixed.matmul(wide.flatten(1), hyper.fn)
    logits = products * fixed.inverse_rms(wide.flatten(1), eps) * _scales(hyper, n) + hyper.base
    shares = fixed.sigmoid(logits[:, :n]) + hyper.eps
    x, _ = add_norm(fixed.total(wide * shares[..., None], 1).to(streams.dtype), None, weight, eps, emit=emit)
    if len(hyper.fn) == n:
        return x, logits[:, n:], products[:, None]
    remix = _sinkhorn(logits[:, 2 * n :].unflatten(1, (n, n)), hyper)[-1]
    return x, torch.cat([2 * fixed.sigmoid(logits[:, n : 2 * n]), remix.flatten(1)], 1), products[:, None]


@with_kernel("hyper_read_backward.backward")
def read_backward(
    streams: Tensor,
    hyper: Hyper,
    weight: Tensor,
    eps: float,
    products: Tensor,
    dx: Tensor | None,
    d_coefficients: Tensor | None,
    wanted: bool,
) -> tuple[Tensor | None, Tensor]:
    """The streams' gradient, if `wanted`, and `[rows, 3, coefficients]`: those of `products`, `base` and `scale`."""
    n, wide = streams.shape[1], streams.float().contiguous()
    norm, scales = fixed.inverse_rms(wide.flatten(1), eps), _scales(hyper, n)
    unit = products[:, 0] * norm
    logits = unit * scales + hyper.base
    gates, d_logits = fixed.sigmoid(logits), torch.zeros_like(logits)
    shares, slopes = gates[:, :n, None] + hyper.eps, gates * fixed.sigmoid(-logits)
    if dx is not None:
        mixed = _total(wide * shares, 1)
        scale = fixed.inverse_rms(mixed, eps)
        d_mixed = rms_gradient(mixed * scale, scale, dx.contiguous()[:, None] * weight.float())
        d_logits[:, :n] = (wide * d_mixed).sum(2) * slopes[:, :n]
    if d_coefficients is not None:
        d_logits[:, n : 2 * n] = 2 * d_coefficients[:, :n] * slopes[:, n : 2 * n]
        remix, d_remix = (each[:, -n * n :].unflatten(1, (n, n)) for each in (logits, d_coefficients))
        d_logits[:, 2 * n :] = _sinkhorn_gradient(remix, hyper, d_remix).flatten(1)
    terms = torch.stack([d_logits * scales * norm, d_logits, d_logits * unit], 1)
    if not wanted:
        return None, terms
    radial = _total(terms[:, 0] * unit, 1) * norm / hyper.fn.shape[1]
    d_streams = fixed.matmul(terms[:, 0], hyper.fn.T.contiguous()).view(wide.shape) - wide * radial[..., None]
    return (d_streams if dx is None else d_streams.add_(shares * d_mixed)).to(streams.dtype), terms


@with_kernel("hyper.write")
def write(streams: Tensor, branch: Tensor, coefficients: Tensor) -> Tensor:
    shares = coefficients.unflatten(1, (-1, streams.shape[1]))[..., None]
    return _total(shares * torch.cat([branch[:, None], streams], 1)[:, :, None], 1)[:, 0].to(streams.dtype)


@with_kernel("hyper_write_backward.backward")
def write_backward(
    grad: Tensor,
    streams: Tensor,
    branch: Tensor,
    coefficients: Tensor,
    d_streams: Tensor | None,
    d_branch: Tensor | None,
    d_coefficients: Tensor | None,
) -> None:
    """Fills those of the last three that are given."""
    wide, shares = grad.float().contiguous(), coefficients.unflatten(1, (-1, streams.shape[1]))[..., None]
    if d_streams is not None:
        d_streams.copy_(_total(shares[:, 1:] * wide[:, None], 2)[:, :, 0])
    if d_branch is not None:
        d_branch.copy_(_total(shares[:, 0] * wide, 1)[:, 0])
    if d_coefficients is not None:
        sources = branch.contiguous(), *streams.contiguous().unbind(1)
        d_coefficients.copy_(torch.cat([(wide * source[:, None]).sum(2) for source in sources], 1))
