"""Token-sparse attention in two stages, each split by its outputs: scores by keys, then the result by channels.

One query then fills many cores, with no sum split. A row is read in *pieces* of channels that share a scale.
"""

import triton
import triton.language as tl

from samebits.ops.kernels.formats import Stored, as_operand, read_body, read_plane, scale_values
from samebits.ops.kernels.launch import begin, program
from samebits.ops.kernels.partials import add_mass, empty, finish, weigh, with_sink


@triton.jit
def _body(
    cache: Stored,
    second: Stored,
    first: tl.tensor,
    rows: tl.tensor,
    channel: tl.tensor,
    PIECE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    values = read_plane(tl.where(first, cache.data, second.data) + channel, rows, rows >= 0, cache.stride, PIECE, PIECE)
    if cache.group > 0:
        scales = tl.where(first, cache.scales, second.scales) + channel // cache.group
        scale = read_plane(scales, rows, rows >= 0, cache.body // cache.group, 1, 1)
        values = as_operand(values.to(tl.float32) * scale_values(scale), DTYPE)
    return values


@triton.jit
def _tail(
    cache: Stored,
    second: Stored,
    first: tl.tensor,
    rows: tl.tensor,
    channel: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    plane = tl.where(first, cache.plain, second.plain) + channel
    return read_plane(plane, rows, rows >= 0, cache.plain_stride, WIDTH, PADDED)


@triton.jit(do_not_specialize=["low"])
def score(
    q: tl.tensor,
    q_tail: tl.tensor,
    cache: Stored,
    second: Stored,
    listed: tl.tensor,
    counts: tl.tensor,
    scores: tl.tensor,
    low: tl.tensor,
    length: tl.tensor,
    STRIDES: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    begin()
    GROUPS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    local, index = program(0) // GROUPS, tl.program_id(1) * KEYS
    heads, places = tl.program_id(0) % GROUPS * ROWS + tl.arange(0, ROWS), index + tl.arange(0, KEYS)
    rows = tl.load(listed + local * length + places)
    if index >= tl.load(counts + local):
        return
    total = tl.zeros((ROWS, KEYS), tl.float32)
    for channel in range(0, cache.body, PIECE):
        queries = read_plane(q + (low + local) * STRIDES[0] + channel, heads, heads < HEADS, STRIDES[1], PIECE, PIECE)
        total = tl.dot(queries, _body(cache, second, index < WINDOW, rows, channel, PIECE, queries.dtype).T, total)
    if q_tail is not None:
        tails = read_plane(q_tail + (low + local) * STRIDES[2], heads, heads < HEADS, STRIDES[3], cache.tail, TAIL)
        total = tl.dot(tails, _tail(cache, second, index < WINDOW, rows, 0, cache.tail, TAIL).T, total)
    targets = scores + (local * HEADS + heads)[:, None] * length + places[None, :]
    tl.store(targets, tl.where(rows[None, :] >= 0, total, -float("inf")), mask=heads[:, None] < HEADS)


@triton.jit
def mix(
    scores: tl.tensor,
    cache: Stored,
    second: Stored,
    listed: tl.tensor,
    counts: tl.tensor,
    sink: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    begin()
    GROUPS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    DTYPE: tl.constexpr = partials.dtype.element_ty
    tile, channel = program(0) // (WIDTH // PIECE), tl.program_id(0) % (WIDTH // PIECE) * PIECE
    local, part, heads = tile // GROUPS, tl.program_id(1), tile % GROUPS * ROWS + tl.arange(0, ROWS)
    live, target, start = heads < HEADS, (local * tl.num_programs(1) + part) * HEADS + heads, part * SEGMENT
    end = tl.minimum(start + SEGMENT, tl.load(counts + local))
    if start >= end:
        if sums is not None:
            tl.store(sums + target, -float("inf"), mask=live)
        return
    top, mass, out = empty(ROWS, PIECE)
    if sink is not None:
        top, share = with_sink(
            top, tl.load(sink + heads, mask=heads < tl.where(part == 0, HEADS, 0), other=-float("inf"))
        )
        mass += share
    places = listed + local * length + tl.arange(0, KEYS)
    for in_tail in tl.static_range(2 if cache.body < WIDTH else 1):
        if (channel >= cache.body) == (in_tail == 1):
            for index in range(start, end, KEYS):
                rows = tl.load(places + index)
                if in_tail:
                    values = _tail(cache, second, index < WINDOW, rows, channel - cache.body, PIECE, PIECE)
                else:
                    values = _body(cache, second, index < WINDOW, rows, channel, PIECE, DTYPE)
                some = read_plane(scores + local * HEADS * length + index, heads, live, length, KEYS, KEYS)
                top, p, fade = weigh(top, some, None, scale, DTYPE)
                mass, out = add_mass(p, mass * fade), tl.dot(p, values, out * fade)
    partial, log_sum = finish(top, mass, out, DTYPE)
    # A merge would turn -0 into +0.
    tl.store(partials + target[:, None] * WIDTH + channel + tl.arange(0, PIECE), partial + 0.0, mask=live[:, None])
    if sums is not None:
        tl.store(sums + target, log_sum, mask=heads < tl.where(channel == 0, HEADS, 0))


@triton.jit(do_not_specialize=["pages"])
def unpack(
    cache: Stored,
    out: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    pages: tl.tensor,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    PIECE: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """The first `pages` of each row of the table, one after another. With no table, the first `pages` rows."""
    begin()
    within = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    own = program(0) * PAGE + within
    if table is None:
        rows = tl.where(own < pages, own, -1)
    else:
        page = tl.load(table + program(0) // pages * stride + program(0) % pages)
        rows = tl.where(within < PAGE, page * PAGE + within, -1)
    targets, live = out + own[:, None] * (cache.body + cache.tail), rows[:, None] >= 0
    if cache.body & (cache.body - 1) == 0:
        tl.store(targets + tl.arange(0, cache.body), read_body(cache, rows, rows >= 0, out.dtype.element_ty), mask=live)
    else:
        for channel in tl.static_range(0, cache.body, PIECE):
            values = _body(cache, cache, True, rows, channel, PIECE, out.dtype.element_ty)
            tl.store(targets + channel + tl.arange(0, PIECE), values, mask=live)
    if cache.tail > 0:
        rest = tl.arange(0, TAIL)
        tl.store(
            targets + cache.body + rest,
            _tail(cache, cache, True, rows, 0, cache.tail, TAIL),
            mask=live & (rest < cache.tail),
        )
