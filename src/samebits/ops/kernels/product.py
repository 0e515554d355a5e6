"""The skeleton of a matrix product, for linear layers and experts alike.

Each output is one chain of tensor-core steps along K, so every tiling gives the same bits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.ops.kernels.launch import Source, chip
from samebits.ops.matmul import Gate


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

    def options(self, depth: int, gate: Gate | None) -> dict[str, Any]:
        sizes = {"BM": self.m, "BN": self.n, "BK": self.k, "RAGGED_K": depth % self.k != 0}
        return {**sizes, "GATE": gate and tuple(map(float, gate)), "warps": self.warps, "stages": self.stages}

    def columns(self, gate: Gate | None) -> int:
        return self.n if gate is None else self.n // 2

    def input(self, x: Tensor) -> Tensor | TensorDescriptor:
        """`[rows, groups, K]` as `multiply` reads it, if a tile's rows are adjacent.

        The group comes first. Otherwise Triton 3.6 takes the tile through registers, which changed bits on an H100.
        """
        return TensorDescriptor.from_tensor(x.transpose(0, 1), [1, self.m, self.k]) if self.bulk and len(x) else x

    def weight(self, weight: Tensor, gate: Gate | None) -> Tensor | TensorDescriptor:
        """`[..., N, K]` as `multiply` reads it."""
        if not self.bulk:
            return weight
        parts = 1 if gate is None else 2
        view = weight.view(-1, weight.shape[-2] // parts, weight.shape[-1])
        return TensorDescriptor.from_tensor(view, [parts, self.n // parts, self.k])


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
    DTYPE: tl.constexpr,
    GATE: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    RAGGED_K: tl.constexpr,
) -> tl.tensor:
    """An fp32 tile of `x @ w[matrix].T + bias`, gated if `GATE`, from `column` of `N` on.

    The tile of `x` is at `corner`, a row and a group, if it is a descriptor. Otherwise its rows are at `offsets`.
    """
    PARTS: tl.constexpr = 1 if GATE is None else 2
    lanes = tl.arange(0, BN)
    columns = column + lanes % (BN // PARTS)
    w_rows = (matrix * PARTS + lanes // (BN // PARTS)).to(tl.int64) * N + columns
    total = tl.zeros((live.shape[0], BN), tl.float32)
    # If the loop could be skipped, ptxas would wait for each tensor-core step before the next.
    tl.assume(K > 0)
    for k in range(0, K, BK):
        if isinstance(x, tl.tensor_descriptor):
            a = x.load([corner[1], corner[0], k]).reshape(live.shape[0], BK)
        else:
            a = _read(x + offsets, live, k, K, BK, RAGGED_K)
        if isinstance(w, tl.tensor_descriptor):
            b = w.load([matrix * PARTS, column, k]).reshape(BN, BK)
        else:
            b = _read(w + w_rows * K, columns < N, k, K, BK, RAGGED_K)
        total = tl.dot(a, b.T, total)
    if bias is not None:
        total += tl.load(bias + w_rows, mask=columns < N, other=0.0).to(tl.float32)[None, :]
    if GATE is not None:
        halves = total.to(DTYPE).to(tl.float32).reshape(live.shape[0], 2, BN // 2)
        g, u = halves.permute(0, 2, 1).split()
        g = tl.minimum(g, GATE[1], propagate_nan=tl.PropagateNan.ALL)
        u = tl.clamp(u, -GATE[1], GATE[1], propagate_nan=tl.PropagateNan.ALL)
        total = g * tl.sigmoid(g * GATE[0]) * (u + GATE[2])
    return total


@triton.jit
def write(out: tl.tensor, rows: tl.tensor, live: tl.tensor, column: tl.tensor, N: tl.tensor, tile: tl.tensor) -> None:
    columns = column + tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * N + columns, tile, mask=live[:, None] & (columns < N))
