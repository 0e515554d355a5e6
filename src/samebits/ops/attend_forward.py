"""The forward passes of dense, windowed and block-sparse attention. Each fills `lse` if it is given one."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import with_kernel
from samebits.ops.formats import Rows, take
from samebits.ops.paging import Paging
from samebits.ops.tiles import QueryTiles, mask_of, query_tiles

_KEY_STEP = 64
_GATHERED_ELEMENTS = 1 << 20
_HELD_SCORES = 1 << 16


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, lse: Tensor | None) -> Tensor:
    """For `queries [heads, group, tokens, width]`. `mask [heads, 1, tokens, n]` is added to the last `n` scores."""
    scores = fixed.bmm(queries.flatten(1, 2), keys)
    scores.view(*queries.shape[:3], -1)[..., -mask.shape[3] :].add_(mask)
    weights = scores.softmax(2)
    if lse is not None:
        lse.copy_((scores.amax(2) - weights.amax(2).log()).view(lse.shape))
    return fixed.bmm(weights, values.mT).view(queries.shape)


def _attend_in_blocks(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, lse: Tensor | None) -> Tensor:
    """The same for a few heads at a time, whose scores stay in the processor's cache."""
    heads, group, tokens, _ = queries.shape
    step = max(1, _HELD_SCORES // (group * tokens * keys.shape[1]))
    if step >= heads:
        return _attend(queries, keys, values, mask, lse)
    blocks = (slice(first, first + step) for first in range(0, heads, step))
    return torch.cat([_attend(queries[b], keys[b], values[b], mask[b], lse if lse is None else lse[b]) for b in blocks])


def _by_token(x: Tensor, heads: int) -> Tensor:
    """From `[heads * tiles, group, tokens, n]` to `[tiles * tokens, heads * group, n]`."""
    _, group, tokens, n = x.shape
    return x.view(heads, -1, group, tokens, n).permute(1, 3, 0, 2, 4).reshape(-1, heads * group, n)


def _gathered(found: list[QueryTiles], k: Rows, v: Rows) -> Iterator[tuple[QueryTiles, Tensor, Tensor]]:
    """With their keys and values. In a prefill, those are the first of the next tile's, and are not read again."""
    held = torch.empty(0, 0)
    for tiles in reversed(found):
        (count, length), tokens = tiles.slots.shape, tiles.rows.shape[1]
        if count > 1 or tokens == 1 or not torch.equal(tiles.slots, held[:, :length]):
            held, keys, values = tiles.slots, tiles.gather(k).flatten(0, 1), tiles.gather(v).flatten(0, 1)
            yield tiles, keys, values
        else:
            yield tiles, keys[:, :length], values[:, :length]


@with_kernel("dense.attention")
def dense_forward(q: Tensor, k: Rows, v: Rows, paging: Paging, window: int | None, lse: Tensor | None) -> Tensor:
    heads, width = k.shape[::2]
    out = q.new_empty(q.shape)
    for tiles, keys, values in _gathered(query_tiles(paging, q.shape[1] // heads, _KEY_STEP, window), k, v):
        (count, tokens), rows = tiles.rows.shape, tiles.rows.flatten()
        queries = q.index_select(0, rows).float().mul_(width**-0.5).view(count, tokens, heads, -1, width)
        queries = queries.permute(2, 0, 3, 1, 4).flatten(0, 1)
        log_sums = None if lse is None else queries.new_empty(queries.shape[:3])
        mixed = _attend_in_blocks(queries, keys, values, tiles.mask(heads), log_sums)
        out.index_copy_(0, rows, _by_token(mixed.to(q.dtype), heads))
        if lse is not None and log_sums is not None:
            lse[rows] = _by_token(log_sums[..., None], heads)[..., 0]
    return out


def _listed(slots: Tensor, plane: Tensor) -> Tensor:
    """`[rows * heads, n, width]` for `slots [rows, heads, n]`. Indexing by two tensors would go value by value."""
    heads = [own.index_select(0, some.flatten()) for own, some in zip(plane, slots.unbind(1), strict=True)]
    return torch.stack([head.view(len(slots), slots.shape[2], -1) for head in heads], 1).flatten(0, 1)


@with_kernel("block_sparse.attention")
def block_sparse_forward(
    q: Tensor, k: Rows, v: Rows, picks: Tensor, paging: Paging, block: int, lse: Tensor | None
) -> Tensor:
    out = torch.empty_like(q)
    step = max(1, _GATHERED_ELEMENTS // (len(k) * picks.shape[2] * block * q.shape[2]))
    for first in range(0, len(q), step):
        rows = slice(first, first + step)
        keys = (picks[rows, :, :, None] * block + torch.arange(block)).flatten(2)
        visible = (keys >= 0) & (keys <= paging.positions[rows, None, None])
        slots = paging.slots(paging.sequences[rows, None, None], keys.where(visible, keys[:, :, :1]))
        queries = (q[rows].float() * q.shape[2] ** -0.5).reshape(-1, q.shape[1] // len(k), 1, q.shape[2])
        keys, values = (take(cache, partial(_listed, slots)) for cache in (k, v))
        mask = mask_of(visible).flatten(0, 1)[:, None, None]
        out[rows] = _attend(queries, keys, values, mask, lse if lse is None else lse[rows]).reshape(-1, *q.shape[1:])
    return out
