"""A weight's gradient: the sum over rows of outer products, with one exact term for each span."""

import functools
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel
from samebits.ops.exact import ExactSum
from samebits.ops.paging import SPAN, Spans
from samebits.ops.products import joined

_HELD_TERMS = 1 << 22  # elements


class Members(NamedTuple):
    """Which rows go to each matrix of a sum, for experts. Within a span they are in order."""

    bounds: Tensor  # int32 [matrices, spans + 1], into the next two
    left: Tensor  # int32 rows of the left operand
    right: Tensor


def add_outer(total: ExactSum, left: Tensor, right: Tensor, spans: Spans | Members) -> None:
    """Add `left.T @ right` to each matrix of `total [groups, N, K]`, for `left [rows, groups, N]` and `right` alike.

    With `Members`, the operands have one group.
    """
    require(left.dtype == right.dtype and total.shape[1:] == (left.shape[2], right.shape[2]), "operands do not fit")
    _add_outer(left, right, total, spans)


def outer(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """The same as a tensor, for rows that belong to no known sequence."""
    total = ExactSum.zeros((*left.shape[1:], right.shape[2]), left.device)
    add_outer(total, left, right, Spans.build([range(len(left))], SPAN, left.device))
    return total.value(dtype)


def _terms(left: Tensor, right: Tensor, rows: Tensor, real: Tensor) -> Tensor:
    """For each list of `rows`, of which only the `real` count. The narrow operand is the one that goes in tiles."""
    if left.shape[1] > right.shape[1]:
        return _terms(right, left, rows, real).mT
    narrow, wide = (x.index_select(0, rows.flatten()).float().unflatten(0, rows.shape) for x in (left, right))
    return fixed.bmm(narrow.mul_(real[..., None]).mT, wide.mT)


@functools.lru_cache(maxsize=16)
def _padded(cuts: tuple[int, ...]) -> list[tuple[Tensor, Tensor]]:
    """For each padded length, the rows of its runs, in which the last repeats, and which of them are real."""
    alike: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for first, stop in pairwise(cuts):
        alike[stop - first + (first - stop) % fixed.ROWS].append((first - cuts[0], stop - cuts[0]))
    lists = [
        (ends[:, :1] + torch.arange(length), ends[:, 1:])
        for length, ends in zip(alike, map(torch.tensor, alike.values()), strict=True)
    ]
    return [(torch.minimum(rows, stops - 1), rows < stops) for rows, stops in lists]


@with_kernel("outer.add_outer")
def _add_outer(left: Tensor, right: Tensor, total: ExactSum, spans: Spans | Members) -> None:
    size = total.shape[1:].numel()
    for group in range(total.shape[0]):
        if isinstance(spans, Spans):
            cuts, a, b = spans.cuts, left[:, group], right[:, group]
        else:
            cuts = spans.bounds[group].unique().tolist()
            a, b = left[spans.left[cuts[0] : cuts[-1]], 0], right[spans.right[cuts[0] : cuts[-1]], 0]
        step, held = max(1, _HELD_TERMS // size), list[Tensor]()
        for rows, real in _padded(tuple(cuts)):
            for some in zip(rows.split(step), real.split(step), strict=True):
                held.append(_terms(a, b, *some))
                if sum(map(len, held)) >= step:
                    _add(total.at(group), held)
        _add(total.at(group), held)


def _add(total: ExactSum, held: list[Tensor]) -> None:
    if held:
        total.add(joined(held, 0))
    held.clear()
