"""From projections to attention's operands: per-head norm, RoPE, rounding and the cache write, in one pass."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel
from samebits.ops.formats import Format, Packed, Rows, pack, planes
from samebits.ops.paging import Paging


class HeadNorm(NamedTuple):
    """RMSNorm that scales by `weight + offset`, over the first `len(weight)` channels. With `bias`, LayerNorm."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0
    bias: Tensor | None = None


class Rope(NamedTuple):
    """Turns `2 * half` channels from `first` on: each with its neighbour if `pairs`, else with the one `half` on."""

    cos: Tensor  # fp32 [rows, half]
    sin: Tensor
    first: int = 0
    pairs: bool = False
    inverse: bool = False


class Heads(NamedTuple):
    """A run of equal heads, and what happens to it, in this order.

    With `paging`, `out` is a cache `[heads, slots, width]`, and only a row that ends a group of `every` positions is
    written. Without, `out` is `[rows, heads, width]`, or a `Format` or None to allocate that. It may be `x` if `pairs`.
    """

    x: Tensor  # [rows, heads, width]; only the last stride must be 1
    norm: HeadNorm | None = None
    rope: Rope | None = None
    hadamard: bool = False  # the orthonormal transform of the whole head
    out: Rows | Format | None = None
    paging: Paging | None = None
    every: int = 1


def norm_rope_store(parts: Sequence[Heads], dtype: torch.dtype) -> list[Rows]:
    """Returns the results that do not go to a cache.

    Each step computes in fp32, from input that is rounded to the result's dtype, by default `dtype`.
    """
    rows, ready = len(parts[0].x), []
    for part in parts:
        x, rope, out = part.x, part.rope, part.out
        require(x.ndim == 3 and len(x) == rows and x.stride(2) == 1, "each x must be [rows, heads, width]")
        if rope is not None:
            tables = rope.cos.shape == rope.sin.shape and rope.cos.shape[:-1] == (rows,)
            require(tables and rope.cos.dtype == rope.sin.dtype == torch.float32, "cos, sin must be fp32 [rows, half]")
            require(rope.first + 2 * rope.cos.shape[1] <= x.shape[2], "more channels rotate than a head has")
            require(rope.first % 2 == 0 and (rope.pairs or out is not x), "only pairs turn in place; first is even")
        require(not part.hadamard or x.shape[2].bit_count() == 1, "a Hadamard transform needs a power-of-2 width")
        if out is None or isinstance(out, Format):
            require(part.paging is None, "paging needs a cache")
            out = x.new_empty(x.shape, dtype=dtype) if out is None else Packed.empty(x.shape, out, dtype, x.device)
        fits = out.shape == x.shape if part.paging is None else out.shape[::2] == x.shape[1:]
        require(fits and (out is x or all(p.is_contiguous() for p in planes(out))), "out must be contiguous and fit x")
        ready.append(part._replace(out=out))
    _norm_rope_store(parts[0].x, ready)
    return [part.out for part in ready if part.paging is None and isinstance(part.out, Tensor | Packed)]


@functools.cache
def _hadamard(width: int) -> Tensor:
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(width)] for i in range(width)]
    return torch.tensor(signs, dtype=torch.float32, device="cpu")


def _normed(y: Tensor, norm: HeadNorm) -> Tensor:
    width = y.shape[2] if norm.weight is None else len(norm.weight)
    wide = y[..., :width].float().contiguous()
    if norm.bias is not None:
        wide = wide - wide.sum(2, keepdim=True) / width
    wide = wide * fixed.inverse_rms(wide, norm.eps)
    wide = wide if norm.weight is None else wide * (norm.weight.float() + norm.offset)
    wide = (wide if norm.bias is None else wide + norm.bias).to(y.dtype)
    return wide if width == y.shape[2] else torch.cat([wide, y[..., width:]], 2)


def _turned(y: Tensor, rope: Rope) -> Tensor:
    cos, sin = rope.cos[:, None], -rope.sin[:, None] if rope.inverse else rope.sin[:, None]
    y, half = y.clone(), cos.shape[2]
    turning = y[..., rope.first : rope.first + 2 * half]
    a, b = (turning[..., ::2], turning[..., 1::2]) if rope.pairs else turning.split(half, 2)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return y


@with_kernel("rope.norm_rope_store")
def _norm_rope_store(first: Tensor, parts: Sequence[Heads]) -> None:
    for x, norm, rope, hadamard, out, paging, every in parts:
        assert isinstance(out, Tensor | Packed)
        y = x.to(out.dtype)
        y = y if norm is None else _normed(y, norm)
        y = y if rope is None else _turned(y, rope)
        if hadamard:
            y = (
                (fixed.matmul(y.flatten(0, 1).float(), _hadamard(y.shape[2])) * y.shape[2] ** -0.5)
                .to(y.dtype)
                .view(y.shape)
            )
        if paging is not None and every > 1:
            closing = paging.positions % every == every - 1
            y, slots = y[closing], paging.row_slots[closing] // every
        elif paging is not None:
            slots = paging.row_slots
        for target, values in zip(
            planes(out), planes(pack(y, out.format) if isinstance(out, Packed) else y), strict=True
        ):
            if paging is None:
                target.copy_(values)
            else:
                target.index_copy_(1, slots, values.transpose(0, 1))
