"""The gradients of dense, windowed and block-sparse attention."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from operator import methodcaller
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import with_kernel
from samebits.ops.exact import ExactSum
from samebits.ops.formats import Rows, take
from samebits.ops.paging import Paging
from samebits.ops.pattern import Pattern, picked
from samebits.ops.tiles import mask_of

_STEP = 32  # a span is padded to a multiple of this position
_RUN = 64  # positions that read the same keys
_HELD_SCORES = 1 << 18


class _Alike(NamedTuple):
    """Spans of different sequences that have the same positions, once they are padded."""

    rows: Tensor  # [spans, tokens], padded with the last
    real: Tensor  # the same shape: not padding
    positions: Tensor
    first: int  # their first position
    keys: range  # positions
    read: Tensor  # [spans, keys]: within some query's reach
    slots: Tensor  # the others point at one that is


def _start(position: int, window: int | None) -> int:
    """The first key that this position's run reads."""
    return 0 if window is None else max(0, position // _RUN * _RUN - window + 1) // _RUN * _RUN


def _alike(paging: Paging, window: int | None, heads: int) -> Iterator[_Alike]:
    groups: defaultdict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for span, first in zip(paging.spans.rows, paging.positions[paging.spans.cuts[:-1]].tolist(), strict=True):
        groups[first, len(span) + -(first + len(span)) % _STEP].append((span.start, span.stop))
    for (first, tokens), spans in groups.items():
        least = 0 if window is None else max(0, first - window + 1)
        keys = range(_start(first, window), -(-(first + tokens) // _RUN) * _RUN)
        for ends in torch.tensor(spans).split(max(1, _HELD_SCORES // (heads * min(tokens, _RUN) * len(keys)))):
            wanted, at = ends[:, :1] + torch.arange(tokens), torch.arange(keys.start, keys.stop)
            rows = torch.minimum(wanted, ends[:, 1:] - 1)
            positions = paging.positions[rows]
            read = torch.minimum(at.clamp(min=least), positions[:, -1:])
            slots = paging.slots(paging.sequences[ends[:, :1]], read)
            yield _Alike(rows, rows == wanted, positions, first, keys, read == at, slots)


def _runs(some: _Alike, pattern: Pattern, heads: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Tokens, their keys, and which of the last of those each sees, as `[heads * spans, tokens, n]`."""
    window, picks, block = pattern
    for base in range(some.first // _RUN * _RUN, some.keys.stop, _RUN):
        start, stop = _start(base, window), base + _RUN
        tokens = slice(max(0, base - some.first), stop - some.first)
        keys = torch.arange(start if window or picks is not None else base, stop)
        positions = some.positions[:, tokens, None]
        visible = (keys <= positions) & (keys > positions - (window or stop))
        if picks is not None:
            visible = visible & picked(picks[some.rows[:, tokens]].movedim(2, 0), keys // block)
        yield (
            tokens,
            slice(start - some.keys.start, stop - some.keys.start),
            visible.expand(heads, *visible.shape[-3:]).flatten(0, 1),
        )


@with_kernel("attend_backward.attention_backward")
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Rows,
    v: Rows,
    out: Tensor,
    lse: Tensor,
    paging: Paging,
    pattern: Pattern,
    dq: Tensor | None,
    sums: tuple[ExactSum, ExactSum] | None,
) -> None:
    """Fill the contiguous `dq`, and add dK and dV to `sums`. Either may be None."""
    (heads, _, width), group = k.shape, q.shape[1] // len(k)
    for some in _alike(paging, pattern.window, q.shape[1]):
        (count, length), slots = some.rows.shape, some.slots.flatten()
        queries, d_out, mixed = (_by_head(x, some.rows, heads) for x in (q, grad, out))
        queries.mul_(width**-0.5)
        d_out.view(heads, count, length, -1).mul_(some.real[..., None])
        means = (d_out * mixed).sum(3, keepdim=True)
        keys, values = (take(cache, methodcaller("index_select", 1, slots)) for cache in (k, v))
        keys, values = (x.view(heads * count, -1, width) for x in (keys, values))
        runs = list(_runs(some, pattern, heads))
        if pattern.picks is not None:
            unseen = torch.ones(keys.shape[:2], dtype=torch.bool)
            for _, reach, visible in runs:
                unseen[:, reach] &= visible.view(torch.uint8).amax(1) == 0
            keys[unseen] = values[unseen] = 0
        d_queries, terms = torch.empty_like(queries), keys.new_zeros(2, len(keys), width, keys.shape[1])
        step = max(1, _HELD_SCORES // (group * min(length, _RUN) * keys.shape[1]))
        for first, (tokens, reach, visible) in product(range(0, len(keys), step), runs):
            block = slice(first, first + step)
            own, incoming, mean = (x[block, tokens].flatten(1, 2) for x in (queries, d_out, means))
            near = keys[block, reach].contiguous()
            scores = fixed.bmm(own, near)
            scores.unflatten(1, (-1, group))[..., -visible.shape[2] :].add_(mask_of(visible[block, :, None]))
            weights = scores.softmax(2)
            d_scores = fixed.bmm(incoming, values[block, reach].contiguous()).sub_(mean).mul_(weights)
            if dq is not None:
                d_queries[block, tokens] = fixed.bmm(d_scores, near.mT).unflatten(1, (-1, group))
            if sums is not None:
                terms[0, block, :, reach] += fixed.bmm(own.mT, d_scores.mT)
                terms[1, block, :, reach] += fixed.bmm(incoming.mT, weights.mT)
        if dq is not None:
            found = d_queries.mul_(width**-0.5).to(dq.dtype).view(heads, count * length, group, width).transpose(0, 1)
            dq[some.rows[some.real]] = found[some.real.flatten()].flatten(1, 2)
        for total, term in zip(sums or (), terms, strict=False):
            read = some.read.flatten().nonzero()[:, 0]
            total.add_at((slice(None), slots[read]), term.mT.reshape(1, heads, -1, width).index_select(2, read))


def _by_head(x: Tensor, rows: Tensor, heads: int) -> Tensor:
    """A new fp32 `[heads * spans, tokens, group, width]`."""
    some = x.index_select(0, rows.flatten()).unflatten(1, (heads, -1)).transpose(0, 1)
    return torch.empty(some.shape, dtype=torch.float32).copy_(some).view(-1, rows.shape[1], *some.shape[2:])
