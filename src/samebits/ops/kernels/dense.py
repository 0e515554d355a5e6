"""Dense and windowed attention. There is a partial for each `SEGMENT` positions, in prefill as in decode."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.formats import Rows
from samebits.ops.kernels import dense_hopper
from samebits.ops.kernels.formats import Stored, stored
from samebits.ops.kernels.launch import Source, begin, cdiv, chip, half_precision, launch, power_of_2
from samebits.ops.kernels.paged import (
    Places,
    check_key_tile,
    count_query_tiles,
    key_source,
    key_tile,
    places,
    query_tile,
    slot_of,
)
from samebits.ops.kernels.partials import LN_2, absorb, empty, finish, merge, score_scale, scratch
from samebits.ops.kernels.warps import descriptor
from samebits.ops.paging import Paging

SEGMENT = 2048


def keys_in_tile(width: int) -> int:
    """The online softmax rescales between tiles, so this sets bits, and follows only the chip and the model."""
    return min(128, (16384 if chip().shared > 200_000 else 4096) // width)


def attention(q: Tensor, k: Rows, v: Rows, paging: Paging, window: int | None, lse: Tensor | None) -> Tensor:
    q = half_precision(q)
    group, width = q.shape[1] // len(k), q.shape[2]
    keys = keys_in_tile(width)
    check_key_tile(paging, keys, width)
    # A tile's rows are (token, head) pairs.
    height = max(16 if paging.one_row_each else min(128, 16384 // width), power_of_2(group))
    parts = cdiv(paging.longest, SEGMENT)
    if window is not None:
        parts = min(parts, cdiv(window + height, SEGMENT) + 1)
    fits = window is None and width in (64, 128) and group <= 64 and isinstance(k, Tensor) and isinstance(v, Tensor)
    out = torch.empty_like(q)
    # Merging a single partial changes no bit, so it can be written straight to the output.
    partials, sums = scratch(q, parts) if parts > 1 else (out, lse)
    for low in range(0, len(q), max(1, len(partials))):
        rows = range(low, min(low + len(partials), len(q)))
        programs = count_query_tiles(paging, rows, height // group) * len(k)
        # Where there are programs to spare, each takes several parts and loads its queries once.
        share = 4 if programs > 4 * chip().cores and not paging.one_row_each else 1
        grid, shapes = (programs, cdiv(parts, share)), {"SEGMENT": SEGMENT, "HEADS": len(k), "GROUP": group}
        rest = stored(v), partials, sums, places(paging), len(paging.table), rows.start, rows.stop, parts, share
        if chip().wgmma and fits and not paging.one_row_each:
            sources = (descriptor(stored(each).data.flatten(0, 1), keys, width) for each in (k, v))
            launch(dense_hopper.attend, grid, q, *sources, *rest, k.shape[1], score_scale(width), **shapes)
        else:
            launch(
                _attend,
                grid,
                *(q, key_source(k, keys), key_source(v, keys), *rest, k.shape[1], score_scale(width)),
                WINDOW=window,
                **shapes,
                WIDTH=width,
                ROWS=height,
                KEYS=keys,
                warps=max(4, height // 16),
                stages=3 if isinstance(k, Tensor) else 2,
            )
        if sums is not None and parts > 1:
            some = slice(rows.start, rows.stop)
            merge(partials, sums, out[some], group, None if lse is None else lse[some])
    if lse is not None:
        lse.mul_(LN_2)
    return out


@triton.jit(do_not_specialize=["sequences", "low", "high", "parts", "share"])
def _attend(
    q: tl.tensor,
    k: "Source",
    v: "Source",
    v_pointer: Stored,
    partials: tl.tensor,
    sums: tl.tensor,
    at: Places,
    sequences: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    parts: tl.tensor,
    share: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    begin()
    head = tl.program_id(0) % HEADS
    # Late tiles have the most keys, so they go first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS
    sequence, first, stop = query_tile(at, tile, sequences, low, high, ROWS // GROUP)
    if first >= stop:
        return
    lanes, channels = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    rows = first + lanes // GROUP
    live = rows < stop
    earliest = tl.load(at.positions + first)
    latest = earliest + stop - first - 1
    positions = tl.minimum(earliest + lanes // GROUP, latest)[:, None]
    targets = ((rows - low) * HEADS + head) * parts * GROUP + lanes % GROUP

    # Parts count from the segment of the oldest key. Those from `used` on are empty.
    oldest = 0 if WINDOW is None else tl.maximum(earliest - WINDOW + 1, 0) // KEYS * KEYS
    first_part = tl.program_id(1) * share
    last_part, used = tl.minimum(first_part + share, parts), latest // SEGMENT + 1 - oldest // SEGMENT
    if sums is not None:
        for part in range(tl.maximum(first_part, used), last_part):
            tl.store(sums + targets + part * GROUP, -float("inf"), mask=live)
    if first_part >= used:
        return

    source = (rows.to(tl.int64) * HEADS + head) * GROUP + lanes % GROUP
    queries = tl.load(q + source[:, None] * WIDTH + channels, mask=live[:, None], other=0.0)
    for part in range(first_part, tl.minimum(last_part, used)):
        # Keys from `start` to `end` are read. No row comes before those up to `diagonal`.
        segment = (oldest // SEGMENT + part) * SEGMENT
        start, end = tl.maximum(segment, oldest), tl.minimum(segment + SEGMENT, latest + 1)
        diagonal = tl.maximum(tl.minimum(end, (earliest + 1) // KEYS * KEYS), start)
        state = empty(ROWS, WIDTH)
        for tail in tl.static_range(2):
            begin_at, end_at = diagonal if tail else start, end if tail else diagonal
            ahead = slot_of(at, sequence, tl.minimum(begin_at, latest))
            for key in tl.range(begin_at, end_at, KEYS, num_stages=1 if tail else None):
                row = head * slots + ahead
                ahead = slot_of(at, sequence, tl.minimum(key + KEYS, latest))
                # Values past the end may be NaN, which a weight of zero would not hide.
                values = key_tile(v_pointer if tail else v, row, end - key if tail else None, KEYS, queries.dtype)
                keys = key_tile(k, row, None, KEYS, queries.dtype)
                distance = positions - (key + tl.arange(0, KEYS))[None, :]
                visible = (
                    (distance >= 0) & (distance < WINDOW) if WINDOW is not None else distance >= 0 if tail else None
                )
                state = absorb(state, queries, keys, values, visible, scale, False)
        partial, log_sum = finish(state[0], state[1], state[2], q.dtype.element_ty)
        target = (targets + part * GROUP).to(tl.int64)
        # A merge would turn -0 into +0.
        tl.store(partials + target[:, None] * WIDTH + channels, partial + 0.0, mask=live[:, None])
        if sums is not None:
            tl.store(sums + target, log_sum, mask=live)
