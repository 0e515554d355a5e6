"""Token-sparse attention in stages, each split by its outputs: scores by keys, weights by heads, sums by channels.

One query then fills many cores, with no sum split.
"""

import triton
import triton.language as tl

from samebits.ops.kernels.formats import Stored, read_plane
from samebits.ops.kernels.latent_lists import listed_rows
from samebits.ops.kernels.latent_rows import body_piece, tail_piece
from samebits.ops.kernels.launch import begin, program
from samebits.ops.kernels.partials import add_mass, empty, finish, weigh, with_sink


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
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PLACES: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """It also makes the lists, and if wanted `copies` of the values: unpacked, and in the lists' order."""
    begin()
    GROUPS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    INSIDE: tl.constexpr = min(PIECE, cache.body)
    local, index = program(0) // GROUPS, tl.program_id(1) * PLACES
    heads, places = tl.program_id(0) % GROUPS * ROWS + tl.arange(0, ROWS), index + tl.arange(0, PLACES)
    rows, count = listed_rows(sources, low + local, places, WINDOW)
    leading = tl.program_id(0) % GROUPS == 0
    tl.store(listed + local * length + places, rows, mask=leading)
    tl.store(counts + local, count, mask=leading & (index == 0))
    if index // KEYS * KEYS >= count:
        return
    total, own = tl.zeros((ROWS, PLACES), tl.float32), (local * length + places)[:, None] * WIDTH
    if q_tail is not None:
        tails = read_plane(q_tail + (low + local) * STRIDES[2], heads, heads < HEADS, STRIDES[3], cache.tail, TAIL)
        rest = tail_piece(cache, second, index < WINDOW, rows, 0, cache.tail, TAIL)
    for channel in range(0, cache.body, PIECE):
        queries = read_plane(q + (low + local) * STRIDES[0] + channel, heads, heads < HEADS, STRIDES[1], INSIDE, PIECE)
        values = body_piece(cache, second, index < WINDOW, rows, channel, PIECE, queries.dtype)
        total = tl.dot(queries, values.T, total)
        if copies is not None:
            within = tl.arange(0, PIECE)[None, :]
            tl.store(copies + own + channel + within, values, mask=leading & (within < INSIDE))
    if q_tail is not None:
        total = tl.dot(tails, rest.T, total)
        if copies is not None and cache.body < WIDTH:
            columns = tl.arange(0, TAIL)[None, :]
            tl.store(copies + own + cache.body + columns, rest, mask=leading & (columns < cache.tail))
    targets = scores + (local * HEADS + heads)[:, None] * length + places[None, :]
    tl.store(targets, tl.where(rows[None, :] >= 0, total, -float("inf")), mask=heads[:, None] < HEADS)


@triton.jit
def _start(sink: tl.tensor, heads: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A part's maximum and denominator before any key."""
    top, mass, _ = empty(heads.shape[0], 1)
    if sink is not None:
        live = heads < tl.where(tl.program_id(1) == 0, HEADS, 0)
        top, share = with_sink(top, tl.load(sink + heads, mask=live, other=-float("inf")))
        mass += share
    return top, mass


@triton.jit
def weigh_part(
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
    """All of one head's steps of the online softmax at once, as the maximum before a tile has no order."""
    begin()
    local, head, steps = program(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, TILES)
    tiles = tl.program_id(1) * (SEGMENT // KEYS) + steps
    places = program(0) * length + tiles[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
    some = tl.load(scores + places, mask=tiles[:, None] * KEYS < length, other=0.0)
    live, first = tiles * KEYS < tl.load(counts + local), _start(sink, head + steps * 0, HEADS)[0]
    earlier = tl.where(steps[None, :] < steps[:, None], (tl.max(some, 1) * scale)[None, :], -float("inf"))
    top, p, _ = weigh(tl.maximum(first, tl.max(earlier, 1)), some, None, scale, weights.dtype.element_ty)
    tl.store(weights + places, p, mask=live[:, None])
    tl.store(tops + (local * (length // KEYS) + tiles) * HEADS + head, top, mask=live)


@triton.jit
def mix(
    weights: tl.tensor,
    tops: tl.tensor,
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
    """With no lists, `cache` holds the copies."""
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
    out, places = tl.zeros((ROWS, PIECE), tl.float32), local * length + tl.arange(0, KEYS)
    weights, tops = weights + local * HEADS * length, tops + local * (length // KEYS) * HEADS + heads
    for in_tail in tl.static_range(2 if cache.body < WIDTH else 1):
        if (channel >= cache.body) == (in_tail == 1):
            for first in tl.range(start, end, UNROLL * KEYS, num_stages=STAGES):
                loaded: tl.tuple = ()
                for step in tl.static_range(UNROLL):
                    # A step past the end has no weights, and changes nothing.
                    index, wanted = tl.minimum(first + step * KEYS, (end - 1) // KEYS * KEYS), first + step * KEYS < end
                    rows = places + index if listed is None else tl.load(listed + places + index)
                    if in_tail:
                        values = tail_piece(cache, second, index < WINDOW, rows, channel - cache.body, PIECE, PIECE)
                    else:
                        values = body_piece(cache, second, index < WINDOW, rows, channel, PIECE, DTYPE)
                    p = read_plane(weights + index, heads, live & wanted, length, KEYS, KEYS)
                    loaded += (p, values, tl.load(tops + index // KEYS * HEADS, mask=live, other=0.0))
                for step in tl.static_range(UNROLL):
                    p, fade, top = loaded[3 * step], tl.exp2(top - loaded[3 * step + 2])[:, None], loaded[3 * step + 2]
                    mass, out = add_mass(p, mass * fade), tl.dot(p, loaded[3 * step + 1], out * fade)
    partial, log_sum = finish(top, mass, out, DTYPE)
    # A merge would turn -0 into +0.
    tl.store(partials + target[:, None] * WIDTH + channel + tl.arange(0, PIECE), partial + 0.0, mask=live[:, None])
    if sums is not None:
        tl.store(sums + target, log_sum, mask=heads < tl.where(channel == 0, HEADS, 0))
