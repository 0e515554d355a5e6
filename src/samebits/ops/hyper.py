"""DeepSeek-V4's hyper-connections: the residual is several streams, which each sublayer reads and writes by weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel
from samebits.ops.norm import add_norm


class Hyper(NamedTuple):
    """fp32 weights for `n` streams. The rows of `fn` are `n` to read, then `n` to write and `n * n` to remix.

    The one before the model's head only reads. `scale` has a value for each of these kinds.
    """

    fn: Tensor  # [coefficients, n * width]
    base: Tensor  # [coefficients]
    scale: Tensor
    eps: float
    iterations: int  # of Sinkhorn's normalisation


def hyper_read(streams: Tensor, hyper: Hyper, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """From `streams [rows, n, width]`, a sublayer's input, rounded and then RMS-normed with `weight` and `eps`.

    Also returns `hyper_write`'s fp32 coefficients, `[rows, n + n * n]`, or `[rows, 0]` before the head.
    """
    require(streams.ndim == 3 and weight.shape == streams.shape[2:], "hyper_read takes streams [rows, n, width]")
    n, (count, columns) = streams.shape[1], hyper.fn.shape
    require(count in (n, n * (n + 2)) and columns == n * len(weight), "fn must be [n or n * (n + 2), n * width]")
    require(hyper.base.shape == (count,) and len(hyper.scale) == (1 if count == n else 3), "base, scale must fit fn")
    return _hyper_read(streams, hyper, weight, float(eps))


def hyper_write(streams: Tensor, branch: Tensor, coefficients: Tensor) -> Tensor:
    """The streams remixed, plus their share of a sublayer's output `branch [rows, width]`: in fp32, rounded once."""
    require(streams.ndim == 3 and branch.shape == streams.shape[::2], "hyper_write takes streams [rows, n, width]")
    require(coefficients.shape == (len(streams), streams.shape[1] * (streams.shape[1] + 1)), "coefficients do not fit")
    return _hyper_write(streams, branch, coefficients)


def _total(x: Tensor, dim: int) -> Tensor:
    return sum(x.split(1, dim), torch.zeros(()))


@with_kernel("hyper.read")
def _hyper_read(streams: Tensor, hyper: Hyper, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    n, wide = streams.shape[1], streams.float().contiguous()
    sizes = torch.tensor([n, n, n * n][: len(hyper.scale)])
    logits = fixed.matmul(wide.flatten(1), hyper.fn) * fixed.inverse_rms(wide.flatten(1), eps)
    logits = logits * hyper.scale.repeat_interleave(sizes) + hyper.base
    shares = fixed.sigmoid(logits[:, :n]) + hyper.eps
    x, _ = add_norm(_total(wide * shares[..., None], 1)[:, 0].to(streams.dtype), None, weight, eps)
    if len(hyper.fn) == n:
        return x, logits[:, n:]
    remix = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(2) + hyper.eps
    for step in range(2 * hyper.iterations - 1):
        remix = remix / (_total(remix, 1 + step % 2) + hyper.eps)
    return x, torch.cat([2 * fixed.sigmoid(logits[:, n : 2 * n]), remix.flatten(1)], 1)


@with_kernel("hyper.write")
def _hyper_write(streams: Tensor, branch: Tensor, coefficients: Tensor) -> Tensor:
    shares = coefficients.unflatten(1, (-1, streams.shape[1]))[..., None]
    return _total(shares * torch.cat([branch[:, None], streams], 1)[:, :, None], 1)[:, 0].to(streams.dtype)
