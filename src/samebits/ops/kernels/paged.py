"""How kernels find their queries and keys through a `Paging`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.ops import limits
from samebits.ops.backend import require
from samebits.ops.formats import Rows
from samebits.ops.kernels.formats import Stored, read_body, stored
from samebits.ops.kernels.launch import Source, cdiv, chip, constant
from samebits.ops.paging import Paging


class Places(NamedTuple):
    """A `Paging` as one kernel argument."""

    positions: Tensor
    sequences: Tensor
    starts: Tensor
    table: Tensor
    pages: int
    page_size: tl.constexpr


def places(paging: Paging) -> Places:
    table = paging.table
    return Places(paging.positions, paging.sequences, paging.starts, table, table.stride(0), constant(paging.page_size))


def check_key_tile(paging: Paging, keys: int, width: int) -> None:
    limits.check_head(width)
    limits.check_block(keys)
    require(paging.page_size % keys == 0, f"on a GPU, page_size must be a multiple of {keys}")


def key_source(cache: Rows, keys: int) -> Stored | TensorDescriptor:
    """A cache as `key_tile` reads it fastest. Only `stored(cache)` can also be cut short."""
    if chip().hopper and isinstance(cache, Tensor):
        return TensorDescriptor.from_tensor(cache.flatten(0, 1), [keys, cache.shape[2]])
    return stored(cache)


def count_query_tiles(paging: Paging, rows: range, tokens: int) -> int:
    return len(paging.table) + (0 if paging.one_row_each else cdiv(len(rows), tokens) - 1)


@triton.jit
def query_tile(
    at: Places, tile: tl.tensor, sequences: tl.tensor, low: tl.tensor, high: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence, first row and end of a tile among the rows from `low` to `high`. It may be empty.

    A tile starts with each sequence, and at every `TOKENS`-th row, so no work list is needed.
    """
    if tile < sequences:
        sequence = tile
        first = tl.maximum(tl.load(at.starts + sequence), low)
    else:
        cut = low + (tile - sequences + 1) * TOKENS
        sequence = tl.load(at.sequences + cut)
        first = tl.where(tl.load(at.starts + sequence) == cut, high, cut)
    next_cut = low + ((first - low) // TOKENS + 1) * TOKENS
    return sequence, first, tl.minimum(tl.minimum(tl.load(at.starts + sequence + 1), high), next_cut)


@triton.jit
def slot_of(at: Places, sequence: tl.tensor, position: tl.tensor) -> tl.tensor:
    page = tl.load(at.table + sequence.to(tl.int64) * at.pages + position // at.page_size)
    return page * at.page_size + position % at.page_size


@triton.jit
def key_tile(
    cache: "Source",
    row: tl.tensor,
    count: tl.tensor,
    KEYS: tl.constexpr,
    DTYPE: tl.constexpr,
    ONCE: tl.constexpr = False,
) -> tl.tensor:
    """`KEYS` rows of a cache whose heads are laid end to end. If `count` is given, rows past it read as zero."""
    if isinstance(cache, tl.tensor_descriptor):
        return cache.load([row, 0])
    else:
        keys = tl.arange(0, KEYS)
        return read_body(cache, row.to(tl.int64) + keys, None if count is None else keys < count, DTYPE, ONCE)


@triton.jit
def prefetch_keys(
    cache: tl.tensor,
    slots: tl.tensor,
    at: Places,
    row: tl.tensor,
    key: tl.tensor,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Ask a tile of a decoding row's keys into L2, while the kernel before this one still runs and leaves memory idle.

    What that kernel has yet to write can only make this useless. Nothing is left in L1, where it could go stale.
    """
    page = tl.load(at.table + row.to(tl.int64) * at.pages + key // at.page_size, cache_modifier=".cg")
    slot = page.to(tl.int64) * at.page_size + key % at.page_size
    if (key <= tl.load(at.positions + row, cache_modifier=".cg")) & (slot >= 0) & (slot + KEYS <= slots):
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [
                cache + slot * WIDTH,
                tl.full((), KEYS * WIDTH * cache.dtype.element_ty.primitive_bitwidth // 8, tl.int32),
            ],
            tl.int32,
            is_pure=False,
            pack=1,
        )
