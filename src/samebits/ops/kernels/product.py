"""The skeleton of a matrix product, for linear layers and experts alike.

Each output is one chain of tensor-core steps along K, so every tiling gives the same bits. LoRA lengthens the
chain, once for each slot in a tile; the rows of other slots get zeros, which change no bit. FP8 by FP8 is
a chain for each 128 of K, and those are scaled and added in fp32, in order.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from samebits.ops.kernels.activation import gated
from samebits.ops.kernels.formats import as_operand, scale_values
from samebits.ops.kernels.launch import Source
from samebits.ops.kernels.scaled import Scales, block_scales, decoded, widened, widened_scale
from samebits.ops.kernels.tiles import Adapted
from samebits.ops.lora import RANK_STEP

NO_SLOT = tl.constexpr(2**31 - 1)
STEP = tl.constexpr(RANK_STEP)


@triton.jit
def place(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Walk the output in bands 8 tiles high, so that programs that run together share operands in L2."""
    band = tile // (8 * across) * 8
    height = tl.minimum(down - band, 8)
    within = tile % (8 * across)
    return band + within % height, within // height


@triton.jit
def _read(
    rows: tl.tensor, live: tl.tensor, k: tl.tensor, K: tl.tensor, BK: tl.constexpr, RAGGED_K: tl.constexpr
) -> tl.tensor:
    depth = k + tl.arange(0, BK)[None, :]
    mask = live[:, None]
    if RAGGED_K:
        mask &= depth < K
    return tl.load(rows[:, None] + depth, mask=mask, other=0.0)


@triton.jit
def _rows(
    x: "Source",
    corner: tl.tuple,
    offsets: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    BK: tl.constexpr,
    RAGGED_K: tl.constexpr,
) -> tl.tensor:
    if isinstance(x, tl.tensor_descriptor):
        return x.load([corner[1], corner[0], k]).reshape(live.shape[0], BK)
    else:
        return _read(x + offsets, live, k, K, BK, RAGGED_K)


@triton.jit
def settled(total: tl.tensor) -> tl.tensor:
    """Waits for a product whose left operand is in registers.

    Triton would let it run on into the next step, whose decoding overwrites those registers while they are read.
    """
    if cuda_capability_geq(9, 0):
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], total.dtype, is_pure=False, pack=1)
    return total


@triton.jit
def _words(columns: tl.tensor, PER: tl.constexpr) -> tl.tensor:
    """Written so that the compiler knows that they come in fours."""
    return columns if PER == 1 else columns // (4 * PER) * 4


@triton.jit
def _block(
    w: "Source",
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """A tile of `w [matrices, PARTS, height, width]`, with as many rows from each part."""
    if isinstance(w, tl.tensor_descriptor):
        return w.load([matrix * PARTS, row, column]).reshape(ROWS, COLUMNS)
    else:
        lanes = tl.arange(0, ROWS)
        rows = row + lanes % (ROWS // PARTS)
        starts = ((matrix * PARTS + lanes // (ROWS // PARTS)).to(tl.int64) * height + rows) * width
        return _read(w + starts, rows < height, column, width, COLUMNS, RAGGED)


@triton.jit
def _chain(
    total: tl.tensor,
    x: "Source",
    corner: tl.tuple,
    offsets: tl.tensor,
    live: tl.tensor,
    w: "Source",
    scales: Scales,
    matrix: tl.tensor,
    column: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    PARTS: tl.constexpr,
    BK: tl.constexpr,
    RAGGED_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """In the model's dtype. With `scales`, `w` is decoded, and unless it is transposed it goes on the left."""
    BN: tl.constexpr = total.shape[1]
    PER: tl.constexpr = 1 if scales is None else 1 if scales.bits == 8 else 8
    SWAPPED: tl.constexpr = scales is not None and not TRANSPOSED
    if SWAPPED:
        total = total.T
    # If the loop could be skipped, ptxas would wait for each tensor-core step before the next.
    tl.assume(K > 0)
    for k in tl.range(0, K, BK, num_stages=STAGES):
        a = _rows(x, corner, offsets, live, k, K, BK, RAGGED_K)
        if TRANSPOSED:
            b = _block(w, matrix, k, _words(column, PER), K, _words(N, PER), BK, BN // PER, 1, True)
            if scales is not None:
                rows = k + tl.arange(0, BK)
                b = as_operand(
                    decoded(scales, b, block_scales(scales, matrix, rows, rows < K, column, BN), a.dtype), a.dtype
                )
            total = tl.dot(a, b, total)
        else:
            b = _block(w, matrix, column, _words(k, PER), N, _words(K, PER), BN, BK // PER, PARTS, RAGGED_K)
            if SWAPPED:
                rows = column + tl.arange(0, BN)
                b = decoded(scales, b, block_scales(scales, matrix, rows, rows < N, k, BK), a.dtype)
                if cuda_capability_geq(10, 0) or not cuda_capability_geq(9, 0):  # `wgmma` never regroups K
                    b = as_operand(b, a.dtype)
                total = settled(tl.dot(b, a.T, total))
            else:
                total = tl.dot(a, b.T, total)
    return total.T if SWAPPED else total


@triton.jit
def _fp8_chain(
    x: "Source",
    corner: tl.tuple,
    offsets: tl.tensor,
    live: tl.tensor,
    w: "Source",
    scales: Scales,
    matrix: tl.tensor,
    column: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """The scales are read one step ahead, since nothing else would hide their latency."""
    BM: tl.constexpr = live.shape[0]
    PER: tl.constexpr = 8 if scales.widened else 1
    SWAPPED: tl.constexpr = scales.widened or BM < 64
    rows, inputs = column + tl.arange(0, BN), scales.inputs + offsets // BK
    total = tl.zeros((BN, BM) if SWAPPED else (BM, BN), tl.float32)
    # With a copy for each thread, the compiler passes them round instead of loading each wherever it is needed.
    copies = tl.zeros((1, max(2, 128 // BM) if SWAPPED and BM > 16 else 1), tl.int32)
    ahead = tl.load(inputs[:, None] + copies, mask=live[:, None], other=0.0)
    if scales.widened:
        tops = tl.load(scales.tops + matrix.to(tl.int64) * N + rows, mask=rows < N, other=0)
    else:
        own = column + tl.arange(0, 1 if scales.rows % BN == 0 else BN)
        blocks = scales.blocks + (matrix.to(tl.int64) * scales.height + own // scales.rows) * scales.width
        block_ahead = tl.load(blocks, mask=own < N, other=0)
    tl.assume(K > 0)
    for k in range(0, K, BK):
        a = _rows(x, corner, offsets, live, k, K, BK, False)
        b = _block(w, matrix, column, _words(k, PER), N, _words(K, PER), BN, BK // PER, 1, False)
        step = tl.minimum(k + BK, K - BK) // BK
        factor = tl.max(ahead, 1)[None, :] if SWAPPED else ahead
        ahead = tl.load(inputs[:, None] + step + copies, mask=live[:, None], other=0.0)
        if scales.widened:
            b = widened(b, block_scales(scales, matrix, rows, rows < N, k, BK), tops)
        else:
            factor = factor * scale_values(block_ahead[:, None] if SWAPPED else block_ahead[None, :])
            block_ahead = tl.load(blocks + step, mask=own < N, other=0)
        total = tl.fma(tl.dot(b, a.T) if SWAPPED else tl.dot(a, b.T), factor, total)
    if scales.widened:
        total *= widened_scale(tops)[:, None]
    return total.T if SWAPPED else total


@triton.jit
def _factor(lora: Adapted, slot: tl.tensor, SECOND: tl.constexpr, like: tl.tensor) -> tl.tuple:
    """A slot's `a` or `b`, its rank and its first matrix."""
    entry = lora.table + slot * 4
    address = tl.multiple_of(tl.load(entry + (1 if SECOND else 0)).to(like.dtype), 16)
    return address, tl.load(entry + 2).to(tl.int32), tl.load(entry + 3).to(tl.int32)


@triton.jit
def slots_of(lora: Adapted, tokens: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(lora.slots + tokens, mask=live, other=NO_SLOT)


@triton.jit
def adapt(
    total: tl.tensor,
    lora: Adapted,
    slots: tl.tensor,
    shrunk_rows: tl.tensor,
    matrix: tl.tensor,
    column: tl.tensor,
    N: tl.tensor,
    PARTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Add LoRA to a tile whose rows have `slots`, from `slots_of`."""
    slot = tl.min(slots)
    while slot != NO_SLOT:
        factor, rank, first = _factor(lora, slot, not TRANSPOSED, lora.shrunk)
        if (matrix >= first) & (rank > 0):
            total = _chain(
                *(total, lora.shrunk, (0, 0), shrunk_rows.to(tl.int64) * lora.rank, slots == slot, factor, None),
                *(matrix - first, column, N, rank // STEP * STEP, PARTS, lora.step, True, TRANSPOSED, 1),
            )
        slot = tl.min(tl.where(slots > slot, slots, NO_SLOT))
    return total


@triton.jit
def multiply(
    x: "Source",
    corner: tl.tuple,
    offsets: tl.tensor,
    live: tl.tensor,
    w: "Source",
    scales: Scales,
    first: tl.tensor,
    matrix: tl.tensor,
    column: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    bias: tl.tensor,
    lora: Adapted,
    tokens: tl.tensor,
    shrunk_rows: tl.tensor,
    DTYPE: tl.constexpr,
    GATE: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    RAGGED_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """An fp32 tile of `x @ w[matrix - first].T + bias`, gated if `GATE`, from `column` of `N` on.

    The tile of `x` is at `corner`, a row and a group, if it is a descriptor. Otherwise its rows are at `offsets`.
    With `lora`, they have the slots of `tokens`; and with no `w`, it is their slots' first factors that multiply.
    """
    PARTS: tl.constexpr = 1 if GATE is None else 2
    total = tl.zeros((live.shape[0], BN), tl.float32)
    if lora is not None:
        slots = slots_of(lora, tokens, live)
    if w is None:
        slot = tl.min(slots)
        while slot != NO_SLOT:
            factor, rank, own = _factor(lora, slot, TRANSPOSED, x)
            if (matrix >= own) & (column < rank):
                total = _chain(
                    *(total, x, corner, offsets, slots == slot, factor, None, matrix - own, column),
                    *(rank // STEP * STEP if TRANSPOSED else rank, K, 1, BK, RAGGED_K, TRANSPOSED, None),
                )
            slot = tl.min(tl.where(slots > slot, slots, NO_SLOT))
    else:
        if False if scales is None else scales.packed:
            total = _fp8_chain(x, corner, offsets, live, w, scales, matrix - first, column, N, K, BN, BK)
        else:
            total = _chain(
                total,
                x,
                corner,
                offsets,
                live,
                w,
                scales,
                matrix - first,
                column,
                N,
                K,
                PARTS,
                BK,
                RAGGED_K,
                TRANSPOSED,
                None,
            )
        if lora is not None:
            total = adapt(total, lora, slots, shrunk_rows, matrix, column, N, PARTS, TRANSPOSED)
    if bias is not None:
        lanes = tl.arange(0, BN)
        columns = column + lanes % (BN // PARTS)
        total += tl.load(bias + lanes // (BN // PARTS) * N + columns, mask=columns < N, other=0.0).to(tl.float32)[
            None, :
        ]
    if GATE is not None:
        g, u = total.to(DTYPE).to(tl.float32).reshape(live.shape[0], 2, BN // 2).permute(0, 2, 1).split()
        total = gated(g, u, GATE)
    return total


@triton.jit
def write(out: tl.tensor, rows: tl.tensor, live: tl.tensor, column: tl.tensor, N: tl.tensor, tile: tl.tensor) -> None:
    columns = column + tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * N + columns, tile, mask=live[:, None] & (columns < N))
