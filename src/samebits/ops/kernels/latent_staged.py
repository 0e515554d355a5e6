"""Token-sparse attention in two stages, each split by its outputs: scores by keys, then the result by channels.

One query then fills many cores, with no sum split. A row is read in *pieces* of channels that share a scale.
"""

import triton
import triton.language as tl

from samebits.ops.kernels.formats import Stored, as_operand, read_body, read_plane, scale_values
from samebits.ops.kernels.latent_lists import listed_rows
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
    """Zeros past the body's end, which only a piece as wide as the whole may cross."""
    INSIDE: tl.constexpr = min(PIECE, cache.body)
    values = read_plane(tl.where(first, cache.data, second.data) + channel, rows, rows >= 0, cache.stride, INSIDE, PIECE)
    if cache.group > 0:
        GROUPS: tl.constexpr = max(1, PIECE // cache.group)
        scales = tl.where(first, cache.scales, second.scales) + channel // cache.group
        scale = read_plane(scales, rows, rows >= 0, cache.body // cache.group, max(1, INSIDE // cache.group), GROUPS)
        spread = scale_values(scale)[:, :, None].broadcast_to(rows.shape[0], GROUPS, PIECE // GROUPS)
        values = as_operand(values.to(tl.float32) * spread.reshape(values.shape), DTYPE)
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
    sources: tl.tuple,
    listed: tl.tensor,
    counts: tl.tensor,
    scores: tl.tensor,
    copies: tl.tensor,
    low: tl.tensor,
    length: tl.tensor,
    STRIDES: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    TAIL: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    begin()
    GROUPS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    local, index = program(0) // GROUPS, tl.program_id(1) * KEYS
    heads, places = tl.program_id(0) % GROUPS * ROWS + tl.arange(0, ROWS), index + tl.arange(0, KEYS)
    rows, count = listed_rows(sources, low + local, places, WINDOW)
    leading = tl.program_id(0) % GROUPS == 0
    tl.store(listed + local * length + places, rows, mask=leading)
    tl.store(counts + local, count, mask=leading & (index == 0))
    if index // 64 * 64 >= count:
        return
    if q_tail is not None:
        tails = read_plane(q_tail + (low + local) * STRIDES[2], heads, heads < HEADS, STRIDES[3], cache.tail, TAIL)
        rest = _tail(cache, second, index < WINDOW, rows, 0, cache.tail, TAIL)
    total = tl.zeros((ROWS, KEYS), tl.float32)
    INSIDE: tl.constexpr = min(PIECE, cache.body)
    for channel in range(0, cache.body, PIECE):
        queries = read_plane(q + (low + local) * STRIDES[0] + channel, heads, heads < HEADS, STRIDES[1], INSIDE, PIECE)
        values = _body(cache, second, index < WINDOW, rows, channel, PIECE, queries.dtype)
        total = tl.dot(queries, values.T, total)
        if copies is not None:
            columns = tl.arange(0, PIECE)[None, :]
            tl.store(copies + (local * length + places)[:, None] * WIDTH + channel + columns, values, mask=leading & (columns < INSIDE))
    if q_tail is not None:
        total = tl.dot(tails, rest.T, total)
        if copies is not None and cache.body < WIDTH:
            tl.store(copies + (local * length + places)[:, None] * WIDTH + cache.body + tl.arange(0, TAIL)[None, :], rest, mask=leading)
    targets = scores + (local * HEADS + heads)[:, None] * length + places[None, :]
    tl.store(targets, tl.where(rows[None, :] >= 0, total, -float("inf")), mask=heads[:, None] < HEADS)


@triton.jit
def _start(sink: tl.tensor, heads: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The maximum and the denominator before any key."""
    top, mass, _ = empty(heads.shape[0], 1)
    if sink is not None:
        live = heads < tl.where(tl.program_id(1) == 0, HEADS, 0)
        top, share = with_sink(top, tl.load(sink + heads, mask=live, other=-float("inf")))
        mass += share
    return top, mass


@triton.jit
def weigh_all(
    scores: tl.tensor,
    counts: tl.tensor,
    sink: tl.tensor,
    weights: tl.tensor,
    tops: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    SEGMENT: tl.constexpr,
    HEADS: tl.constexpr,
    TILES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One head's steps of the online softmax, all at once: the maximum before a tile has no order."""
    begin()
    local, head, steps = program(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, TILES)
    tiles = tl.program_id(1) * (SEGMENT // KEYS) + steps
    places = program(0) * length + tiles[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
    some = tl.load(scores + places, mask=tiles[:, None] * KEYS < length)
    live, first = tiles * KEYS < tl.load(counts + local), _start(sink, head + tl.zeros_like(steps), HEADS)[0]
    earlier = tl.where(steps[None, :] < steps[:, None], (tl.max(some, 1) * scale)[None, :], -float("inf"))
    top, p, _ = weigh(tl.maximum(first, tl.max(earlier, 1)), some, None, scale, weights.dtype.element_ty)
    tl.store(weights + places, p, mask=live[:, None])
    tl.store(tops + (local * (length // KEYS) + tiles) * HEADS + head, top, mask=live)


@triton.jit
def mix(
    weights: tl.tensor,
    tops: tl.tensor,
    copies: tl.tensor,
    cache: Stored,
    second: Stored,
    listed: tl.tensor,
    counts: tl.tensor,
    sink: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    length: tl.tensor,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PIECE: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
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
    top, mass = _start(sink, heads, HEADS)
    out, keys = tl.zeros((ROWS, PIECE), tl.float32), tl.arange(0, KEYS)
    weights, tops = weights + local * HEADS * length, tops + local * (length // KEYS) * HEADS + heads
    for in_tail in tl.static_range(2 if cache.body < WIDTH and copies is None else 1):
        if copies is not None or (channel >= cache.body) == (in_tail == 1):
            for first in tl.range(start, end, UNROLL * KEYS, num_stages=STAGES):
                loaded = ()
                for i in tl.static_range(UNROLL):
                    index = first + i * KEYS
                    if copies is not None:
                        values = tl.load(copies + (local * length + index + keys)[:, None] * WIDTH + channel + tl.arange(0, PIECE)[None, :], mask=index < end, other=0.0)
                    else:
                        rows = tl.load(listed + local * length + index + keys, mask=index < end, other=0)
                        rows = tl.where(index < end, rows, -1)
                        if in_tail:
                            values = _tail(cache, second, index < WINDOW, rows, channel - cache.body, PIECE, PIECE)
                        else:
                            values = _body(cache, second, index < WINDOW, rows, channel, PIECE, DTYPE)
                    p = read_plane(weights + index, heads, live & (index < end), length, KEYS, KEYS)
                    loaded += (values, p, tl.load(tops + tl.minimum(index, end - 1) // KEYS * HEADS, mask=live, other=0.0))
                for i in tl.static_range(UNROLL):
                    fade, top = tl.exp2(top - loaded[3 * i + 2])[:, None], loaded[3 * i + 2]
                    mass, out = add_mass(loaded[3 * i + 1], mass * fade), tl.dot(loaded[3 * i + 1], loaded[3 * i], out * fade)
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
