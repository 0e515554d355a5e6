"""From a fused projection to attention's operands: per-head norm, RoPE and the cache write, in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops.backend import require, with_kernel
from samebits.ops.norm import rms_norm
from samebits.ops.paging import Paging


class Heads(NamedTuple):
    """A run of equal heads among a projection's columns, and what happens to it."""

    heads: int
    width: int
    norm: Tensor | None = None  # [width]
    rotate: bool = True
    cache: Tensor | None = None  # [heads, slots, width]


def norm_rope_store(
    x: Tensor, parts: Sequence[Heads], cos: Tensor, sin: Tensor, paging: Paging, eps: float, offset: float = 0.0
) -> list[Tensor]:
    """Split `x [rows, columns]` into `parts`; norm, round, rotate and round each head.

    `cos` and `sin` are fp32 `[rows, half]`: channel `i < half` turns with channel `i + half`, and the rest pass
    through. Parts with a cache are written to their rows' slots. The others are returned, as `[rows, heads, width]`.
    """
    require(x.shape == (len(paging.positions), sum(p.heads * p.width for p in parts)), "x must be [rows, all heads]")
    require(cos.shape == sin.shape and cos.shape[:-1] == x.shape[:1], "cos and sin must be [rows, half]")
    require(cos.dtype == sin.dtype == torch.float32, "cos and sin must be fp32")
    for part in parts:
        require(not part.rotate or 2 * cos.shape[1] <= part.width, "more channels rotate than a head has")
        require(part.norm is None or part.norm.shape == (part.width,), "a head's norm must be [width]")
        if (cache := part.cache) is not None:
            fits = cache.shape[::2] == (part.heads, part.width) and cache.dtype == x.dtype and cache.is_contiguous()
            require(fits, "a cache must be a contiguous [heads, slots, width] in x's dtype")
    return _norm_rope_store(x, parts, cos, sin, paging, float(eps), float(offset))


@with_kernel("rope.norm_rope_store")
def _norm_rope_store(
    x: Tensor, parts: Sequence[Heads], cos: Tensor, sin: Tensor, paging: Paging, eps: float, offset: float
) -> list[Tensor]:
    half, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    slots = paging.slots(paging.sequences, paging.positions)
    returned = []
    for part, columns in zip(parts, x.split([p.heads * p.width for p in parts], 1), strict=True):
        y = columns.unflatten(1, (part.heads, part.width))
        if part.norm is not None:
            y = rms_norm(y, part.norm, eps, offset)
        if part.rotate:
            a, b, rest = y.float().split([half, half, part.width - 2 * half], 2)
            y = torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2).to(x.dtype)
        if part.cache is None:
            returned.append(y.contiguous())
        else:
            part.cache.index_copy_(1, slots, y.transpose(0, 1))
    return returned
