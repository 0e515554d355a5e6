"""The stages of token-sparse attention's backward pass that go query by query.

The first finds the weights and the scores' gradients, which it stores as `[rows, places, heads]`. The second makes the
queries' gradients of them, and where picks are scattered, a partial of each pick's gradient.
"""

import triton
import triton.language as tl

from samebits.ops.kernels.formats import read_plane
from samebits.ops.kernels.latent_operands import Factors, Queries, head_rows, place_rows, place_tile, products
from samebits.ops.kernels.launch import begin, program
from samebits.ops.kernels.partials import LOG2_E


@triton.jit(do_not_specialize=["count"])
def row_products(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> None:
    begin()
    rows = program(0) * ROWS + tl.arange(0, ROWS)
    left, right = (
        read_plane(a, rows, rows < count, WIDTH, WIDTH, WIDTH),
        read_plane(b, rows, rows < count, WIDTH, WIDTH, WIDTH),
    )
    tl.store(out + rows, tl.sum(left.to(tl.float32) * right.to(tl.float32), 1), mask=rows < count)


@triton.jit(do_not_specialize=["low"])
def factorize(
    queries: Queries,
    cache: tl.tensor,
    second: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
    lse: tl.tensor,
    means: tl.tensor,
    out: Factors,
    low: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    begin()
    local, index, slots, count = place_tile(listed, counts, out.length, KEYS)
    if index >= count:
        return
    row, places, heads = low + local, index + tl.arange(0, KEYS), tl.arange(0, queries.group)[None, :]
    log_sum = tl.load(lse + row * queries.heads + heads, mask=heads < queries.heads, other=0.0) * LOG2_E
    mean = tl.load(means + row * queries.heads + heads, mask=heads < queries.heads, other=0.0)
    scores, d_weights = products(queries, row, tl.where(index < WINDOW, cache, second), slots)
    weights, used = tl.exp2(tl.fma(scores, scale * LOG2_E, -log_sum)), slots[:, None] >= 0
    targets, live = (local * out.length + places)[:, None] * queries.group + heads, places[:, None] < count
    tl.store(out.weights + targets, tl.where(used, weights, 0.0), mask=live)
    tl.store(out.d_scores + targets, tl.where(used, weights * (d_weights - mean) * scale, 0.0), mask=live)


@triton.jit(do_not_specialize=["low"])
def pull(
    queries: Queries,
    cache: tl.tensor,
    second: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
    factors: Factors,
    dq: tl.tensor,
    dq_rope: tl.tensor,
    partials: tl.tensor,
    low: tl.tensor,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns of one query's gradient, and of its partials for the places after the window."""
    begin()
    SLICES: tl.constexpr = queries.width // COLUMNS + (queries.tail > 0)
    STRIDE: tl.constexpr = queries.width + queries.tail
    local, column = program(0) // SLICES, tl.program_id(0) % SLICES * COLUMNS
    row, count, heads = low + local, tl.load(counts + local), tl.arange(0, queries.group)[:, None]
    for TAIL in tl.static_range(2 if queries.tail > 0 else 1):
        if (column == queries.width) == (TAIL == 1):
            total = tl.zeros((queries.group, queries.padded if TAIL else COLUMNS), tl.float32)
            columns = tl.arange(0, total.shape[1])[None, :]
            inside = columns < (queries.tail if TAIL else COLUMNS)
            if partials is not None:
                q = head_rows(queries, row, column, total.shape[1], TAIL, False)
                if queries.valued and not TAIL:
                    d_out = head_rows(queries, row, column, total.shape[1], False, True)
            for PART in tl.static_range(0 if WINDOW > 0 and partials is not None else 1, 2):
                first = WINDOW if PART == 1 and partials is not None else 0
                for index in range(first, count if PART == 1 else WINDOW, KEYS):
                    places = index + tl.arange(0, KEYS)
                    d_scores = place_rows(factors, local, places, places < count, queries.group, False)
                    slots = tl.load(listed + local * factors.length + places, mask=places < count, other=-1)
                    sources = tl.where(index < WINDOW, cache, second) + column + slots.to(tl.int64)[:, None] * STRIDE
                    total = tl.dot(d_scores.T, tl.load(sources + columns, (slots >= 0)[:, None] & inside, 0.0), total)
                    if PART == 1 and partials is not None:
                        partial = tl.dot(d_scores, q)
                        if queries.valued and not TAIL:
                            weights = place_rows(factors, local, places, places < count, queries.group, True)
                            partial = tl.dot(weights, d_out, partial)
                        targets = (local * (factors.length - WINDOW) + places - WINDOW)[:, None] * STRIDE + column
                        tl.store(partials + targets + columns, partial, mask=(places < count)[:, None] & inside)
            if TAIL:
                own = dq_rope + (row * queries.heads + heads) * queries.tail
            else:
                own = dq + (row * queries.heads + heads) * queries.width + column
            tl.store(own + columns, total, mask=(heads < queries.heads) & inside)
