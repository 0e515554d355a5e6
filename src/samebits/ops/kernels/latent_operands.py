"""What the kernels of token-sparse attention's backward pass and of the indexer's loss read, and how."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops import limits
from samebits.ops.backend import require
from samebits.ops.kernels.formats import read_plane
from samebits.ops.kernels.launch import chip, half_precision, member, power_of_2, strided


class Queries(NamedTuple):
    """One kernel argument."""

    q: tl.tensor
    q_rope: tl.tensor  # if `tail`
    d_out: tl.tensor  # if `valued`: entries are values too
    row_stride: tl.constexpr
    head_stride: tl.constexpr
    rope_row_stride: tl.constexpr
    rope_head_stride: tl.constexpr
    heads: tl.constexpr
    group: tl.constexpr  # heads, padded
    width: tl.constexpr
    tail: tl.constexpr
    padded: tl.constexpr  # the tail
    valued: tl.constexpr

    def slices(self, columns: int) -> int:
        """How many programs share a row, of which the tail has its own."""
        return int(self.width.value // columns + (self.tail.value > 0))


class Factors(NamedTuple):
    """`[rows, length, Queries.group]`. A place past its query's count is not written."""

    d_scores: tl.tensor
    weights: tl.tensor  # if `Queries.valued`
    length: tl.tensor


def queries_of(q: Tensor, q_rope: Tensor | None = None, d_out: Tensor | None = None) -> Queries:
    """`d_out` is contiguous."""
    limits.check_latent(q.shape[2], None)
    require(q.shape[1] <= 128, "on a GPU, token-sparse gradients take at most 128 heads")
    q, q_rope = half_precision(q, strided), None if q_rope is None else half_precision(q_rope, strided)
    (_, heads, width), tail = q.shape, 0 if q_rope is None else q_rope.shape[2]
    strides = *q.stride()[:2], *((0, 0) if q_rope is None else q_rope.stride()[:2])
    sizes = heads, max(16, power_of_2(heads)), width, tail, max(16, power_of_2(tail)), d_out is not None
    return Queries(q, member(q_rope), member(d_out), *map(tl.constexpr, (*strides, *sizes)))


def fused(queries: Queries) -> bool:
    """Whether Hopper's kernel does both stages. Its partials are `shuffled`."""
    shapes = queries.heads.value == 64 and queries.width.value == 512 and queries.tail.value in (0, 64)
    return chip().wgmma and queries.valued.value and shapes


@triton.jit
def head_rows(
    of: Queries, row: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr, TAIL: tl.constexpr, VALUE: tl.constexpr
) -> tl.tensor:
    """`[heads, COLUMNS]` of one query's `q`, or of its `q_rope`, or of its `d_out`."""
    heads, row = tl.arange(0, of.group), tl.cast(row, tl.int64)
    live = None if of.heads == of.group else heads < of.heads
    if TAIL:
        return read_plane(of.q_rope + row * of.rope_row_stride, heads, live, of.rope_head_stride, of.tail, COLUMNS)
    elif VALUE:
        return read_plane(of.d_out + row * (of.heads * of.width) + column, heads, live, of.width, COLUMNS, COLUMNS)
    else:
        return read_plane(of.q + row * of.row_stride + column, heads, live, of.head_stride, COLUMNS, COLUMNS)


@triton.jit
def place_rows(
    of: Factors, local: tl.tensor, places: tl.tensor, live: tl.tensor, GROUP: tl.constexpr, VALUE: tl.constexpr
) -> tl.tensor:
    """`[places, heads]` of one query's `d_scores`, or of its weights."""
    return read_plane(
        (of.weights if VALUE else of.d_scores) + local * of.length * GROUP, places, live, GROUP, GROUP, GROUP
    )


@triton.jit
def place_tile(
    listed: tl.tensor, counts: tl.tensor, length: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The program's row in the chunk, its first place, its slots, and the row's count."""
    tiles = tl.cdiv(length, KEYS)
    local, index = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * KEYS
    places = index + tl.arange(0, KEYS)
    return local, index, tl.load(listed + local * length + places, places < length, -1), tl.load(counts + local)


@triton.jit
def products(of: Queries, row: tl.tensor, cache: tl.tensor, slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`[entries, heads]`: their products with one query, and with its `d_out` if it has one, in the same pass."""
    STRIDE: tl.constexpr = of.width + of.tail
    STEP: tl.constexpr = min(64, of.width)
    scores = tl.zeros((slots.shape[0], of.group), tl.float32)
    d_weights = scores
    for column in range(0, of.width, STEP):
        entries = read_plane(cache + column, slots, slots >= 0, STRIDE, STEP, STEP)
        scores = tl.dot(entries, head_rows(of, row, column, STEP, False, False).T, scores)
        if of.valued:
            d_weights = tl.dot(entries, head_rows(of, row, column, STEP, False, True).T, d_weights)
    if of.tail > 0:
        left = read_plane(cache + of.width, slots, slots >= 0, STRIDE, of.tail, of.padded)
        scores = tl.dot(left, head_rows(of, row, 0, of.padded, True, False).T, scores)
    return scores, d_weights
