"""The skeleton of a matrix product, for linear layers and experts alike.

Each output is one chain of tensor-core steps along K, so every tiling gives the same bits. LoRA lengthens the
chain, once for each slot in a tile; the rows of other slots get zeros, which change no bit.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.ops.activation import Gate
from samebits.ops.kernels.activation import gate_constant, gated
from samebits.ops.kernels.launch import Source, aligned, chip, constant, power_of_2
from samebits.ops.lora import RANK_STEP, Lora

NO_SLOT = tl.constexpr(2**31 - 1)
STEP = tl.constexpr(RANK_STEP)


class Tiles(NamedTuple):
    m: int
    n: int  # weight rows; a gated product yields half as many columns
    k: int
    warps: int
    stages: int
    bulk: bool = False  # read through tensor descriptors

    def fitted(self) -> "Tiles":
        """These tiles, which were tuned on an H100, cut down to the chip at hand."""
        tiles = self._replace(bulk=self.bulk and chip().hopper)
        while (tiles.m + tiles.n) * tiles.k * 2 * tiles.stages > chip().shared - 24 * 1024:
            if tiles.stages > 3 or (tiles.stages > 2 and tiles.n <= 128):
                tiles = tiles._replace(stages=tiles.stages - 1)
            elif tiles.n > 128:
                tiles = tiles._replace(n=tiles.n // 2)
            else:
                tiles = tiles._replace(k=tiles.k // 2)
        return tiles

    def options(self, depth: int, gate: Gate | None, transposed: bool) -> dict[str, Any]:
        sizes = {"BM": self.m, "BN": self.n, "BK": self.k, "RAGGED_K": depth % self.k != 0, "TRANSPOSED": transposed}
        return {**sizes, "GATE": gate_constant(gate), "warps": self.warps, "stages": self.stages}

    def columns(self, gate: Gate | None) -> int:
        return self.n if gate is None else self.n // 2

    def input(self, x: Tensor) -> Tensor | TensorDescriptor:
        """`[rows, groups, K]` as `multiply` reads it, if a tile's rows are adjacent.

        The group comes first. Otherwise Triton 3.6 takes the tile through registers, which changed bits on an H100.
        """
        return TensorDescriptor.from_tensor(x.transpose(0, 1), [1, self.m, self.k]) if self.bulk and len(x) else x

    def weight(self, weight: Tensor, gate: Gate | None, transposed: bool) -> Tensor | TensorDescriptor:
        """`[matrices, N, K]`, or transposed `[matrices, K, N]`, as `multiply` reads it."""
        if not self.bulk:
            return weight
        if transposed:
            return TensorDescriptor.from_tensor(weight, [1, self.k, self.n])
        parts = 1 if gate is None else 2
        view = weight.view(-1, weight.shape[-2] // parts, weight.shape[-1])
        return TensorDescriptor.from_tensor(view, [parts, self.n // parts, self.k])


def shrink_tiles(rows: int, rank: int) -> Tiles:
    """For a product with few outputs, which only reading its input takes time."""
    return Tiles(16, 16, 256, 2, 4) if rows <= 16 else Tiles(rows, min(64, power_of_2(rank)), 128, 4, 4).fitted()


class Adapted(NamedTuple):
    """A `Lora` as one kernel argument. A kernel that has it and no weight computes `shrunk`."""

    table: Tensor
    slots: Tensor
    shrunk: Tensor
    rank: int
    step: tl.constexpr


def adapted(lora: Lora | None, shrunk: Tensor | None) -> Adapted | None:
    if lora is None or shrunk is None:
        return None
    return Adapted(lora.table, aligned(lora.slots), shrunk, lora.rank, constant(min(64, power_of_2(lora.rank))))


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
def _chain(
    total: tl.tensor,
    x: "Source",
    corner: tl.tuple,
    offsets: tl.tensor,
    live: tl.tensor,
    w: "Source",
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
    BN: tl.constexpr = total.shape[1]
    lanes = tl.arange(0, BN)
    columns = column + lanes % (BN // PARTS)
    w_rows = (matrix * PARTS + lanes // (BN // PARTS)).to(tl.int64) * N + columns
    # If the loop could be skipped, ptxas would wait for each tensor-core step before the next.
    tl.assume(K > 0)
    for k in tl.range(0, K, BK, num_stages=STAGES):
        if isinstance(x, tl.tensor_descriptor):
            a = x.load([corner[1], corner[0], k]).reshape(live.shape[0], BK)
        else:
            a = _read(x + offsets, live, k, K, BK, RAGGED_K)
        if isinstance(w, tl.tensor_descriptor):
            if TRANSPOSED:
                b = w.load([matrix, k, column]).reshape(BK, BN)
            else:
                b = w.load([matrix * PARTS, column, k]).reshape(BN, BK).T
        elif TRANSPOSED:
            depth = k + tl.arange(0, BK)
            b = _read(w + (matrix.to(tl.int64) * K + depth) * N, depth < K, column, N, BN, True)
        else:
            b = _read(w + w_rows * K, columns < N, k, K, BK, RAGGED_K).T
        total = tl.dot(a, b, total)
    return total


@triton.jit
def _factor(lora: Adapted, slot: tl.tensor, SECOND: tl.constexpr, like: tl.tensor) -> tl.tuple:
    """A slot's `a` or `b`, its rank and its first matrix."""
    entry = lora.table + slot * 4
    address = tl.multiple_of(tl.load(entry + (1 if SECOND else 0)).to(like.dtype), 16)
    return address, tl.load(entry + 2).to(tl.int32), tl.load(entry + 3).to(tl.int32)


@triton.jit
def multiply(
    x: "Source",
    corner: tl.tuple,
    offsets: tl.tensor,
    live: tl.tensor,
    w: "Source",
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
    """An fp32 tile of `x @ w[matrix].T + bias`, gated if `GATE`, from `column` of `N` on.

    The tile of `x` is at `corner`, a row and a group, if it is a descriptor. Otherwise its rows are at `offsets`.
    With `lora`, they have the slots of `tokens`; and with no `w`, it is their slots' first factors that multiply.
    """
    PARTS: tl.constexpr = 1 if GATE is None else 2
    total = tl.zeros((live.shape[0], BN), tl.float32)
    if lora is not None:
        slots = tl.load(lora.slots + tokens, mask=live, other=NO_SLOT)
    if w is not None:
        total = _chain(total, x, corner, offsets, live, w, matrix, column, N, K, PARTS, BK, RAGGED_K, TRANSPOSED, None)
    if lora is not None:
        slot = tl.min(slots)
        while slot != NO_SLOT:
            mine = slots == slot
            if w is None:
                factor, rank, first = _factor(lora, slot, TRANSPOSED, x)
                if (matrix >= first) & (column < rank):
                    rank = rank // STEP * STEP if TRANSPOSED else rank
                    total = _chain(
                        *(total, x, corner, offsets, mine, factor, matrix - first, column, rank, K),
                        *(1, BK, RAGGED_K, TRANSPOSED, None),
                    )
            else:
                factor, rank, first = _factor(lora, slot, not TRANSPOSED, lora.shrunk)
                if (matrix >= first) & (rank > 0):
                    total = _chain(
                        *(total, lora.shrunk, corner, shrunk_rows.to(tl.int64) * lora.rank, mine, factor),
                        *(matrix - first, column, N, rank // STEP * STEP, PARTS, lora.step, True, TRANSPOSED, 1),
                    )
            slot = tl.min(tl.where(slots > slot, slots, NO_SLOT))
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
