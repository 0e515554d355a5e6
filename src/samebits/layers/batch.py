"""What a forward pass is given: packed tokens, their places, and the state that layers declared."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from samebits import ops
from samebits.ops.formats import Rows, planes

Window = int | None
SMALL_PAGE = 16  # the page size for windows up to this long


@dataclass(frozen=True, eq=False)
class State:
    """Rows that a layer keeps for later tokens. This one declaration both sizes and allocates them."""

    heads: int
    width: int
    dtype: torch.dtype
    every: int = 1  # one row for this many tokens
    window: Window = None  # only this many of the latest tokens are read
    format: ops.Format | None = None

    def allocate(self, tokens: int, device: torch.device | str) -> Rows:
        shape = self.heads, tokens // self.every, self.width
        if self.format is None:
            return torch.empty(shape, dtype=self.dtype, device=device)
        return ops.Packed.empty(shape, self.format, self.dtype, device)

    @cached_property
    def row_bytes(self) -> int:
        return sum(plane.nbytes for plane in planes(self.allocate(self.every, "meta")))


def page_size(states: Iterable[State], device: torch.device) -> int:
    """Tokens in a page, which holds whole rows of every state."""
    return math.lcm(ops.page_size(device), *(state.every for state in states))


@dataclass(frozen=True)
class Batch:
    """These queries, over the keys before them. Prefill, decode and scoring differ only in these values."""

    token_ids: Tensor  # int32 [rows]
    pagings: Mapping[Window, ops.Paging]  # state with the same window shares a page table
    cache: Mapping[State, Rows]

    @property
    def positions(self) -> Tensor:
        return next(iter(self.pagings.values())).positions

    def find(self, state: State) -> tuple[Rows, ops.Paging]:
        return self.cache[state], self.pagings[state.window]

    def store(self, heads: ops.Heads, state: State) -> ops.Heads:
        """`heads`, bound for the state's cache."""
        return heads._replace(out=self.cache[state], paging=self.pagings[state.window], every=state.every)


class Stream(NamedTuple):
    """All that passes from one sublayer to the next, a row for each token. The next norm adds the first two."""

    branch: Tensor
    residual: Tensor | None
    ropes: Sequence[ops.Rope]
    shares: Tensor | None = None  # by which a hyper-connection adds them
    picks: Tensor | None = None  # of the last lightning indexer
