"""Causal attention over a paged cache: dense, windowed and block-sparse.

Queries are `[rows, heads, width]`, and caches `[kv_heads, slots, width]`. They may be packed. Consecutive query
heads share a KV head. Scores are scaled by `width ** -0.5`. Slots that no query sees may hold anything, even NaN.
"""

from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel
from samebits.ops.formats import Packed, Rows, take
from samebits.ops.paging import Paging

_KEY_STEP = 64
_GATHERED_ELEMENTS = 1 << 22


def attention(q: Tensor, k: Rows, v: Rows, paging: Paging, window: int | None = None) -> Tensor:
    """Each query attends to its own position and all before it, or to the last `window` of those."""
    _check(q, k, v, paging)
    require(window is None or window > 0, "window must be positive")
    return _attention(q, k, v, paging, window)


def block_sparse_attention(q: Tensor, k: Rows, v: Rows, picks: Tensor, paging: Paging, block: int) -> Tensor:
    """Each query attends, causally, to the blocks of `block` positions picked for its KV head.

    `picks` is int32 `[rows, kv_heads, count]`, as `topk` returns it: distinct blocks, at least one and none after the
    query's own, then -1.
    """
    _check(q, k, v, paging)
    require(picks.ndim == 3 and picks.shape[:2] == (len(q), len(k)), "picks must be [rows, kv_heads, count]")
    require(picks.dtype == torch.int32, "picks must be int32")
    return _block_sparse_attention(q, k, v, picks, paging, block)


def _check(q: Tensor, k: Rows, v: Rows, paging: Paging) -> None:
    require(q.ndim == 3 and len(q) == len(paging.positions), "q must be [rows, heads, width]")
    require(
        len(k.shape) == 3 and k.shape == v.shape and k.shape[2] == q.shape[2],
        "k and v must be [kv_heads, slots, width]",
    )
    require(q.shape[1] % len(k) == 0, "query heads must be a multiple of KV heads")
    require(q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype")
    require(not any(isinstance(c, Packed) and c.format.plain for c in (k, v)), "k and v have no plain channels")


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Rows and channels are padded to whole vectors, as the library's bits for a remainder follow its address.

    The kernel is named, since `scaled_dot_product_attention` lets a global setting choose another.
    """
    rows, width = queries.shape[2:]
    padding = (0, -width % 16, 0, -rows % fixed.ROWS)
    if padding[1]:
        keys, values = F.pad(keys, padding[:2]), F.pad(values, padding[:2])
    mask = torch.zeros((), dtype=torch.float32).where(visible, -torch.inf)
    mask = mask if mask.shape[2] == 1 else F.pad(mask, (0, 0, *padding[2:]))
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return flash(F.pad(queries, padding), keys, values, attn_mask=mask, scale=width**-0.5)[0][:, :, :rows, :width]


@with_kernel("dense.attention")
def _attention(q: Tensor, k: Rows, v: Rows, paging: Paging, window: int | None) -> Tensor:
    group = q.shape[1] // len(k)
    tokens = max(1, fixed.ROWS // group)
    grouped = q.float().unflatten(1, (len(k), group))
    out = torch.empty_like(grouped)
    for tiles in fixed.query_tiles(paging, tokens, _KEY_STEP, window):
        queries = grouped[tiles.rows].transpose(1, 2).flatten(2, 3)
        visible = tiles.visible().repeat_interleave(group, 1)[:, None]
        mixed = _attend(queries, tiles.gather(k), tiles.gather(v), visible)
        out[tiles.rows] = mixed.unflatten(2, (tokens, group)).transpose(1, 2)
    return out.flatten(1, 2).to(q.dtype)


@with_kernel("block_sparse.attention")
def _block_sparse_attention(q: Tensor, k: Rows, v: Rows, picks: Tensor, paging: Paging, block: int) -> Tensor:
    heads = torch.arange(len(k))[:, None]
    out = torch.empty_like(q)
    step = max(1, _GATHERED_ELEMENTS // (len(k) * picks.shape[2] * block * q.shape[2]))
    for first in range(0, len(q), step):
        rows = slice(first, first + step)
        keys = (picks[rows, :, :, None] * block + torch.arange(block)).flatten(2)
        visible = (keys >= 0) & (keys <= paging.positions[rows, None, None])
        slots = paging.slots(paging.sequences[rows, None, None], keys.where(visible, keys[:, :, :1]))
        queries = q[rows].float().unflatten(1, (len(k), -1))
        keys, values = (take(cache, itemgetter((heads, slots))) for cache in (k, v))
        out[rows] = _attend(queries, keys, values, visible[:, :, None]).flatten(1, 2)
    return out
