"""The tiles of a matrix product, and its operands as a kernel takes them."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.ops import limits
from samebits.ops.activation import Gate
from samebits.ops.backend import require
from samebits.ops.coded import Weight
from samebits.ops.formats import Packed
from samebits.ops.kernels.activation import gate_constant
from samebits.ops.kernels.launch import aligned, chip, constant, half_precision, power_of_2
from samebits.ops.kernels.scaled import Scales, scales_of
from samebits.ops.lora import Lora
from samebits.ops.quantized import FP8_STEP, Quantized
from samebits.ops.rounding import Rounded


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
        bulk = self.bulk and len(x) > max(0, self.m - 32)  # it is slow to fill in rows that are not there
        return TensorDescriptor.from_tensor(x.transpose(0, 1), [1, self.m, self.k]) if bulk else x

    def weight(self, weight: Weight, gate: Gate | None, transposed: bool) -> Tensor | TensorDescriptor:
        """`[matrices, N, K]`, or transposed `[matrices, K, N]`, as `multiply` reads it. 4-bit codes come as words."""
        per = 1
        if isinstance(weight, Quantized):
            data, per = stored_codes(weight), 1 if weight.blocks.codes == "e4m3" else 8
        else:
            assert isinstance(weight, Tensor)
            data = half_precision(weight)
        if not self.bulk:
            return data
        if transposed:
            return TensorDescriptor.from_tensor(data, [1, self.k, self.n // per])
        parts = 1 if gate is None else 2
        view = data.view(-1, data.shape[1] // parts, data.shape[2])
        return TensorDescriptor.from_tensor(view, [parts, self.n // parts, self.k // per])


def stored_codes(weight: Quantized) -> Tensor:
    limits.check_codes(weight.shape[2], weight.blocks)
    require(all(each.is_contiguous() for each in weight.tensors()), "a packed weight must be contiguous")
    return aligned(weight.codes).view(torch.float8_e4m3fn if weight.blocks.codes == "e4m3" else torch.int32)


# By the way in which a packed weight is multiplied, then by a tile's rows. It lies along the tensor cores' long side,
# so that a few rows use the same instruction as many, and its codes are decoded straight into an operand's registers.
CODED = {
    "fp8": {
        16: Tiles(16, 64, FP8_STEP, 4, 6, True),
        32: Tiles(32, 64, FP8_STEP, 4, 6, True),
        64: Tiles(64, 128, FP8_STEP, 4, 4, True),
        128: Tiles(128, 128, FP8_STEP, 8, 5, True),
    },
    "widened": {
        16: Tiles(16, 64, FP8_STEP, 4, 4, True),
        32: Tiles(32, 128, FP8_STEP, 4, 4, True),
        64: Tiles(64, 128, FP8_STEP, 4, 4, True),
        128: Tiles(128, 64, FP8_STEP, 4, 4, True),
    },
    "decoded": {
        16: Tiles(16, 64, 256, 4, 3),
        32: Tiles(32, 64, 128, 4, 4, True),
        64: Tiles(64, 128, 128, 4, 3, True),
        128: Tiles(128, 256, 128, 8, 3, True),
    },
    "transposed": {
        16: Tiles(16, 128, 64, 4, 4),
        32: Tiles(32, 128, 64, 4, 4, True),
        64: Tiles(64, 128, 64, 4, 4, True),
        128: Tiles(128, 256, 64, 8, 3, True),
    },
}
# For up to 16 rows by FP8 that is decoded, by whether its scales are powers of 2. Others take more registers.
DECODED_FP8 = {True: Tiles(16, 64, 256, 4, 3, True), False: Tiles(16, 64, 128, 4, 4, True)}


def coded_tiles(rows: int, weight: Quantized, transposed: bool) -> Tiles:
    """Only the depth of the pipeline gives way to a smaller chip, as FP8 sums `FP8_STEP` channels at a time."""
    packed = bool(weight.rounding and weight.rounding.packed)
    way = "transposed" if transposed else "decoded" if not packed else "fp8" if weight.tops is None else "widened"
    tiles = CODED[way][rows]
    if way in ("transposed", "decoded") and not chip().wgmma:
        return tiles._replace(n=min(tiles.n, 128), k=64, stages=2, bulk=False)
    if way == "decoded" and rows == 16 and weight.blocks.per_byte == 1:
        tiles = DECODED_FP8[weight.blocks.scale == torch.uint8]
    room = (chip().shared - 24 * 1024) // (
        (tiles.m * (1 if packed and not transposed else 2) + tiles.n // weight.blocks.per_byte) * tiles.k
    )
    return tiles._replace(stages=max(1, min(tiles.stages, room)), bulk=tiles.bulk and chip().hopper)


def operands(x: Tensor, weight: Weight, rounded: Rounded | None) -> tuple[Tensor, Scales | None]:
    """The rows that multiply `weight`, shaped as `x`, and how it is decoded."""
    if not isinstance(weight, Quantized):
        return x, None
    rows, inputs = x if rounded is None else rounded.rows, None
    if isinstance(rows, Packed):
        inputs, rows = rows.scales, rows.codes.view(torch.float8_e4m3fn)
    return rows.view(x.shape) if rounded else x, scales_of(weight.scales, weight.blocks, weight.tops, inputs)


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
