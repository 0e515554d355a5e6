"""Reading token-sparse attention's rows in *pieces* of channels that share a scale, from the first or second cache."""

import triton
import triton.language as tl

from samebits.ops.kernels.formats import Stored, as_operand, read_body, read_plane, scale_values
from samebits.ops.kernels.launch import begin, program


@triton.jit
def body_piece(
    cache: Stored,
    second: Stored,
    first: tl.tensor,
    rows: tl.tensor,
    channel: tl.tensor,
    PIECE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """A piece may also be the whole body, padded with zeros."""
    INSIDE: tl.constexpr = min(PIECE, cache.body)
    data = tl.where(first, cache.data, second.data) + channel
    values = read_plane(data, rows, rows >= 0, cache.stride, INSIDE, PIECE)
    if cache.group > 0:
        GROUPS: tl.constexpr = max(1, PIECE // cache.group)
        scales = tl.where(first, cache.scales, second.scales) + channel // cache.group
        scale = read_plane(scales, rows, rows >= 0, cache.body // cache.group, max(1, INSIDE // cache.group), GROUPS)
        spread = scale_values(scale)[:, :, None].broadcast_to(rows.shape[0], GROUPS, PIECE // GROUPS)
        values = as_operand(values.to(tl.float32) * spread.reshape(values.shape), DTYPE)
    return values


@triton.jit
def tail_piece(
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
            values = body_piece(cache, cache, True, rows, channel, PIECE, out.dtype.element_ty)
            tl.store(targets + channel + tl.arange(0, PIECE), values, mask=live)
    if cache.tail > 0:
        rest = tl.arange(0, TAIL)
        tl.store(
            targets + cache.body + rest,
            tail_piece(cache, cache, True, rows, 0, cache.tail, TAIL),
            mask=live & (rest < cache.tail),
        )
