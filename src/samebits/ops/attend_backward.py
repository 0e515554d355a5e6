"""The gradients of dense, windowed and block-sparse attention."""

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import with_kernel
from samebits.ops.exact import ExactSum
from samebits.ops.formats import Rows
from samebits.ops.paging import Paging
from samebits.ops.pattern import Pattern, runs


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
    group, scale = q.shape[1] // len(k), q.shape[2] ** -0.5
    for run in runs(paging, pattern, len(k)):
        at = run.rows, slice(run.head * group, (run.head + 1) * group)
        keys, values = run.gather(k, run.head), run.gather(v, run.head)
        queries, d_out, mixed = (torch.empty(x[at].shape, dtype=torch.float32).copy_(x[at]) for x in (q, grad, out))
        weights = run.weights(queries, keys, lse[at]).flatten(0, 1)
        queries, d_out, mixed = (x.flatten(0, 1) for x in (queries, d_out, mixed))
        d_scores = fixed.matmul(d_out, values).sub_((d_out * mixed).sum(1, keepdim=True)).mul_(weights).mul_(scale)
        if dq is not None:
            dq[at] = fixed.matmul(d_scores, keys.T).unflatten(0, (-1, group))
        if sums is not None:
            run.add_term(sums[0], run.head, d_scores, queries)
            run.add_term(sums[1], run.head, weights, d_out)
