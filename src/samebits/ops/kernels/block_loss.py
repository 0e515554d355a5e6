"""M3's indexer loss, key-major. The teacher is computed again in the backward pass, and logarithms are in base 2."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.exact import ExactSum
from samebits.ops.formats import Packed, Rows
from samebits.ops.kernels.dense_backward import weights
from samebits.ops.kernels.formats import Stored, read_body, read_plane, stored
from samebits.ops.kernels.key_major import Items, Pass, entries_of, keys_seen, locate, passes, query_of, visible
from samebits.ops.kernels.launch import aligned, begin, chip, half_precision, launch
from samebits.ops.kernels.paged import Places, check_key_tile, key_tile, places
from samebits.ops.kernels.partials import LN_2, LOG2_E, merge, score_scale
from samebits.ops.kernels.terms import add_parts, add_terms, new_parts, new_terms, store_parts, store_term
from samebits.ops.paging import Paging
from samebits.ops.pattern import Pattern


class Operands(NamedTuple):
    index_q: Stored
    index_k: Stored
    q: tl.tensor
    k: Stored
    lse: tl.tensor  # in base 2
    slots: int
    group: tl.constexpr
    scale: tl.constexpr
    index_scale: tl.constexpr


def _operands(lse: Tensor, index_q: Rows, index_k: Rows, q: Tensor, k: Rows, paging: Paging, block: int) -> Operands:
    for cache in (k, index_k):
        check_key_tile(paging, block, cache.shape[2])
    queries = stored(index_q.map(aligned) if isinstance(index_q, Packed) else aligned(index_q))
    sizes = map(tl.constexpr, (q.shape[1] // len(k), score_scale(q.shape[2]), score_scale(index_q.shape[2])))
    return Operands(
        queries, stored(index_k), half_precision(q), stored(k), aligned(lse) * LOG2_E.value, k.shape[1], *sizes
    )


def _launch(work: Pass, given: Operands, at: Places, grad: Tensor | None, *results: Tensor | None) -> None:
    """The heads in a step set the order of the teacher's sum. They follow only the model and the chip."""
    members, stages = (1, 1) if chip().shared < 200_000 else (4, 2) if grad is None else (2, 3)
    launch(
        _compare,
        work.grid,
        *(given, work.items, at, work.rows.start, work.heads.start, work.parts, grad, *results),
        ROWS=16,
        MEMBERS=math.gcd(members, given.group.value),
        STAGES=stages,
    )


def divergence(
    lse: Tensor, index_q: Rows, index_k: Rows, q: Tensor, k: Rows, paging: Paging, pattern: Pattern
) -> tuple[Tensor, Tensor]:
    """A block gives the teacher's mean of log(teacher / student), before either is normalised, and the log of each sum.

    These merge as attention's partials do: as two heads, one channel wide.
    """
    given = _operands(lse, index_q, index_k, q, k, paging, pattern.block)
    means, norms = (lse.new_empty(len(q), len(k), 2) for _ in range(2))
    for work in passes(paging, pattern, len(k), pattern.block, 0, 16):
        at = work.rows, slice(work.heads.start, work.heads.stop)
        means[at], norms[at] = _merged(work, given, places(paging))
    return (means[..., 0] + (norms[..., 1] - norms[..., 0])) * LN_2, norms


def _merged(work: Pass, given: Operands, at: Places) -> tuple[Tensor, Tensor]:
    parts, sums = new_parts(work, given.lse, 2).zero_(), new_parts(work, given.lse, 2).fill_(-torch.inf)
    _launch(work, given, at, None, sums, parts, None)
    means, norms = (parts.new_empty(*parts.shape[:2], 2) for _ in range(2))
    merge(parts.flatten(1), sums, means.view(len(means), -1, 1), 2, norms)
    return means, norms


def backward(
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
    given, at, width = _operands(lse, index_q, index_k, q, k, paging, pattern.block), places(paging), index_q.shape[2]
    grad, picks = aligned(grad) * width**-0.5, None if pattern.picks is None else aligned(pattern.picks)

    def run(work: Pass) -> None:
        parts = None if dq is None else new_parts(work, q, width)
        terms = None if total is None else new_terms(work, q, width)
        _launch(work, given, at, grad, norms, parts, terms)
        if parts is not None and dq is not None:
            add_parts(work, at, parts, picks, dq)
        if terms is not None and total is not None:
            add_terms(work, at, terms, total)

    for work in passes(paging, pattern, len(k), pattern.block, pattern.block * width * q.itemsize, width * q.itemsize):
        run(work)


@triton.jit
def _teacher(
    given: Operands,
    items: Items,
    keys: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    head: tl.tensor,
    ROWS: tl.constexpr,
    MEMBERS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """`[keys, ROWS entries from start]`: the sum of the group's weights, `MEMBERS` heads at a time, with no mask."""
    WIDTH: tl.constexpr = keys.shape[1]
    lanes = tl.arange(0, MEMBERS * ROWS)
    live = lanes % ROWS < count
    row = query_of(items, start + lanes % ROWS, live, 0, low, 0)[0]
    sources = (row * items.heads + head) * given.group + lanes // ROWS
    total = tl.zeros((keys.shape[0], ROWS), tl.float32)
    for member in tl.range(0, given.group, MEMBERS, num_stages=STAGES):
        scores = tl.dot(keys, read_plane(given.q, sources + member, live, WIDTH, WIDTH, WIDTH).T)
        lse = tl.load(given.lse + sources + member, mask=live, other=0.0)[None, :]
        total += tl.sum(weights(scores, lse, None, given.scale).reshape(keys.shape[0], MEMBERS, ROWS), 1)
    return total


@triton.jit(do_not_specialize=["low", "first_head", "count_parts"])
def _compare(
    given: Operands,
    items: Items,
    at: Places,
    low: tl.tensor,
    first_head: tl.tensor,
    count_parts: tl.tensor,
    grad: tl.tensor,
    norms: tl.tensor,
    parts: tl.tensor,
    terms: tl.tensor,
    ROWS: tl.constexpr,
    MEMBERS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Without `grad`, write each entry's `norms` and `parts`. With it, read each query's `norms`, and differentiate."""
    begin()
    DTYPE: tl.constexpr = given.q.dtype.element_ty
    KEYS: tl.constexpr = items.keys
    INDEX: tl.constexpr = given.index_k.body
    head = first_head + tl.program_id(1)
    span, key, slot = locate(items, at, tl.program_id(0))
    start, count, key_row = entries_of(items, at, span, key, head)
    if count == 0:
        return
    seen = keys_seen(items, start + count - 1, key_row)
    keys = key_tile(given.k, head * given.slots + slot, seen, KEYS, DTYPE)
    index_keys = key_tile(given.index_k, slot, seen, KEYS, DTYPE)
    term = tl.zeros((KEYS, INDEX), tl.float32)
    for first in range(0, count, ROWS):
        live = first + tl.arange(0, ROWS) < count
        row, place = query_of(items, start + first + tl.arange(0, ROWS), live, key, low, count_parts)
        query = row * items.heads + head
        index_queries = read_body(given.index_q, query, live, DTYPE)
        causal = visible(items, row - key_row)
        teacher = _teacher(given, items, keys, start + first, count - first, low, head, ROWS, MEMBERS, STAGES)
        teacher, logits = tl.where(causal, teacher, 0.0), tl.dot(index_keys, index_queries.T)
        if grad is None:
            logits = tl.where(causal, logits * given.index_scale, -1e30)
            mass, top = tl.sum(teacher, 0), tl.max(logits, 0)
            ratios = tl.sum(tl.where(teacher > 0, teacher * (tl.log2(teacher) - logits), 0.0), 0)
            tl.store(parts + 2 * place, ratios / mass, mask=live)
            tl.store(norms + 2 * place, tl.log2(mass), mask=live)
            tl.store(norms + 2 * place + 1, top + tl.log2(tl.sum(tl.exp2(logits - top[None, :]), 0)), mask=live)
        else:
            log_mass = tl.load(norms + 2 * query, mask=live, other=0.0)[None, :]
            norm = tl.load(norms + 2 * query + 1, mask=live, other=0.0)[None, :]
            excess = weights(logits, norm, causal, given.index_scale) - teacher * tl.exp2(-log_mass)
            d_logits = (excess * tl.load(grad + row, mask=live, other=0.0)[None, :]).to(DTYPE)
            if terms is not None:
                term = tl.dot(d_logits, index_queries, term)
            if parts is not None:
                store_parts(parts, place, live, d_logits, index_keys, 1.0)
    if terms is not None:
        store_term(terms, items, span, key_row, term)
