"""The lightning indexer's loss. The backward pass turns the logits' gradients into factors, and goes on as attention's.

A logit's gradient is its *excess*: the student's probability less the teacher's. It is kept from the forward pass if
it is small, and is otherwise found again a chunk at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.exact import ExactSum
from samebits.ops.kernels import partials
from samebits.ops.kernels.latent import list_rows
from samebits.ops.kernels.latent_backward import Work, for_each_chunk, plain, pull, row_products
from samebits.ops.kernels.latent_operands import Factors, Queries, place_tile, products, queries_of
from samebits.ops.kernels.launch import aligned, begin, cdiv, chip, launch, program
from samebits.ops.kernels.partials import LOG2_E
from samebits.ops.lightning_loss import Student, Teacher

CHUNK_BYTES, KEPT_BYTES = 1 << 29, 1 << 27
KEYS = 128
LN_2 = tl.constexpr(partials.LN_2)


class _Comparison:
    def __init__(self, weights: Tensor, student: Student, teacher: Teacher) -> None:
        self.q, self.cache = plain(student.q), plain(student.keys.cache)
        taught = queries_of(teacher.q, teacher.q_rope), plain(teacher.keys.cache), aligned(teacher.lse), teacher.scale
        # Narrow heads leave no loop around the two products, and ptxas 12.8 then gives the second `wgmma` an
        # address from a register that nothing has written. Two warps use `mma`.
        self.warps = 4 if min(teacher.q.shape[2], self.q.shape[2]) > 64 else 2
        self.operands = *taught, queries_of(self.q), self.cache, aligned(weights), student.scale

    def compare(self, rows: range, lists: tuple[Tensor, Tensor], loss: Tensor | None, excess: Tensor | None) -> None:
        """Fill the results that are given, which start at the first of these rows."""
        logits, length = self.q.new_empty(len(rows), 2, lists[0].shape[1], dtype=torch.float32), lists[0].shape[1]
        grid, stages = (len(rows) * cdiv(length, KEYS),), 3 if chip().shared > 200_000 else 2
        launch(
            _logits,
            grid,
            *self.operands,
            *lists,
            logits,
            rows.start,
            length,
            KEYS=KEYS,
            warps=self.warps,
            stages=stages,
        )
        launch(_divergence, (len(rows),), logits, lists[1], loss, excess, length, BLOCK=512)


def loss(weights: Tensor, student: Student, teacher: Teacher) -> tuple[Tensor, Tensor | None]:
    comparison, keys, out = _Comparison(weights, student, teacher), teacher.keys, weights.new_empty(len(weights))
    length = cdiv(max(1, min(keys.most, keys.paging.longest // keys.every)), 16) * 16
    excess = weights.new_empty(len(weights), length) if 4 * len(weights) * length <= KEPT_BYTES else None
    step = max(1, CHUNK_BYTES // (12 * length) // 4) * 4  # a multiple of 4 keeps `out` aligned
    for low in range(0, len(weights), step):
        rows = range(low, min(low + step, len(weights)))
        comparison.compare(
            rows, list_rows([keys], rows, 0, length), out[low:], None if excess is None else excess[low:]
        )
    return out, excess


def backward(
    d_loss: Tensor, weights: Tensor, student: Student, teacher: Teacher, kept: Tensor | None, total: ExactSum | None
) -> tuple[Tensor, Tensor]:
    comparison, d_loss = _Comparison(weights, student, teacher), d_loss * student.scale
    q, cache = comparison.q, comparison.cache
    weighted, pulls = torch.mul(q, weights[..., None], out=q.new_empty(q.shape)), weights.new_empty(q.shape)

    def stages(work: Work) -> None:
        rows, lists = work.chunk.rows, work.lists
        if kept is None:
            excess = weights.new_empty(lists[0].shape)
            comparison.compare(rows, lists, None, excess)
        else:
            excess = kept[rows.start :]
        operands = queries_of(q), cache, *lists, excess, excess.stride(0), d_loss, work.factors, rows.start
        launch(_factorize, (len(rows) * cdiv(work.factors.length, KEYS),), *operands, KEYS=KEYS)
        pull(queries_of(weighted), (cache, cache), work, pulls, None)

    for_each_chunk(stages, queries_of(weighted), [student.keys], [total], CHUNK_BYTES)
    return row_products(pulls, q), torch.mul(pulls, weights[..., None], out=weighted)


@triton.jit(do_not_specialize=["low"])
def _logits(
    teacher: Queries,
    cache: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    student: Queries,
    index_cache: tl.tensor,
    weights: tl.tensor,
    index_scale: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
    logits: tl.tensor,
    low: tl.tensor,
    length: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """A tile of the teacher's and of the student's, in base 2."""
    begin()
    local, index, slots, count = place_tile(listed, counts, length, KEYS)
    if index >= count:
        return
    row, places = low + local, index + tl.arange(0, KEYS)
    heads = tl.arange(0, teacher.group)[None, :]
    log_sum = tl.load(lse + row * teacher.heads + heads, mask=heads < teacher.heads, other=float("inf")) * LOG2_E
    scores = tl.fma(products(teacher, row, cache, slots)[0], scale * LOG2_E, -log_sum)
    top = tl.max(scores, 1)
    taught = top + tl.log2(tl.sum(tl.exp2(scores - top[:, None]), 1))

    heads = tl.arange(0, student.group)[None, :]
    factors = tl.load(weights + row * student.heads + heads, mask=heads < student.heads, other=0.0)
    scores = products(student, row, index_cache, slots)[0]
    learnt = tl.sum(tl.maximum(scores, 0.0) * factors, 1) * (index_scale * LOG2_E)
    targets, live = logits + local * 2 * length + places, places < count
    tl.store(targets, tl.where(slots >= 0, taught, -float("inf")), mask=live)
    tl.store(targets + length, tl.where(slots >= 0, learnt, -float("inf")), mask=live)


@triton.jit(do_not_specialize=["low"])
def _factorize(
    student: Queries,
    cache: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
    excess: tl.tensor,
    stride: tl.tensor,
    d_loss: tl.tensor,
    out: Factors,
    low: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """The products' gradients. A head's weight is left out until later, as its own gradient needs."""
    begin()
    local, index, slots, count = place_tile(listed, counts, out.length, KEYS)
    if index >= count:
        return
    places = index + tl.arange(0, KEYS)
    gradients = tl.load(excess + local * stride + places, mask=slots >= 0, other=0.0) * tl.load(d_loss + low + local)
    active = products(student, low + local, cache, slots)[0] > 0
    targets = out.d_scores + (local * out.length + places)[:, None] * student.group + tl.arange(0, student.group)
    tl.store(targets, tl.where(active, gradients[:, None], 0.0), mask=places[:, None] < count)


@triton.jit
def _log_sum(logits: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    lanes, tops, mass = tl.arange(0, BLOCK), tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        tops = tl.maximum(tops, tl.load(logits + first + lanes, mask=first + lanes < count, other=-float("inf")))
    top = tl.max(tops)
    for first in range(0, count, BLOCK):
        mass += tl.exp2(tl.load(logits + first + lanes, mask=first + lanes < count, other=-float("inf")) - top)
    return top + tl.log2(tl.sum(mass))


@triton.jit
def _divergence(
    logits: tl.tensor, counts: tl.tensor, loss: tl.tensor, excess: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> None:
    begin()
    row, count, own = program(0), tl.load(counts + program(0)), logits + program(0) * 2 * length
    teacher_sum, student_sum = _log_sum(own, count, BLOCK), _log_sum(own + length, count, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        places = first + tl.arange(0, BLOCK)
        taught = tl.load(own + places, mask=places < count, other=-float("inf"))
        learnt = tl.load(own + length + places, mask=places < count, other=-float("inf")) - student_sum
        unused, taught = taught == -float("inf"), taught - teacher_sum
        total += tl.where(unused, 0.0, tl.exp2(taught) * (taught - learnt))
        if excess is not None:
            tl.store(excess + row * length + places, tl.exp2(learnt) - tl.exp2(taught), mask=places < count)
    if loss is not None:
        tl.store(loss + row, tl.sum(total) * LN_2)
