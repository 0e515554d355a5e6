"""How the references of attention and of the indexers go through queries: in tiles that read the same keys."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.formats import Rows, take
from samebits.ops.paging import Paging

_GATHERED_KEYS = 1 << 11
_SCORED_KEYS = 1 << 10
_TILE_QUERIES = 512
_QUERIES_AS_LARGE_AS_A_KEY = 64  # by their scores


def mask_of(visible: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.float32).where(visible, -torch.inf)


@dataclass(frozen=True)
class QueryTiles:
    """Tiles of queries that all read the same range of positions."""

    rows: Tensor  # [tiles, tokens]
    keys: Tensor  # [positions]
    slots: Tensor  # [tiles, positions]; one that no row sees points at one that is seen
    positions: Tensor  # [tiles, tokens, 1]
    window: int | None
    step: int
    _masks: dict[int, Tensor] = field(default_factory=dict)

    def visible(self, first: int = 0) -> Tensor:
        """`[tiles, tokens, positions]`, from the `first` of the keys on."""
        keys = self.keys[first:]
        causal = keys <= self.positions
        return causal if self.window is None else causal & (keys > self.positions - self.window)

    def mask(self, heads: int) -> Tensor:
        """`[heads * tiles, 1, tokens, n]`, to add to the scores of the last `n` keys. All rows see those before."""
        if (mask := self._masks.get(heads)) is None:
            mask = mask_of(self.visible(0 if self.window else -self.step))[:, None]
            mask = mask.expand(heads, -1, -1, -1) if len(mask) == 1 else mask.repeat(heads, 1, 1, 1)
            if self.rows.shape[1] == 1 or (not self.window and len(self.rows) == 1):  # small, and serves every layer
                self._masks[heads] = mask
        return mask

    def gather(self, cache: Rows, every: int = 1, dtype: torch.dtype | None = None) -> Tensor:
        """`[heads, tiles, entries, width]`, unpacked to `dtype`, in fp32."""
        slots = self.slots if every == 1 else self.slots[:, ::every] // every
        rows = take(cache, lambda plane: plane.index_select(1, slots.flatten()), dtype)
        return rows.view(rows.shape[0], *slots.shape, -1)


@functools.lru_cache(maxsize=8)
def query_tiles(paging: Paging, group: int, step: int, window: int | None) -> list[QueryTiles]:
    """Cover all rows, each of which has `group` queries for a head of keys.

    A query reads keys up to the next multiple of `step` on every path.
    """
    starts, positions, most = paging.starts.tolist(), paging.positions.tolist(), max(1, _TILE_QUERIES // group)
    alike: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for row, stop in pairwise(starts):
        while row < stop:
            tokens = min(most, stop - row, step - positions[row] % step)
            alike[positions[row] // step * step, tokens].append(row)
            row += tokens
    found = []
    for (base, tokens), firsts in alike.items():
        keys = torch.arange(0 if window is None else max(0, base - window + 1) // step * step, base + step)
        size = max(1, _GATHERED_KEYS // (len(keys) * -(-tokens * group // _QUERIES_AS_LARGE_AS_A_KEY)))
        for first in torch.tensor(firsts)[:, None].split(size):
            rows = first + torch.arange(tokens)
            read = torch.minimum(keys, paging.positions[rows[:, -1:]])
            read = read if window is None else torch.maximum(read, paging.positions[first] - window + 1)
            slots = paging.slots(paging.sequences[first], read)
            found.append(QueryTiles(rows, keys, slots, paging.positions[rows, None], window, step))
    return found


def index_products(queries: Tensor, keys: Tensor, step: int) -> Iterator[tuple[int, Tensor]]:
    """`bmm` of `queries [tiles, tokens, heads, width]` by a multiple of `step` keys at a time, and the first of each.

    Its results, `[tiles, tokens, heads, keys]`, then stay in the processor's cache, and few shapes need a trial.
    """
    size = max(1, _SCORED_KEYS // step) * step
    for first in range(0, keys.shape[1], size):
        products = fixed.bmm(queries.flatten(1, 2), keys[:, first : first + size].contiguous())
        yield first, products.unflatten(1, queries.shape[1:3])
