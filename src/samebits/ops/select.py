"""Top-k with a defined order."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from samebits.ops import fixed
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
    limits = torch.full(scores.shape[:1], width) if lengths is None else lengths.clamp(0, width)
    limits = limits.view(-1, *[1] * (scores.ndim - 1)).expand(*scores.shape[:-1], 1)
    picks = fixed.in_blocks(partial(_best, k), scores.detach().flatten(0, -2), limits.flatten(0, -2))
    return picks.view(*scores.shape[:-1], k)


def _best(k: int, scores: Tensor, limits: Tensor) -> Tensor:
    """NumPy finds each row's cut-off some 30 times as fast as a sort."""
    width = int(limits.max()) if len(limits) else 0
    if width <= k:
        best = torch.arange(k)
    else:
        values = scores[:, :width].nan_to_num(math.inf, math.inf, -math.inf).numpy()
        np.copyto(values, -math.inf, where=np.arange(width, dtype=np.int32) >= limits.int().numpy())
        cutoff = np.partition(values, width - k)[:, width - k, None]
        chosen = values >= cutoff
        for row, spare in enumerate((chosen.sum(1, dtype=np.int32) - k).tolist()):
            if spare:
                chosen[row, np.flatnonzero(values[row] == cutoff[row])[-spare:]] = False
        best = torch.from_numpy(np.flatnonzero(chosen).reshape(-1, k) % width)
    return best.where(best < limits, -1).int()
