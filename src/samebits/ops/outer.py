"""A weight's gradient: the sum over rows of outer products, with one exact term for each span."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel
from samebits.ops.exact import ExactSum
from samebits.ops.paging import SPAN, Spans

_HELD_TERMS = 1 << 24  # elements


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


def _term(left: Tensor, right: Tensor) -> Tensor:
    """The narrow operand is the one that `matmul` goes through in tiles."""
    if left.shape[1] > right.shape[1]:
        return _term(right, left).T
    padding = (0, 0, 0, -len(left) % fixed.ROWS)
    return fixed.matmul(F.pad(left.float(), padding).T, F.pad(right.float(), padding).T)


@with_kernel("outer.add_outer")
def _add_outer(left: Tensor, right: Tensor, total: ExactSum, spans: Spans | Members) -> None:
    step = max(1, _HELD_TERMS // total.shape[1:].numel())
    for group in range(total.shape[0]):
        if isinstance(spans, Spans):
            cuts, a, b = spans.cuts, left[:, group], right[:, group]
        else:
            cuts = spans.bounds[group].unique().tolist()
            a, b = left[spans.left[cuts[0] : cuts[-1]], 0], right[spans.right[cuts[0] : cuts[-1]], 0]
        runs = [slice(first - cuts[0], stop - cuts[0]) for first, stop in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        for first in range(0, len(runs), step):
            total.at(group).add(torch.stack([_term(a[rows], b[rows]) for rows in runs[first : first + step]]))
