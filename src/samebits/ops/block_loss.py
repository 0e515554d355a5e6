"""The loss that trains MiniMax-M3's indexer."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from samebits.ops import fixed
from samebits.ops.attend import check_keys, check_picks
from samebits.ops.backend import require, with_kernel
from samebits.ops.exact import ExactSum
from samebits.ops.formats import Rows, planes, unpack
from samebits.ops.gradients import differentiating, gradient_of, link, sum_for
from samebits.ops.index import check_index
from samebits.ops.paging import Paging
from samebits.ops.pattern import Pattern, Run, runs


def block_loss(
    index_q: Rows,
    index_k: Rows,
    q: Tensor,
    k: Rows,
    lse: Tensor,
    picks: Tensor | None,
    paging: Paging,
    block: int,
    *,
    sums: ExactSum | None = None,
) -> Tensor:
    """For each query, the mean over KV groups of KL(teacher || student) on the tokens that it attends to, in fp32.

    Those are the tokens of its picked blocks, causally, or all up to its own if `picks` is None. The teacher is the
    attention's softmax, from `q`, `k` and the `lse` that it returned, averaged over the group's heads. The student is
    the softmax of `index_q . index_k / sqrt(width)`, whose operands are as in `block_scores`.

    Only the index operands get gradients. With `sums`, that of `index_k` is added there, as in `attention`.
    """
    check_index(index_q, index_k, paging)
    check_keys(q, k, paging)
    require(index_q.shape[1] == len(k) and index_k.shape[1] == k.shape[1], "the index must have k's heads and slots")
    require(index_q.dtype == q.dtype, "index_q and q must have one dtype")
    require(lse.shape == q.shape[:2] and lse.dtype == torch.float32, "lse must be fp32 [rows, heads]")
    require(block > 0, "block must be positive")
    if picks is not None:
        check_picks(picks, q, k)
    operands = lse, index_q, index_k, q, k, paging, Pattern(None, picks, block)
    if differentiating(index_q, index_k):
        return _BlockLoss.apply(link(index_q), link(index_k), operands, sums)
    with torch.no_grad():
        return _mean(_divergence(*operands)[0])


def _mean(losses: Tensor) -> Tensor:
    return functools.reduce(torch.add, losses.unbind(1)) * (1 / losses.shape[1])


class _BlockLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _q: Tensor | None, _k: Tensor | None, operands: tuple[Any, ...], sums: ExactSum | None
    ) -> Tensor:
        losses, norms = _divergence(*operands)
        held = [plane for rows in operands[:5] for plane in planes(rows)]
        ctx.save_for_backward(norms, operands[-1].picks, *held)
        ctx.operands, ctx.sums = operands, sums
        return _mean(losses)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        norms, (index_q, index_k) = ctx.saved_tensors[0], ctx.operands[1:3]
        dq = grad.new_empty(index_q.shape, dtype=index_q.dtype) if ctx.needs_input_grad[0] else None
        total = sum_for(index_k, ctx.sums, grad.device) if ctx.needs_input_grad[1] or ctx.sums is not None else None
        _backward(grad * (1 / index_q.shape[1]), norms, dq, total, *ctx.operands)
        return dq, None if total is None else gradient_of(index_k, total, ctx.sums), None, None


def _teacher(run: Run, q: Tensor, k: Rows, lse: Tensor) -> Tensor:
    """The sum over the group's heads, `[tokens, keys]`."""
    queries, lse = (x[run.rows].unflatten(1, (len(k), -1))[:, run.head].float() for x in (q, lse))
    return functools.reduce(torch.add, run.weights(queries, run.gather(k, run.head), lse).unbind(1))


def _logits(run: Run, queries: Tensor, keys: Tensor) -> Tensor:
    return fixed.matmul(queries, keys).mul_(keys.shape[1] ** -0.5).masked_fill_(~run.visible, -torch.inf)


@with_kernel("block_loss.divergence")
def _divergence(
    lse: Tensor, index_q: Rows, index_k: Rows, q: Tensor, k: Rows, paging: Paging, pattern: Pattern
) -> tuple[Tensor, Tensor]:
    """The loss `[rows, kv_heads]`, and the logarithms of the teacher's and the student's sums `[rows, kv_heads, 2]`."""
    wide = unpack(index_q, torch.float32)
    losses, norms = lse.new_empty(wide.shape[:2]), lse.new_empty(*wide.shape[:2], 2)
    for run in runs(paging, pattern.picks, pattern.block, len(k)):
        at = run.rows, run.head
        teacher, logits = _teacher(run, q, k, lse), _logits(run, wide[at], run.gather(index_k, 0))
        top = logits.amax(1, keepdim=True)
        mass = fixed.running_total(teacher, 1)[:, None]
        norm = top + fixed.running_total((logits - top).exp_(), 1)[:, None].log()
        teacher /= mass
        losses[at] = fixed.running_total((teacher * (teacher.log() - (logits - norm))).masked_fill_(teacher == 0, 0), 1)
        norms[at] = torch.cat([mass.log(), norm], 1)
    return losses, norms


@with_kernel("block_loss.backward")
def _backward(
    grad: Tensor,
    norms: Tensor,
    dq: Tensor | None,
    total: ExactSum | None,
    lse: Tensor,
    index_q: Rows,
    index_k: Rows,
    q: Tensor,
    k: Rows,
    paging: Paging,
    pattern: Pattern,
) -> None:
    """Fill `dq` and add to `total`, for `grad [rows]` on each group's loss. Either may be None."""
    wide = unpack(index_q, torch.float32)
    for run in runs(paging, pattern.picks, pattern.block, len(k)):
        at, keys = (run.rows, run.head), run.gather(index_k, 0)
        log_mass, norm = norms[at].split(1, 1)
        d_logits = _logits(run, wide[at], keys).sub_(norm).exp_() - _teacher(run, q, k, lse) * (-log_mass).exp()
        d_logits *= grad[run.rows, None] * keys.shape[1] ** -0.5
        if dq is not None:
            dq[at] = fixed.matmul(d_logits, keys.T)
        if total is not None:
            run.add_term(total, 0, d_logits, wide[at])
