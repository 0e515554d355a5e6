"""Grouped experts.

A *pair* is one slot of one row. A tile holds pairs of one expert. The gated result is stored tile by tile, and the
experts' outputs pair by pair.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.launch import Source, aligned, begin, cdiv, half_precision, launch, program
from samebits.ops.kernels.product import Tiles, multiply, place, write
from samebits.ops.matmul import Gate

# By the most pairs for each expert, on average, that they suit.
TILINGS = {
    8: Tiles(16, 64, 128, 4, 4),
    20: Tiles(32, 128, 128, 4, 3, True),
    52: Tiles(64, 128, 64, 4, 4, True),
    math.inf: Tiles(128, 256, 64, 8, 4, True),
}


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate: Gate,
    weigh_first: bool,
    tiles: Tiles | None = None,
) -> Tensor:
    x, ids, weights = half_precision(x), aligned(ids), aligned(weights)
    (rows, slots), pairs, hidden = ids.shape, ids.numel(), x.shape[1]
    tiles = (tiles or next(each for most, each in TILINGS.items() if pairs <= most * len(down))).fitted()
    if rows <= tiles.m == 16:
        # Every expert's rows fit one tile, which finds them itself.
        count, work = pairs, None
    else:
        count = pairs // tiles.m + min(len(down), pairs)
        work = ids.new_empty(count, 2 + tiles.m)
        scan = 512 if pairs <= 1024 else 4096
        launch(_plan, (len(down),), ids, work, pairs, count, BM=tiles.m, SCAN=scan, warps=scan // 512)

    gated, outputs = x.new_empty(count * tiles.m, down.shape[2]), x.new_empty(pairs, hidden)
    for source, weight, target, activation in [
        (x, gate_up, gated, gate),
        (tiles.input(gated[:, None]), down, outputs, None),
    ]:
        launch(
            _grouped,
            (count * cdiv(target.shape[1], tiles.columns(activation)),),
            *(source, tiles.weight(half_precision(weight), activation), target, ids, work),
            weights if weigh_first and activation else None,
            *(rows, count, target.shape[1], weight.shape[2]),
            SLOTS=slots,
            **tiles.options(weight.shape[2], activation),
        )
    out = torch.empty_like(x)
    launch(
        _combine,
        (rows, cdiv(hidden, 1024)),
        outputs,
        None if weigh_first else weights,
        out,
        hidden,
        SLOTS=slots,
        BLOCK=1024,
    )
    return out


@triton.jit
def _first_tile(expert: tl.tensor, pairs_before: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """Leaves room for a partly filled tile of every earlier expert that can have one, so needs no prefix sum."""
    return pairs_before // BM + tl.minimum(expert, pairs_before)


@triton.jit(do_not_specialize=["pairs", "tiles"])
def _plan(
    ids: tl.tensor, work: tl.tensor, pairs: tl.tensor, tiles: tl.tensor, BM: tl.constexpr, SCAN: tl.constexpr
) -> None:
    """One program for each expert lists its tiles in `work`: the expert, a count, then that many pairs, in order."""
    begin()
    expert = tl.program_id(0)
    lanes = tl.arange(0, SCAN)
    lower = tl.zeros((SCAN,), tl.int32)
    for first in range(0, pairs, SCAN):
        lower += tl.load(ids + first + lanes, mask=first + lanes < pairs, other=expert) < expert
    before = tl.sum(lower)
    start = _first_tile(expert, before, BM)
    found = 0
    for first in range(0, pairs, SCAN):
        mine = (tl.load(ids + first + lanes, mask=first + lanes < pairs, other=-1) == expert).to(tl.int32)
        rank = found + tl.cumsum(mine, 0) - 1
        tl.store(work + (start + rank // BM) * (2 + BM) + 2 + rank % BM, first + lanes, mask=mine != 0)
        found += tl.sum(mine)
    stop = tl.where(expert == tl.num_programs(0) - 1, tiles, _first_tile(expert + 1, before + found, BM))
    for first in range(start, stop, 128):
        tile = first + tl.arange(0, 128)
        tl.store(work + tile * (2 + BM), expert, mask=tile < stop)
        tl.store(work + tile * (2 + BM) + 1, tl.minimum(found - (tile - start) * BM, BM), mask=tile < stop)


@triton.jit(do_not_specialize=["rows", "tiles"])
def _grouped(
    x: "Source",
    w: "Source",
    out: tl.tensor,
    ids: tl.tensor,
    work: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    SLOTS: tl.constexpr,
    GATE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    RAGGED_K: tl.constexpr,
) -> None:
    begin()
    COLUMNS: tl.constexpr = BN if GATE is None else BN // 2
    tile, n = place(tl.program_id(0), tiles, tl.cdiv(N, COLUMNS))
    lanes = tl.arange(0, BM)
    if work is None:
        # There is a tile for each pair. The first pair of an expert does the work of all its pairs.
        expert = tl.load(ids + tile)
        pairs = tl.full((BM,), -1, tl.int32)
        for slot in tl.static_range(SLOTS):
            pair = lanes * SLOTS + slot
            pairs = tl.where(tl.load(ids + pair, mask=lanes < rows, other=-1) == expert, pair, pairs)
        idle = tl.min(tl.where(pairs < 0, tile, pairs)) != tile
    else:
        entry = work + tile * (2 + BM)
        expert, count = tl.load(entry), tl.load(entry + 1)
        pairs = tl.load(entry + 2 + lanes, mask=lanes < count, other=-1)
        idle = count <= 0
    if idle:
        return
    own, live, column = tile * BM + lanes, pairs >= 0, n * COLUMNS
    offsets = (own if GATE is None else pairs // SLOTS).to(tl.int64) * K
    y = multiply(
        x, (tile * BM, 0), offsets, live, w, expert, column, N, K, None, out.dtype.element_ty, GATE, BN, BK, RAGGED_K
    )
    if weights is not None:
        y *= tl.load(weights + pairs, mask=live, other=0.0)[:, None]
    write(out, pairs if GATE is None else own, live, column, N, y)


@triton.jit
def _combine(
    outputs: tl.tensor, weights: tl.tensor, out: tl.tensor, N: tl.tensor, SLOTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    begin()
    row = program(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = row * SLOTS + slot
        output = tl.load(outputs + pair * N + columns, mask=columns < N).to(tl.float32)
        total += output if weights is None else output * tl.load(weights + pair)
    tl.store(out + row * N + columns, total, mask=columns < N)
