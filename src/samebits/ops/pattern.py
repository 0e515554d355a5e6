"""Which keys a query attends to, and how the reference of the indexer's loss goes through them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.exact import ExactSum
from samebits.ops.formats import Rows, take
from samebits.ops.paging import Paging

_RUN = 128  # positions; it divides every span


class Pattern(NamedTuple):
    """A query sees no later key. It may also be held to a window, or to picked blocks."""

    window: int | None = None
    picks: Tensor | None = None
    block: int = 0


class Run(NamedTuple):
    """One KV head's queries in an aligned run of positions, against keys whose range that run alone decides."""

    rows: slice
    head: int
    visible: Tensor  # [tokens, keys]
    seen: Tensor  # [keys]: by any of the queries
    slots: Tensor  # of those

    def gather(self, cache: Rows, head: int) -> Tensor:
        """fp32 `[keys, width]`, zero where no query looks."""
        rows = torch.zeros(len(self.seen), cache.shape[2], dtype=torch.float32)
        rows[self.seen] = take(cache, lambda plane: plane[head, self.slots])
        return rows

    def weights(self, queries: Tensor, keys: Tensor, lse: Tensor) -> Tensor:
        """The softmax `[tokens, group, keys]`, for `queries [tokens, group, width]` and `lse [tokens, group]`."""
        scores = fixed.matmul(queries.flatten(0, 1), keys).unflatten(0, lse.shape).mul_(keys.shape[1] ** -0.5)
        return scores.sub_(lse[..., None]).exp_().masked_fill_(~self.visible[:, None], 0)

    def add_term(self, total: ExactSum, head: int, weights: Tensor, rows: Tensor) -> None:
        """Add `weights.T @ rows` to a cache's gradient."""
        padding = (0, 0, 0, -len(rows) % fixed.ROWS)
        term = fixed.matmul(F.pad(rows, padding).T, F.pad(weights, padding).T).T
        total.add_at((head, self.slots), term[None, self.seen])


def runs(paging: Paging, picks: Tensor | None, block: int, heads: int) -> Iterator[Run]:
    for span in paging.spans.rows:
        aligned = span.start - int(paging.positions[span.start]) % _RUN
        for first, stop in pairwise([span.start, *range(aligned + _RUN, span.stop, _RUN), span.stop]):
            positions = paging.positions[first:stop, None]
            keys = torch.arange(int(positions[0]) // _RUN * _RUN + _RUN)
            near = keys <= positions
            for head in range(heads):
                visible = near if picks is None else near & picked(picks[first:stop, head], keys // block)
                seen = visible.any(0)
                yield Run(slice(first, stop), head, visible, seen, paging.slots(paging.sequences[first], keys[seen]))


def picked(picks: Tensor, blocks: Tensor) -> Tensor:
    """For each row of picks, whether it holds each of these ascending blocks."""
    held = torch.zeros(*picks.shape[:-1], int(blocks[-1]) + 2, dtype=torch.bool)
    return held.scatter_(-1, picks.long() + 1, True).index_select(-1, blocks + 1)
