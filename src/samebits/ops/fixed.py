"""Building blocks for the references whose bits do not depend on a row's neighbours or on the thread count.

CPU libraries choose their algorithm from the shape, so each call has a shape that the row alone decides.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from samebits.ops.decoded import decoded_matmul, matmul, matmul_each
from samebits.ops.products import COLUMNS, bmm

__all__ = [
    "COLUMNS",
    "ROWS",
    "bmm",
    "decoded_matmul",
    "in_blocks",
    "inverse_rms",
    "matmul",
    "matmul_each",
    "running_total",
    "sigmoid",
    "total",
]

ROWS = 16  # of an fp32 tile
_BLOCK = 1 << 17  # elements for each thread


def in_blocks(function: Callable[..., Tensor], x: Tensor, *others: Tensor | None) -> Tensor:
    """A function of each row, for few enough rows at a time that its temporaries stay in the processor's cache."""
    if x.numel() <= _BLOCK:
        return function(x, *others)
    step = max(1, _BLOCK * torch.get_num_threads() * len(x) // x.numel())
    blocks = (slice(first, first + step) for first in range(0, len(x), step))
    return torch.cat([function(*(None if each is None else each[rows] for each in (x, *others))) for rows in blocks])


def total(x: Tensor, dim: int) -> Tensor:
    """The sum along `dim`, by adding halves, so that the order follows the length alone, on any device."""
    x = x.movedim(dim, 0)
    while len(x) > 1:
        half = len(x) // 2
        folded = x[:half] + x[half : 2 * half]
        if len(x) % 2:
            folded[0] += x[-1]
        x = folded
    return x[0]


def running_total(x: Tensor, dim: int) -> Tensor:
    """The sum along `dim`, first to last, whatever the other dimensions and the threads."""
    return x.cumsum(dim).select(dim, -1)


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def _constant(value: float) -> Tensor:
    """An op takes twice as long over a Python number as over this."""
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def sigmoid(x: Tensor, slope: float = 1.0) -> Tensor:
    """Of `slope * x`. `torch.sigmoid` gives other bits in the scalar tail of a vector; `exp` does not."""
    return (x.neg() if slope == 1 else x * -slope).exp_().add_(_constant(1)).reciprocal_()


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """Over the last dimension, which is contiguous."""
    return torch.addcdiv(_constant(eps), (x * x).sum(-1, keepdim=True), _constant(x.shape[-1])).rsqrt_()
