"""Grouped experts. A tile holds sorted pairs of one expert."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.activation import Gate
from samebits.ops.coded import Weight
from samebits.ops.grouped import Plan
from samebits.ops.kernels import tall
from samebits.ops.kernels.launch import Source, aligned, begin, cdiv, half_precision, launch, program
from samebits.ops.kernels.pairs import sort_pairs, tile_pairs
from samebits.ops.kernels.prefetch import Wanted, prefetch, wanted
from samebits.ops.kernels.product import multiply, place, write
from samebits.ops.kernels.scaled import Scales
from samebits.ops.kernels.tiles import Adapted, Tiles, adapted, coded_tiles, operands, shrink_tiles
from samebits.ops.lora import Lora
from samebits.ops.quantized import Quantized
from samebits.ops.rounding import Rounded

# By the most pairs for each expert, on average, that they suit.
TILINGS = {
    8: Tiles(16, 64, 128, 4, 4),
    20: Tiles(32, 128, 128, 4, 3, True),
    52: Tiles(64, 128, 64, 4, 4, True),
    math.inf: Tiles(128, 256, 64, 8, 4, True),
}


class Work(NamedTuple):
    tiles: Tiles
    listings: int
    # For each tile: its expert, that expert's pairs from here on, the first's sorted place, and those in earlier tiles.
    listed: Tensor | None


def plan(ids: Tensor, experts: int, needs_order: bool, tiles: Tiles | None = None) -> Plan:
    ids, pairs = aligned(ids), ids.numel()
    tiles = (tiles or next(each for most, each in TILINGS.items() if pairs <= most * experts)).fitted()
    if len(ids) <= tiles.m == 16 and not needs_order:
        # Every expert's rows fit one tile, which finds them itself.
        return Plan(ids, None, Work(tiles, pairs, None))
    count = pairs // tiles.m + min(experts, pairs)
    order, listed, scan = ids.new_empty(pairs), ids.new_empty(count, 4), 512 if pairs <= 1024 else 4096
    launch(sort_pairs, (experts,), ids, order, listed, pairs, count, BM=tiles.m, SCAN=scan, warps=scan // 512)
    return Plan(ids, order, Work(tiles, count, listed))


def shrink(x: Tensor, pairs: Plan, lora: Lora, spread: bool, transposed: bool) -> Tensor:
    out, tiles = x.new_empty(pairs.ids.numel(), lora.rank), shrink_tiles(pairs.work.tiles.m, lora.rank)
    operands = half_precision(x), None, None, None, adapted(lora, out), None
    _launch(operands, range(1 << 30), pairs, out, spread, transposed, None, tiles)
    return out


def _is_tall(pairs: Plan, scales: Scales) -> bool:
    """With nothing to decode, tall tiles are quicker only from about 100 pairs for each expert."""
    copied = scales.packed.value and not scales.widened.value
    return bool(pairs.work.tiles.m >= 128 and (not copied or pairs.ids.numel() >= 56 * pairs.work.listings))


def multiply_stack(
    x: Tensor,
    stack: Weight,
    first: int,
    pairs: Plan,
    out: Tensor,
    lora: Lora | None,
    shrunk: Tensor | None,
    spread: bool,
    transposed: bool,
    rounded: Rounded | None = None,
    gate: Gate | None = None,
    weights: Tensor | None = None,
) -> None:
    tiles = coded_tiles(pairs.work.tiles.m, stack, transposed) if isinstance(stack, Quantized) else pairs.work.tiles
    source, scales = operands(half_precision(x), stack, rounded)
    if isinstance(stack, Quantized) and scales and tall.takes(source, stack) and _is_tall(pairs, scales):
        tall.multiply(source, stack, scales, None, adapted(lora, shrunk), out, transposed, pairs, first, spread)
        return
    rest = (
        tiles.weight(stack, gate, transposed),
        scales,
        wanted(stack, len(pairs.ids)) if pairs.order is None else None,
        adapted(lora, shrunk),
        None if weights is None else aligned(weights),
    )
    _launch((source, *rest), range(first, first + len(stack)), pairs, out, spread, transposed, gate, tiles)


def _launch(
    operands: tuple[Any, ...],
    experts: range,
    pairs: Plan,
    out: Tensor,
    spread: bool,
    transposed: bool,
    gate: Gate | None,
    tiles: Tiles,
) -> None:
    (x, *rest), (rows, slots) = operands, pairs.ids.shape
    launch(
        _grouped,
        (pairs.work.listings * cdiv(out.shape[1], tiles.columns(gate)),),
        *(
            x if spread or pairs.order is None else tiles.input(x[:, None]),
            *rest,
            out,
            pairs.ids,
            pairs.order,
            pairs.work.listed,
        ),
        *(rows, pairs.work.listings, experts.start, experts.stop, out.shape[1], x.shape[1]),
        SLOTS=slots,
        SPREAD=spread,
        **tiles.options(x.shape[1], gate, transposed),
    )


def combine(outputs: Tensor, slots: int, weights: Tensor | None) -> Tensor:
    out, weights = (
        outputs.new_empty(len(outputs) // slots, outputs.shape[1]),
        None if weights is None else aligned(weights),
    )
    launch(_combine, (len(out), cdiv(out.shape[1], 1024)), outputs, weights, out, out.shape[1], SLOTS=slots, BLOCK=1024)
    return out


@triton.jit(do_not_specialize=["rows", "tiles", "first", "stop"])
def _grouped(
    x: "Source",
    w: "Source",
    scales: Scales,
    early: Wanted,
    lora: Adapted,
    weights: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    work: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    SLOTS: tl.constexpr,
    SPREAD: tl.constexpr,
    GATE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    RAGGED_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = BN if GATE is None else BN // 2
    tile, n = place(tl.program_id(0), tiles, tl.cdiv(N, COLUMNS))
    if early is not None:
        guess = tl.load(ids + tile, volatile=True)  # which may not have been written yet, and must not stay in L1
        if (guess >= first) & (guess < stop):
            prefetch(early, guess - first, n, tl.cdiv(N, COLUMNS), tl.arange(0, 128))
    begin()
    expert, pairs, own = tile_pairs(tile, ids, order, work, rows, SLOTS, BM)
    if (expert < first) | (expert >= stop):
        return
    live, column, corner = pairs >= 0, n * COLUMNS, (0 if work is None else tl.load(work + tile * 4 + 2), 0)
    offsets = (pairs // SLOTS if SPREAD else own).to(tl.int64) * K
    y = multiply(
        *(x, corner, offsets, live, w, scales, first, expert, column, N, K, None, lora, pairs // SLOTS, own),
        *(out.dtype.element_ty, GATE, BN, BK, RAGGED_K, TRANSPOSED),
    )
    if weights is not None:
        y *= tl.load(weights + pairs, mask=live, other=0.0)[:, None]
    write(out, own if SPREAD or w is None else pairs, live, column, N, y)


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
