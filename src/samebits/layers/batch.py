"""What a forward pass is given: packed tokens, their places, and the state that layers declared."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops import Paging

Window = int | None


@dataclass(frozen=True, eq=False)
class State:
    """Rows that a layer keeps for later tokens. This one declaration both sizes and allocates them."""

    heads: int
    width: int
    dtype: torch.dtype
    every: int = 1  # one row for this many tokens
    window: Window = None  # only this many of the latest tokens are read

    def shape(self, tokens: int) -> tuple[int, int, int]:
        return self.heads, tokens // self.every, self.width

    def bytes(self, tokens: int) -> int:
        return torch.Size(self.shape(tokens)).numel() * self.dtype.itemsize

    def allocate(self, tokens: int, device: torch.device) -> Tensor:
        return torch.empty(self.shape(tokens), dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Batch:
    """These queries, over the keys before them. Prefill, decode and scoring differ only in these values."""

    token_ids: Tensor  # int32 [rows]
    pagings: Mapping[Window, Paging]  # state with the same window shares a page table
    cache: Mapping[State, Tensor]

    @property
    def positions(self) -> Tensor:
        return next(iter(self.pagings.values())).positions


class Stream(NamedTuple):
    """All that passes from one layer to the next, a row for each token. The next norm adds the first two."""

    branch: Tensor
    residual: Tensor | None
    cos: Tensor
    sin: Tensor
