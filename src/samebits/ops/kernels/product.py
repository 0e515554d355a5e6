"""The skeleton of a matrix product, for linear layers and experts alike.

LoRA lengthens the chain along K, once for each slot in a tile. The rows of other slots get zeros, which change no bit.
"""

import triton
import triton.language as tl

from samebits.ops.kernels.activation import gated
from samebits.ops.kernels.chains import chain, fp8_chain
from samebits.ops.kernels.launch import Source
from samebits.ops.kernels.scaled import Scales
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
def first_row(m: tl.tensor, M: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """The last tile overlaps the one before, with equal bits. A bulk copy takes longer over rows that are not there."""
    return tl.maximum(tl.minimum(m * BM, M - BM), 0)


@triton.jit
def factor_of(lora: Adapted, slot: tl.tensor, SECOND: tl.constexpr, like: tl.tensor) -> tl.tuple:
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
        factor, rank, first = factor_of(lora, slot, not TRANSPOSED, lora.shrunk)
        if (matrix >= first) & (rank > 0):
            total = chain(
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
            factor, rank, own = factor_of(lora, slot, TRANSPOSED, x)
            if (matrix >= own) & (column < rank):
                total = chain(
                    *(total, x, corner, offsets, slots == slot, factor, None, matrix - own, column),
                    *(rank // STEP * STEP if TRANSPOSED else rank, K, 1, BK, RAGGED_K, TRANSPOSED, None),
                )
            slot = tl.min(tl.where(slots > slot, slots, NO_SLOT))
    else:
        if False if scales is None else scales.packed:
            total = fp8_chain(x, corner, offsets, live, w, scales, matrix - first, column, N, K, BN, BK)
        else:
            total = chain(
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
