"""The loss that trains a lightning indexer: how far its scores are from the attention that they select for."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel
from samebits.ops.entries import Keys, Listed, Term, gather, lists, product, widened
from samebits.ops.exact import ExactSum
from samebits.ops.formats import Rows, planes, unpack
from samebits.ops.gradients import differentiating, gradient_of, link


class Teacher(NamedTuple):
    q: Tensor
    q_rope: Tensor | None
    keys: Keys
    scale: float
    lse: Tensor


class Student(NamedTuple):
    q: Rows
    keys: Keys

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.q.shape[1] * self.q.shape[2])


def lightning_loss(
    index_q: Rows,
    weights: Tensor,
    index_keys: Keys,
    q: Tensor,
    keys: Keys,
    scale: float,
    lse: Tensor,
    *,
    q_rope: Tensor | None = None,
) -> Tensor:
    """`KL(teacher || student)` over the entries that each query reads, as fp32 `[rows]`, and 0 if it reads none.

    The teacher is the attention's weights, `exp(scale * q . entry - lse)`, summed over heads and normalised. It is a
    constant. The student is the softmax of `token_scores` over the root of the indexer's `heads * width`, with packed
    operands unpacked to their dtype. The two `Keys` differ only in their caches and sums.
    """
    keys.check(q, q_rope)
    index_keys.check(index_q)
    alike = keys.paging is index_keys.paging and keys.picks is index_keys.picks and keys.every == index_keys.every
    require(alike and keys.window is index_keys.window is None, "the Keys must share paging, every and picks")
    require((weights.shape, weights.dtype) == (index_q.shape[:2], torch.float32), "weights must be fp32 [rows, heads]")
    require((lse.shape, lse.dtype) == (q.shape[:2], torch.float32), "lse must be fp32 [rows, heads]")
    student, teacher = Student(index_q, index_keys), Teacher(q, q_rope, keys, float(scale), lse)
    if differentiating(index_q, weights, index_keys.cache):
        loss: Tensor = _Loss.apply(student, teacher, weights, link(index_q), link(index_keys.cache))
        return loss
    with torch.no_grad():
        return _loss(weights, student, teacher)[0]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, student: Student, teacher: Teacher, weights: Tensor, *links: Tensor | None) -> Tensor:
        loss, kept = _loss(weights, student, teacher)
        ctx.student, ctx.teacher = student, teacher
        read = *planes(student.q), *student.keys.tensors, teacher.q, teacher.q_rope, teacher.lse, *teacher.keys.tensors
        ctx.save_for_backward(weights, kept, *read)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        (weights, kept), keys = ctx.saved_tensors[:2], ctx.student.keys
        total = keys.total()
        d_weights, dq = _backward(d_loss, weights, ctx.student, ctx.teacher, kept, total)
        return None, None, d_weights, dq, None if total is None else gradient_of(keys.cache, total, keys.sums)


def _log_sum(x: Tensor, dim: int) -> Tensor:
    top = x.amax(dim, keepdim=True)
    return top.squeeze(dim) + fixed.running_total((x - top).exp(), dim).log()


def _queries(student: Student, rows: Tensor) -> Tensor:
    q = student.q
    return widened(q[rows] if isinstance(q, Tensor) else unpack(q.map(lambda plane: plane[rows])))


def _compare(weights: Tensor, student: Student, teacher: Teacher, listed: Listed) -> tuple[Tensor, Tensor, Tensor]:
    """The teacher's and the student's log-probabilities, `[rows, 2, places]`, the student's products and its keys."""
    rows, (entries,), values, used = listed
    queries = widened(teacher.q[rows], None if teacher.q_rope is None else teacher.q_rope[rows])
    taught = fixed.bmm(queries, values) * teacher.scale - teacher.lse[rows, :, None]
    index_values = gather(student.keys, rows, entries)
    products = fixed.bmm(_queries(student, rows), index_values)
    learnt = fixed.running_total(products.relu() * weights[rows, :, None], 1) * student.scale
    logits = torch.stack([_log_sum(taught, 1), learnt], 1).where(used, -math.inf)
    return logits - _log_sum(logits, 2)[..., None], products, index_values


@with_kernel("lightning_loss.loss")
def _loss(weights: Tensor, student: Student, teacher: Teacher) -> tuple[Tensor, Tensor | None]:
    """Also returns anything that the body keeps for its backward pass."""
    loss = weights.new_empty(len(weights))
    for listed in lists([teacher.keys], range(len(weights))):
        taught, learnt = _compare(weights, student, teacher, listed)[0].unbind(1)
        loss[listed.rows] = fixed.running_total((taught.exp() * (taught - learnt)).where(listed.used[:, 0], 0), 1)
    return loss, None


@with_kernel("lightning_loss.backward")
def _backward(
    d_loss: Tensor, weights: Tensor, student: Student, teacher: Teacher, kept: Tensor | None, total: ExactSum | None
) -> tuple[Tensor, Tensor]:
    """Adds to `total`, and returns the gradients of the weights and of the student's queries."""
    d_weights, dq = weights.new_empty(weights.shape), weights.new_empty(student.q.shape, dtype=student.q.dtype)
    for span in teacher.keys.paging.spans.rows:
        term = Term(student.keys, span)
        for listed in lists([teacher.keys], span):
            rows, (logs, products, values) = listed.rows, _compare(weights, student, teacher, listed)
            taught, learnt = logs.exp().where(listed.used, 0).split(1, 1)
            # A head's weight is left out until after the products, as its own gradient needs.
            d_products = ((learnt - taught) * (d_loss[rows, None, None] * student.scale)).where(products > 0, 0)
            pulls, queries = product(d_products, values), _queries(student, rows)
            factors = weights[rows, :, None]
            d_weights[rows] = fixed.running_total(pulls * queries, 2)
            dq[rows] = (pulls * factors).to(dq.dtype)
            if total is not None:
                term.add(listed.entries[0], product(d_products.mT, queries * factors))
        if total is not None:
            term.deposit(total)
    return d_weights, dq
