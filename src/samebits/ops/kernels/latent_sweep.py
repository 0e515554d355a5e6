"""Terms of a cache's gradient, key by key: a product over a unit's (query, head) rows for each tile of entries."""

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.entries import Keys
from samebits.ops.kernels import latent_plan
from samebits.ops.kernels.latent_operands import Factors, Queries, head_rows, place_rows
from samebits.ops.kernels.latent_plan import Chunk
from samebits.ops.kernels.launch import begin, chip, launch, program

TILE = tl.constexpr(latent_plan.TILE)


def sweep(
    keys: Keys,
    chunk: Chunk,
    first: int,
    tiles: Tensor,
    queries: Queries,
    factors: Factors,
    found: Tensor | None,
    terms: Tensor,
) -> None:
    """These keys' places start at `first`. With picks, `found [rows, entries]` is each entry's among them, or -1."""
    group, few = queries.group.value, keys.window is not None or chunk.entries <= latent_plan.TILE
    columns = min(queries.width.value, 128 if few else 256, (16384 if chip().shared > 200_000 else 8192) // group)
    buffers = max(1, min(4 if few else 3, chip().shared // ((latent_plan.TILE + columns) * group * 2)))
    launch(
        _sweep,
        (len(tiles) * queries.slices(columns),),
        *(queries, factors, found, tiles, terms, chunk.rows.start, 0 if found is None else found.shape[1]),
        FIRST=first,
        EVERY=keys.every,
        WINDOW=keys.window or 0,
        COLUMNS=columns,
        warps=8,
        stages=buffers if found is None else 2 * buffers - 1,
    )


@triton.jit(do_not_specialize=["low"])
def _sweep(
    queries: Queries,
    factors: Factors,
    found: tl.tensor,
    tiles: tl.tensor,
    terms: tl.tensor,
    low: tl.tensor,
    stride: tl.tensor,
    FIRST: tl.constexpr,
    EVERY: tl.constexpr,
    WINDOW: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    begin()
    SLICES: tl.constexpr = queries.width // COLUMNS + (queries.tail > 0)
    block, column = program(0) // SLICES, tl.program_id(0) % SLICES * COLUMNS
    tile = tiles + block * 8
    row, position, entry, end = tl.load(tile), tl.load(tile + 2), tl.load(tile + 4) // TILE * TILE, tl.load(tile + 5)
    shift, entries = position + 1 - row, entry + tl.arange(0, TILE)
    start, stop = tl.maximum(row, (entry + 1) * EVERY - shift), tl.load(tile + 1)
    if WINDOW > 0:
        stop = tl.minimum(stop, (entry + TILE + WINDOW) * EVERY - shift)
    terms += (block * TILE + tl.arange(0, TILE))[:, None] * (queries.width + queries.tail) + column
    for TAIL in tl.static_range(2 if queries.tail > 0 else 1):
        if (column == queries.width) == (TAIL == 1):
            total = tl.zeros((TILE, queries.padded if TAIL else COLUMNS), tl.float32)
            for VALUE in tl.static_range(2 if queries.valued and not TAIL else 1):
                for query in range(start, stop):
                    seen, local = (query + shift) // EVERY, tl.cast(query - low, tl.int64)
                    if found is not None:
                        index = tl.load(found + local * stride + entries, mask=entries < end, other=-1)
                    else:
                        index = tl.where(entries < seen, entries - (tl.maximum(seen - WINDOW, 0) if WINDOW else 0), -1)
                    left = place_rows(factors, local, FIRST + index, index >= 0, queries.group, VALUE)
                    total = tl.dot(left, head_rows(queries, query, column, total.shape[1], TAIL, VALUE), total)
            columns = tl.arange(0, total.shape[1])[None, :]
            tl.store(
                terms + columns, total, mask=(entries < end)[:, None] & (columns < (queries.tail if TAIL else COLUMNS))
            )
