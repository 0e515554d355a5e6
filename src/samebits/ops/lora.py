"""Low-rank factors that are never merged, and that each row of a batch may take from another adapter."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel
from samebits.ops.exact import ExactSum
from samebits.ops.outer import Members, add_outer
from samebits.ops.paging import SPAN, Spans, upload

RANK_STEP = 16  # one tensor-core step


def padded(x: Tensor, *sides: int) -> Tensor:
    """`F.pad`, but no copy if there is nothing to add. A step lays out thousands of factors."""
    return F.pad(x, sides) if any(sides) else x


class Factors(NamedTuple):
    """Adds `x @ a.T @ b.T` to a product with a stack of matrices, from matrix `first` on. Any scale is part of `b`."""

    a: Tensor  # [matrices, rank, K], contiguous
    b: Tensor | None  # [matrices, N, rank]; None if only `shrink` is used, and then `a` may have any height
    first: int = 0

    @classmethod
    def padded(cls, a: Tensor, b: Tensor, first: int = 0) -> "Factors":
        spare = -a.shape[1] % RANK_STEP
        return cls(padded(a, 0, 0, 0, spare).contiguous(), padded(b, 0, spare).contiguous(), first)

    def entry(self) -> list[int]:
        """A row of `Lora.table`. Zeros stand for no factors."""
        return [self.a.data_ptr(), 0 if self.b is None else self.b.data_ptr(), self.a.shape[1], self.first]


class Lora(NamedTuple):
    """The factors of each row. Kernels find them through `table`, so a CUDA graph sees a slot that is filled later.

    Gradients need all rows in one slot, whose rank is `rank`. With `sums`, those of `a` and `b` are added there, and
    not given to autograd.
    """

    factors: Mapping[int, Factors]  # by slot; the rows of other slots have none
    table: Tensor  # int64 [slots, 4]
    rank: int  # the largest in the table
    slots: Tensor  # int32 [rows]
    sums: tuple[ExactSum, ...] | None = None
    spans: Spans | None = None

    @classmethod
    def of(cls, a: Tensor, b: Tensor, rows: int) -> "Lora":
        """The same `a [rank, K]` and `b [N, rank]` for all rows; for heads or experts, a stack of each."""
        require(a.ndim == b.ndim in (2, 3) and a.shape[-2] == b.shape[-1], "a and b must have one rank")
        a, b = (x.reshape(-1, *x.shape[-2:]).clone() for x in (a, b))  # a copy is aligned, as kernels assume
        factors = Factors.padded(a, b)
        (table,) = upload([np.array([factors.entry()], np.int64)], a.device)
        return cls({0: factors}, table, factors.a.shape[1], torch.zeros(rows, dtype=torch.int32, device=a.device))

    def check(self, rows: int, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        """For a weight of `[matrices, N, K]`."""
        for a, b, first in self.factors.values():
            fits = b is not None and (first + len(a), b.shape[1], a.shape[2]) == shape and len(a) == len(b)
            require(fits and a.dtype == dtype, "LoRA's factors must fit the weight, and have its dtype")
        require(self.slots.shape == (rows,), "LoRA needs a slot for each row")

    def present(self) -> Iterator[tuple[Tensor | slice, Factors]]:
        """For the references: the rows of each slot."""
        for slot, factors in self.factors.items():
            mine = self.slots == slot
            if count := int(mine.count_nonzero()):
                yield slice(None) if count == mine.shape[0] else mine, factors

    @property
    def covered(self) -> Tensor:
        """Which rows have factors."""
        return self.table[self.slots, 2] > 0

    def spans_for(self, rows: int) -> Spans:
        return self.spans or Spans.build([range(rows)], SPAN, self.slots.device)


def factors_of(lora: Lora | None) -> tuple[Tensor | None, Tensor | None]:
    """What autograd takes as an op's inputs."""
    return (None, None) if lora is None or len(lora.factors) != 1 else next(iter(lora.factors.values()))[:2]


def factor_gradient(lora: Lora, which: int, left: Tensor, right: Tensor, rows: Spans | Members) -> Tensor | None:
    """`left.T @ right` is the gradient of `a` (0) or `b` (1), or of `b`'s first rows. Returns what autograd gets."""
    factor = factors_of(lora)[which]
    assert factor is not None
    total = lora.sums[which] if lora.sums else ExactSum.zeros(factor.shape, factor.device)
    add_outer(total.at((slice(None), slice(left.shape[2]))), left, right, rows)
    return None if lora.sums else total.value(factor.dtype)


@with_kernel("matmul.shrink")
def shrink(x: Tensor, lora: Lora, transposed: bool = False, fp32: bool = False) -> Tensor:
    """`x @ a.T`, or if `transposed` `x @ b`, for `x [rows, matrices, K]`, padded with zeros to the largest rank."""
    out = x.new_zeros(*x.shape[:2], lora.rank, dtype=torch.float32 if fp32 else x.dtype)
    for rows, (a, b, _) in lora.present():
        matrices = b[:, : x.shape[2]].mT if transposed and b is not None else a
        out[rows, :, : a.shape[1]] = fixed.matmul_each(x[rows].to(out.dtype), matrices)
    return out


def expand(y: Tensor, shrunk: Tensor, lora: Lora, transposed: bool) -> None:
    """The references' second half: add `shrunk @ b.T`, or if `transposed` `shrunk @ a`, to `y`."""
    for rows, (a, b, _) in lora.present():
        assert b is not None
        y[rows] += fixed.matmul_each(shrunk[rows, :, : a.shape[1]].to(y.dtype), a.mT if transposed else b)
