"""Which rows of a cache each query reads, for the ops that go by single tokens, and how the references list them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require
from samebits.ops.exact import ExactSum
from samebits.ops.formats import Packed, Rows, planes, take
from samebits.ops.gradients import link, sum_for
from samebits.ops.paging import Paging

_GATHERED_ELEMENTS = 1 << 19


class Keys(NamedTuple):
    """A cache `[1, slots, width]` with an entry for each `every` positions, and which entries a query reads.

    A query sees the entries whose positions are all at or before its own. It reads the last `window` of them, or its
    `picks` (int32 `[rows, count]`, as `topk` returns them), or else all.

    With `sums`, a backward pass adds the cache's gradient there, and gives autograd none. In a backward pass, sequences
    must not share pages.
    """

    cache: Rows
    paging: Paging
    every: int = 1
    window: int | None = None
    picks: Tensor | None = None
    sums: ExactSum | None = None

    @property
    def most(self) -> int:
        """The most entries that a query reads."""
        if self.picks is not None:
            return self.picks.shape[1]
        return self.window or self.paging.longest // self.every

    @property
    def tensors(self) -> list[Tensor | None]:
        """What must not change before the backward pass."""
        return [*planes(self.cache), self.picks]

    def check(self, q: Rows, q_rope: Tensor | None = None) -> None:
        """Refuse queries that cannot read these keys."""
        cache, paging, every, window, picks, sums = self
        require(len(q.shape) == 3, "q must be [rows, heads, width]")
        require(q_rope is None or (q_rope.shape[:-1], q_rope.dtype) == (q.shape[:-1], q.dtype), "q_rope must be like q")
        rest = 0 if q_rope is None else q_rope.shape[2]
        fits = cache.shape[::2] == (1, q.shape[2] + rest) and cache.dtype == q.dtype
        require(fits, "a cache must be [1, slots, width of q and q_rope], in q's dtype")
        require(len(paging.positions) == len(q) and paging.page_size % every == 0, "paging must fit q and every")
        require(window is None or (window > 0 and picks is None), "give a positive window, or picks, or neither")
        require(
            picks is None or (picks.shape[:-1], picks.dtype) == (q.shape[:1], torch.int32), "picks: int32 [rows, n]"
        )
        require(not (rest and isinstance(cache, Packed)) or cache.format.plain == rest, "q_rope's channels stay plain")
        require(sums is None or sums.shape == cache.shape, "sums must have the cache's shape")

    def total(self) -> ExactSum | None:
        """Where a backward pass adds the cache's gradient, if anyone wants it."""
        source = link(self.cache)
        if self.sums is None and (source is None or not source.requires_grad):
            return None
        return sum_for(self.cache, self.sums, self.paging.positions.device)


class Listed(NamedTuple):
    """Some queries, and a list of places for each."""

    rows: Tensor
    entries: list[Tensor]  # for each `Keys`, `[rows, its places]`, with -1 in unused places
    values: Tensor  # fp32 `[rows, places, width]`, with zeros in unused places
    used: Tensor  # `[rows, 1, places]`


def lists(keys: Sequence[Keys], rows: range) -> Iterator[Listed]:
    """A few queries at a time. The length of a query's list follows its position alone."""
    last, step = keys[-1], fixed.COLUMNS
    lengths = ((last.paging.positions[rows.start : rows.stop] + 1) // last.every).clamp(1, max(1, last.most))
    lengths = -(-lengths // step) * step
    for length in lengths.unique().tolist():
        counts = [*(-(-each.most // step) * step for each in keys[:-1]), length]
        size = max(1, _GATHERED_ELEMENTS // (sum(counts) * last.cache.shape[2]))
        for some in (rows.start + (lengths == length).nonzero()[:, 0]).split(size):
            entries = [_entries(each, some, count) for each, count in zip(keys, counts, strict=True)]
            values = [gather(each, some, listed) for each, listed in zip(keys, entries, strict=True)]
            yield Listed(
                some, entries, torch.cat(values, 1) if values[1:] else values[0], torch.cat(entries, 1)[:, None] >= 0
            )


def _entries(keys: Keys, rows: Tensor, count: int) -> Tensor:
    seen = (keys.paging.positions[rows, None] + 1) // keys.every
    if keys.picks is not None:
        entries = F.pad(keys.picks[rows], (0, count - keys.picks.shape[1]), value=-1).long()
    else:
        entries = torch.arange(count) + (0 if keys.window is None else (seen - keys.window).clamp(min=0))
    return entries.where(entries < seen, -1)


def _slots(keys: Keys, rows: Tensor | int, entries: Tensor) -> Tensor:
    return keys.paging.slots(keys.paging.sequences[rows, None], entries * keys.every) // keys.every


def gather(keys: Keys, rows: Tensor, entries: Tensor) -> Tensor:
    """fp32 `[rows, places, width]`, with zeros in unused places."""
    slots, used = _slots(keys, rows, entries.clamp(min=0)).flatten(), entries.flatten() >= 0
    every = bool(used.all())
    values = take(keys.cache, lambda plane: plane[0].index_select(0, slots if every else slots[used]))
    if not every:
        values = torch.cat([values.new_zeros(1, values.shape[1]), values]).index_select(0, used.cumsum(0).mul_(used))
    return values.view(*entries.shape, -1)


def widened(x: Tensor, rest: Tensor | None = None) -> Tensor:
    """`x [rows, heads, width]` and its further channels, contiguous and in fp32."""
    return (x if rest is None else torch.cat([x, rest], 2)).float().contiguous()


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for each query."""
    return fixed.bmm(a, b.contiguous().mT)


class Term:
    """What one span adds to a cache's gradient. Its queries are added in fp32, in order."""

    def __init__(self, keys: Keys, span: range) -> None:
        first, last = ((int(keys.paging.positions[row]) + 1) // keys.every for row in (span[0], span[-1]))
        self.first = 0 if keys.window is None else max(0, first - keys.window)
        self.slots = _slots(keys, span[0], torch.arange(self.first, last))
        self.values = torch.zeros(len(self.slots) + 1, keys.cache.shape[2], dtype=torch.float32)

    def add(self, entries: Tensor, partials: Tensor) -> None:
        """Unused places go to a spare row."""
        targets = (entries - self.first).where(entries >= 0, len(self.slots))
        self.values.index_add_(0, targets.flatten(), partials.flatten(0, 1))

    def deposit(self, total: ExactSum) -> None:
        total.add_at((0, self.slots), self.values[None, :-1])
