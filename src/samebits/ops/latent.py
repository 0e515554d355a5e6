"""Token-sparse attention, in which all heads share one row as both key and value: MLA and DeepSeek-V4."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel
from samebits.ops.formats import Packed, Rows, take
from samebits.ops.paging import Paging

_GATHERED_ELEMENTS = 1 << 22


class Keys(NamedTuple):
    """A cache `[1, slots, width]` with an entry for each `every` positions, and which entries a query reads.

    A query sees the entries whose positions are all at or before its own. It reads the last `window` of them, or its
    `picks` (int32 `[rows, count]`, as `topk` returns them), or else all.
    """

    cache: Rows
    paging: Paging
    every: int = 1
    window: int | None = None
    picks: Tensor | None = None

    @property
    def most(self) -> int:
        """The most entries that a query reads."""
        if self.picks is not None:
            return self.picks.shape[1]
        return self.window or self.paging.longest // self.every


def token_sparse_attention(
    q: Tensor, keys: Sequence[Keys], scale: float, *, q_rope: Tensor | None = None, sink: Tensor | None = None
) -> Tensor:
    """One softmax over one `Keys`, or over a window and another. Returns `[rows, heads, width]`.

    `q [rows, heads, width]` meets the first channels of an entry, which are also its value; `q_rope` meets the rest.
    Both may be strided views. `sink`, fp32 `[heads]`, is a logit that has no value.
    """
    require(q.ndim == 3 and len(keys) in (1, 2), "token_sparse_attention takes q [rows, heads, width] and 1 or 2 Keys")
    require(len(keys) == 1 or keys[0].window is not None, "the first of two Keys must be a window")
    require(q_rope is None or (q_rope.shape[:-1], q_rope.dtype) == (q.shape[:-1], q.dtype), "q_rope must be like q")
    require(sink is None or (sink.shape, sink.dtype) == (q.shape[1:2], torch.float32), "sink must be fp32 [heads]")
    rest = 0 if q_rope is None else q_rope.shape[2]
    for cache, paging, every, window, picks in keys:
        fits = cache.shape[::2] == (1, q.shape[2] + rest) and cache.dtype == q.dtype
        require(fits, "a cache must be [1, slots, width of q and q_rope], in q's dtype")
        require(len(paging.positions) == len(q) and paging.page_size % every == 0, "paging must fit q and every")
        require(window is None or (window > 0 and picks is None), "give a positive window, or picks, or neither")
        require(
            picks is None or (picks.shape[:-1], picks.dtype) == (q.shape[:1], torch.int32), "picks: int32 [rows, n]"
        )
        require(not (rest and isinstance(cache, Packed)) or cache.format.plain == rest, "q_rope's channels stay plain")
    require(len({getattr(each.cache, "format", None) for each in keys}) == 1, "the caches must have one format")
    return _token_sparse_attention(q, q_rope, keys, float(scale), sink)


def _listed(keys: Keys, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`[rows, count, width]`, with zeros in unused places, and which places are used."""
    seen = (keys.paging.positions[rows, None] + 1) // keys.every
    if keys.picks is not None:
        entries = F.pad(keys.picks[rows], (0, count - keys.picks.shape[1]), value=-1)
    else:
        entries = torch.arange(count) + (0 if keys.window is None else (seen - keys.window).clamp(min=0))
    used = (entries >= 0) & (entries < seen)
    slots = keys.paging.slots(keys.paging.sequences[rows, None], entries.where(used, 0) * keys.every) // keys.every
    return take(keys.cache, lambda plane: plane[0, slots]).masked_fill_(~used[..., None], 0), used


@with_kernel("latent.attention")
def _token_sparse_attention(
    q: Tensor, q_rope: Tensor | None, keys: Sequence[Keys], scale: float, sink: Tensor | None
) -> Tensor:
    (_, heads, width), step = q.shape, fixed.COLUMNS
    queries = F.pad((q if q_rope is None else torch.cat([q, q_rope], 2)).float(), (0, 0, 0, -heads % fixed.ROWS))
    sinks = F.pad(torch.full((heads,), -math.inf) if sink is None else sink, (0, -heads % fixed.ROWS))[:, None]
    # The length of a query's list follows its position alone.
    last, out = keys[-1], q.new_empty(q.shape)
    lengths = ((last.paging.positions + 1) // last.every).clamp(1, max(1, last.most))
    lengths = -(-lengths // step) * step
    for length in lengths.unique().tolist():
        counts = [*(-(-each.most // step) * step for each in keys[:-1]), length]
        for rows in (lengths == length).nonzero()[:, 0].split(max(1, _GATHERED_ELEMENTS // (sum(counts) * width))):
            listed = [_listed(each, rows, count) for each, count in zip(keys, counts, strict=True)]
            entries, used = (torch.cat(each, 1) for each in zip(*listed, strict=True))
            scores = (torch.bmm(queries[rows], entries.mT) * scale).where(used[:, None], -math.inf)
            weights = torch.cat([scores, sinks.expand(len(rows), -1, -1)], 2).softmax(2)[..., :-1].contiguous()
            mixed = torch.bmm(weights, F.pad(entries[..., :width], (0, -width % step)))
            out[rows] = mixed[:, :heads, :width].to(q.dtype)
    return out
