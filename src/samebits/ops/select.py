"""Top-k with a defined order."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops.backend import require, with_kernel

MAX_K = 8192


def topk(scores: Tensor, k: int, lengths: Tensor | None = None) -> Tensor:
    """The `k` best of fp32 `scores [rows, ..., n]`, as ascending int32 indices `[rows, ..., k]` padded with -1.

    Among equal scores the lowest index wins; NaN counts as infinity. Only the first `lengths[row]` scores count.
    """
    require(scores.ndim >= 2 and scores.dtype == torch.float32, "scores must be fp32 [rows, ..., n]")
    require(0 < k <= MAX_K, f"k must be from 1 to {MAX_K}")
    require(lengths is None or lengths.shape == scores.shape[:1], "lengths must be [rows]")
    return _topk(scores, k, lengths)


@with_kernel("select.topk")
def _topk(scores: Tensor, k: int, lengths: Tensor | None) -> Tensor:
    width = scores.shape[-1]
    limit = width if lengths is None else lengths.view(-1, *[1] * (scores.ndim - 1))
    scores = scores.nan_to_num(math.inf, math.inf, -math.inf).where(torch.arange(width) < limit, -math.inf)
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., :k].sort().values
    return F.pad(best.where(best < limit, -1), (0, k - best.shape[-1]), value=-1).int()
