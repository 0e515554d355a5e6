"""Attention's gradients. dK and dV are computed key-major, with a term for each span.

With picks, the same programs write a part of dQ for each entry. Without, dQ has a query-major kernel of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.exact import ExactSum
from samebits.ops.formats import Rows
from samebits.ops.kernels.dense_backward import Upstream, backward_keys, d_scores, query_gradient, weights
from samebits.ops.kernels.formats import Stored, read_plane, stored
from samebits.ops.kernels.key_major import Items, Pass, entries_of, keys_seen, locate, passes, query_of, visible
from samebits.ops.kernels.launch import aligned, begin, cdiv, chip, half_precision, launch, program
from samebits.ops.kernels.paged import Places, key_tile, places
from samebits.ops.kernels.partials import LOG2_E, score_scale
from samebits.ops.kernels.terms import add_parts, add_terms, new_parts, new_terms, store_parts, store_term
from samebits.ops.paging import Paging
from samebits.ops.pattern import Pattern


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
    group, width = q.shape[1] // len(k), q.shape[2]
    given = Upstream(half_precision(q), aligned(grad), torch.empty_like(lse), torch.empty_like(lse))
    launch(_prepare, (cdiv(lse.numel(), 32),), given, out, lse, lse.numel(), WIDTH=width, ROWS=32)
    if pattern.picks is None:
        if dq is not None:
            query_gradient(given, k, v, paging, pattern.window, dq)
        if sums is None:
            return
        dq, keys = None, backward_keys(width)
    else:
        pattern, keys = pattern._replace(picks=aligned(pattern.picks)), pattern.block
    term_bytes, part_bytes = 2 * keys * width * (sums is not None), group * width * (dq is not None)
    for work in passes(paging, pattern, len(k), keys, term_bytes * q.itemsize, part_bytes * q.itemsize):
        _run(work, given, k, v, places(paging), pattern.picks, dq, sums)


def _run(
    work: Pass,
    given: Upstream,
    k: Rows,
    v: Rows,
    at: Places,
    picks: Tensor | None,
    dq: Tensor | None,
    sums: tuple[ExactSum, ExactSum] | None,
) -> None:
    group, width = given.q.shape[1] // len(k), given.q.shape[2]
    dk, dv = (None if sums is None else new_terms(work, given.q, width) for _ in "kv")
    parts = None if dq is None else new_parts(work, given.q, group, width)
    # Two programs with small tiles share a core, and hide one another's softmax.
    large, roomy = work.items.keys.value * width > 8192, chip().shared > 200_000 and width <= 128
    launch(
        _key_gradients,
        work.grid,
        *(given, stored(k), stored(v), dk, dv, parts, work.items, at, work.rows.start, work.heads.start),
        *(k.shape[1], score_scale(width), width**-0.5),
        GROUP=group,
        WIDTH=width,
        ROWS=64 if roomy else 16,
        warps=8 if large else 4,
        stages=(3 if large else 2) if roomy else 1,
    )
    if parts is not None and dq is not None:
        add_parts(work, at, parts, picks, dq)
    if dk is not None and dv is not None and sums is not None:
        add_terms(work, at, dk, sums[0])
        add_terms(work, at, dv, sums[1])


@triton.jit(do_not_specialize=["count"])
def _prepare(
    given: Upstream, out: tl.tensor, lse: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> None:
    begin()
    rows = program(0) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    mixed = read_plane(out, rows, live, WIDTH, WIDTH, WIDTH).to(tl.float32)
    tl.store(given.delta + rows, tl.sum(mixed * read_plane(given.grad, rows, live, WIDTH, WIDTH, WIDTH), 1), mask=live)
    tl.store(given.lse + rows, tl.load(lse + rows, mask=live) * LOG2_E, mask=live)


@triton.jit(do_not_specialize=["low", "first_head"])
def _key_gradients(
    given: Upstream,
    k: Stored,
    v: Stored,
    k_terms: tl.tensor,
    v_terms: tl.tensor,
    parts: tl.tensor,
    items: Items,
    at: Places,
    low: tl.tensor,
    first_head: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    root: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Tiles are `[keys, (entry, head) pairs]`. A pair past the end is all zeros, and so adds nothing."""
    begin()
    DTYPE: tl.constexpr = given.q.dtype.element_ty
    KEYS: tl.constexpr = items.keys
    head = first_head + tl.program_id(1)
    span, key, slot = locate(items, at, tl.program_id(0))
    start, count, key_row = entries_of(items, at, span, key, head)
    if count == 0:
        return
    seen = keys_seen(items, start + count - 1, key_row)
    keys = key_tile(k, head * slots + slot, seen, KEYS, DTYPE)
    values = key_tile(v, head * slots + slot, seen, KEYS, DTYPE)
    dk, dv = tl.zeros((KEYS, WIDTH), tl.float32), tl.zeros((KEYS, WIDTH), tl.float32)
    # The pairs from `edge` on see every key.
    edge, end = count * GROUP, count * GROUP
    if items.window == 0:
        early = key_row + KEYS > tl.load(items.cuts + span)
        edge = tl.where(early, tl.minimum(end, tl.cdiv(KEYS * GROUP, ROWS) * ROWS), 0)
    for clear in tl.static_range(1 if items.window > 0 else 2):
        for first in range(edge if clear else 0, end if clear else edge, ROWS):
            pairs = (first + tl.arange(0, ROWS)).to(tl.uint32)
            live, member = pairs < end.to(tl.uint32), (pairs % GROUP).to(tl.int32)
            row, place = query_of(items, start + (pairs // GROUP).to(tl.int32), live, key, low, items.picks)
            source = (row * items.heads + head) * GROUP + member
            queries = read_plane(given.q, source, live, WIDTH, WIDTH, WIDTH)
            grad = read_plane(given.grad, source, live, WIDTH, WIDTH, WIDTH)
            lse = tl.load(given.lse + source, mask=live, other=0.0)[None, :]
            delta = tl.load(given.delta + source, mask=live, other=0.0)[None, :]
            scores, d_weights = tl.dot(keys, queries.T), tl.dot(values, grad.T)
            p = weights(scores, lse, None if clear else visible(items, row - key_row), scale)
            if v_terms is not None:
                dv = tl.dot(p.to(DTYPE), grad, dv)
            ds = d_scores(p, d_weights, delta, DTYPE)
            if k_terms is not None:
                dk = tl.dot(ds, queries, dk)
            if parts is not None:
                store_parts(parts, place * GROUP + member, live, ds, keys, root)
    if k_terms is not None:
        store_term(k_terms, items, span, key_row, dk * root)
        store_term(v_terms, items, span, key_row, dv)
