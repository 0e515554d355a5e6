"""The softmax's gradient, and dQ of dense and windowed attention: one chain of products over a query's keys."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.formats import Rows
from samebits.ops.kernels.dense import keys_in_tile
from samebits.ops.kernels.formats import Stored, read_plane, stored
from samebits.ops.kernels.launch import Source, begin, chip, launch, power_of_2
from samebits.ops.kernels.paged import Places, count_query_tiles, key_source, key_tile, places, query_tile, slot_of
from samebits.ops.kernels.partials import score_scale
from samebits.ops.paging import Paging


class Upstream(NamedTuple):
    """What the backward pass knows of each query and head."""

    q: tl.tensor
    grad: tl.tensor  # of the output
    lse: tl.tensor  # in base 2
    delta: tl.tensor  # the output times its gradient


@triton.jit
def weights(scores: tl.tensor, lse: tl.tensor, visible: tl.tensor, scale: tl.tensor) -> tl.tensor:
    p = tl.exp2(tl.fma(scores, scale, -lse))
    return p if visible is None else tl.where(visible, p, 0.0)


@triton.jit
def d_scores(p: tl.tensor, d_weights: tl.tensor, delta: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (p * (d_weights - delta)).to(DTYPE)


def backward_keys(width: int) -> int:
    """Keys in a tile. The forward pass has checked that they divide a page."""
    return min(64, 8192 // width, keys_in_tile(width))


def query_gradient(given: Upstream, k: Rows, v: Rows, paging: Paging, window: int | None, dq: Tensor) -> None:
    group, width = dq.shape[1] // len(k), dq.shape[2]
    keys, height = backward_keys(width), max(min(128, 2 * backward_keys(width)), power_of_2(group))
    launch(
        _query_gradient,
        (count_query_tiles(paging, range(len(dq)), height // group) * len(k),),
        *(given, key_source(k, keys), key_source(v, keys), stored(k), stored(v), dq, places(paging)),
        *(len(paging.table), len(dq), k.shape[1], score_scale(width), width**-0.5),
        WINDOW=window,
        HEADS=len(k),
        GROUP=group,
        WIDTH=width,
        ROWS=height,
        KEYS=keys,
        warps=max(4, height // 16),
        stages=3 if isinstance(k, Tensor) else 2 if chip().wgmma else 1,  # only Hopper can pipeline the unpacking
    )


@triton.jit(do_not_specialize=["sequences", "all_rows"])
def _query_gradient(
    given: Upstream,
    k: "Source",
    v: "Source",
    k_pointer: Stored,
    v_pointer: Stored,
    dq: tl.tensor,
    at: Places,
    sequences: tl.tensor,
    all_rows: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    root: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    begin()
    DTYPE: tl.constexpr = dq.dtype.element_ty
    head = tl.program_id(0) % HEADS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS
    sequence, first, stop = query_tile(at, tile, sequences, 0, all_rows, ROWS // GROUP)
    if first >= stop:
        return
    lanes = tl.arange(0, ROWS)
    live = first + lanes // GROUP < stop
    earliest = tl.load(at.positions + first)
    latest = earliest + stop - first - 1
    source = ((first + lanes // GROUP).to(tl.int64) * HEADS + head) * GROUP + lanes % GROUP
    queries = read_plane(given.q, source, live, WIDTH, WIDTH, WIDTH)
    grad = read_plane(given.grad, source, live, WIDTH, WIDTH, WIDTH)
    lse = tl.load(given.lse + source, mask=live, other=0.0)[:, None]
    delta = tl.load(given.delta + source, mask=live, other=0.0)[:, None]

    # No row comes before the keys up to `diagonal`. Those past `latest` may be NaN, and are read as zeros.
    oldest = 0 if WINDOW is None else tl.maximum(earliest - WINDOW + 1, 0) // KEYS * KEYS
    diagonal = tl.maximum((earliest + 1) // KEYS * KEYS, oldest)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for tail in tl.static_range(2):
        start, end = diagonal if tail else oldest, latest + 1 if tail else diagonal
        ahead = slot_of(at, sequence, tl.minimum(start, latest))
        for key in tl.range(start, end, KEYS, num_stages=1 if tail else None):
            row = head * slots + ahead
            ahead = slot_of(at, sequence, tl.minimum(key + KEYS, latest))
            keys = key_tile(k_pointer if tail else k, row, end - key if tail else None, KEYS, DTYPE)
            values = key_tile(v_pointer if tail else v, row, end - key if tail else None, KEYS, DTYPE)
            distance = (earliest + lanes // GROUP)[:, None] - (key + tl.arange(0, KEYS))[None, :]
            visible = (distance >= 0) & (distance < WINDOW) if WINDOW is not None else distance >= 0 if tail else None
            scores, d_weights = tl.dot(queries, keys.T), tl.dot(grad, values.T)
            total = tl.dot(d_scores(weights(scores, lse, visible, scale), d_weights, delta, DTYPE), keys, total)
    tl.store(dq + source[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], total * root, mask=live[:, None])
