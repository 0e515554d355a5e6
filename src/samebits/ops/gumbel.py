"""Sampling by Gumbel-max, with noise that is a pure function of (key, position, token)."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.ops.backend import require, with_kernel

# SplitMix64 (Steele, Lea and Flood, 2014), read at counter `position * 2^32 + token`.
STRIDE, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# Noise is never under -3.61, and over 3.45 only for words under the first. With others, a token so far behind loses.
_LUCKY, _BEHIND = 1 << 47, 7.25
_BLOCK = 1 << 16  # logits at a time on CPU


class Filters(NamedTuple):
    """Limits on which tokens may be drawn, `[rows]` each. A token that ties with one that is kept is kept."""

    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # fp32, a share of what top_k keeps; 1 is off
    min_p: Tensor  # fp32, relative to the likeliest token; 0 is off


def sample(
    logits: Tensor, temperature: Tensor, keys: Tensor, positions: Tensor, filters: Filters | None = None
) -> Tensor:
    """Draw an int32 token for each row of fp32 `logits [rows, vocabulary]`.

    `temperature` (fp32), `keys` (int64) and `positions` (int32) are `[rows]`. Temperature 0 takes the largest logit,
    and among equals the lowest id.
    """
    require(logits.ndim == 2 and logits.dtype == torch.float32, "logits must be fp32 [rows, vocabulary]")
    each = (temperature, keys, positions, *(filters or ()))
    require(all(values.shape == logits.shape[:1] for values in each), "all but logits must be [rows]")
    require((temperature.dtype, keys.dtype) == (torch.float32, torch.int64), "temperature is fp32 and keys are int64")
    return _sample(logits, temperature, keys, positions, filters)


def _words(keys: Tensor, positions: Tensor, tokens: int) -> NDArray[np.uint64]:
    """52 random bits for each row and token."""
    firsts = (positions.numpy().astype(np.uint64) << 32) * STRIDE + keys.numpy().astype(np.uint64)
    z = firsts[:, None] + np.arange(tokens, dtype=np.uint64) * STRIDE
    for shift, factor in (30, MIX_1), (27, MIX_2):
        z ^= z >> shift
        z *= factor
    z >>= 12
    return z


def _noise(words: NDArray[np.uint64]) -> Tensor:
    uniform = torch.from_numpy(words.view(np.int64)).double().add_(0.5).mul_(2.0**-52)
    return (1 - uniform).log_().neg_().log_().neg_()


def _draw(scores: Tensor, keys: Tensor, positions: Tensor) -> NDArray[np.intp]:
    """The logarithms are taken only for tokens that can win."""
    words, values = _words(keys, positions, scores.shape[1]), scores.numpy()
    some = np.flatnonzero((words < _LUCKY) | ~(values < values.max(1, keepdims=True).astype(np.float64) - _BEHIND))
    if 2 * len(some) > words.size:
        return _noise(words).add_(scores).numpy().argmax(1)
    totals = np.full(words.shape, -math.inf)
    totals.put(some, _noise(words.take(some)).numpy() + values.take(some))
    return totals.argmax(1)


def _floor(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> float:
    """The smallest logit that the filters keep."""
    floor = float(logits.max()) + temperature * math.log(min_p) if min_p > 0 else -math.inf
    if top_k > 0:
        floor_k = logits.topk(min(top_k, len(logits))).values[-1]
        logits, floor = logits[~(logits < floor_k)], max(floor, float(floor_k))
    if top_p < 1:
        ranked = torch.from_numpy(np.sort(logits.numpy())).flip(0).double()
        mass = ((ranked - ranked[0]) / temperature).exp().cumsum(0)
        floor = max(floor, float(ranked[(mass < top_p * mass[-1]).sum()]))
    return floor


@with_kernel("gumbel.sample")
def _sample(logits: Tensor, temperature: Tensor, keys: Tensor, positions: Tensor, filters: Filters | None) -> Tensor:
    tokens, step = torch.empty(len(logits), dtype=torch.int32), max(1, _BLOCK // logits.shape[1])
    logits, heats, limits = logits.detach(), temperature.tolist(), [each.tolist() for each in filters or ()]
    for row in (row for row, heat in enumerate(heats) if not heat > 0):
        tokens[row] = int(logits[row].numpy().argmax())
    for rows in (temperature > 0).nonzero()[:, 0].split(step):
        scores = logits.index_select(0, rows)
        for own, row in zip(scores, rows.tolist(), strict=True) if limits else ():
            own.masked_fill_(own < _floor(own, heats[row], *(each[row] for each in limits)), -math.inf)
        tokens[rows] = torch.from_numpy(_draw(scores.div_(temperature[rows, None]), keys[rows], positions[rows])).int()
    return tokens
