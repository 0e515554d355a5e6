"""Block FP8, MXFP8, MXFP4 and INT4 weights, as the products read them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require
from samebits.ops.coded import Coded
from samebits.ops.formats import Format, Packed, Rows, unpack
from samebits.ops.rounding import Rounding
from samebits.ops.scaled import Blocks, dequantize

FP8_STEP = 128  # channels that the FP8 tensor cores sum before scales are applied
WIDENED_RANGE = 11  # an FP4 code times 2^-5 to 2^6 is a normal FP8 value


@dataclass(frozen=True, eq=False)
class Quantized(Coded):
    """Make it with `zeros` and `fill`, or with `of`.

    Within each 32 columns, 4-bit codes are reordered so that a thread finds its share of a tensor-core operand in one
    word. MXFP4 that meets packed inputs is widened to FP8 below its row's largest scale, which `tops` holds.
    """

    blocks: Blocks  # whose columns divide K
    dtype: torch.dtype
    rounding: Rounding | None
    codes: Tensor
    scales: Tensor
    tops: Tensor | None

    @classmethod
    def zeros(
        cls,
        shape: tuple[int, ...],
        blocks: Blocks,
        dtype: torch.dtype,
        device: torch.device | str,
        inputs: Format | None = None,
        cuts: Iterable[int] = (),
    ) -> "Quantized":
        """For matrices in `blocks`, with inputs rounded to `inputs`. Views may start at the rows in `cuts`."""
        depth = shape[-1]
        require(blocks.per_byte == 1 or depth % 32 == 0, f"4-bit weights need a multiple of 32 inputs, not {depth}")
        require(
            inputs is None or (inputs.codes == "e4m3" and inputs.group > 0 and inputs.scale != "e8m0"),
            "inputs must be FP8, with scales held in fp32",
        )
        blocks = blocks._replace(rows=math.gcd(blocks.rows, 128, *cuts), columns=math.gcd(blocks.columns, 128, depth))
        rounding = None
        if inputs is not None:
            inputs = inputs._replace(group=math.gcd(inputs.group, 128, depth))
            widened = blocks.codes == "e2m1" and blocks[1:] == (1, 32, torch.uint8)
            packed = inputs.group == FP8_STEP and (widened or blocks[::2] == ("e4m3", FP8_STEP))
            rounding = Rounding(inputs, packed)
        with torch.device(device):
            codes = torch.zeros(*shape[:-1], depth // blocks.per_byte, dtype=torch.uint8)
            tops = torch.zeros(shape[:-1], dtype=torch.uint8) if rounding and rounding.packed and widened else None
            return cls(blocks, dtype, rounding, codes, torch.zeros(blocks.grid(shape), dtype=blocks.scale), tops)

    @classmethod
    def of(
        cls, codes: Tensor, scales: Tensor, blocks: Blocks, dtype: torch.dtype, inputs: Format | None = None
    ) -> "Quantized":
        """From a checkpoint's layout, for a matrix or a stack."""
        weight = cls.zeros((*codes.shape[:-1], codes.shape[-1] * blocks.per_byte), blocks, dtype, codes.device, inputs)
        weight.fill(codes, scales, blocks)
        return weight

    def fill(self, codes: Tensor, scales: Tensor, blocks: Blocks) -> None:
        """From a checkpoint's layout, on any device. With `tops`, a block over 2^11 below its row's becomes zero."""
        own = self.blocks
        fits = (blocks.codes, blocks.scale, codes.shape) == (own.codes, own.scale, self.codes.shape)
        require(fits and scales.shape == blocks.grid(self.shape), "these codes and scales do not fit the weight")
        codes, scales = (each.to(self.codes.device, non_blocking=True) for each in (codes, scales))
        for dim, repeats in (-2, blocks.rows // own.rows), (-1, blocks.columns // own.columns):
            scales = (
                scales.repeat_interleave(repeats, dim).narrow(dim, 0, self.scales.shape[dim]) if repeats > 1 else scales
            )
        if self.tops is not None:
            groups = codes.contiguous().view(torch.int64).unflatten(-1, (-1, 2))  # words are quicker than bytes
            used = (groups[..., 0] | groups[..., 1]) & 0x7777777777777777 != 0
            self.tops.copy_((scales * used).amax(-1).clamp(min=WIDENED_RANGE))
            least = self.tops[..., None] - WIDENED_RANGE
            codes = (groups * (scales >= least)[..., None]).flatten(-2).view(torch.uint8)
            scales = scales.clamp(least, self.tops[..., None])
        self.codes.copy_(codes if own.per_byte == 1 else self._reordered(codes, back=False))
        self.scales.copy_(scales)

    def _reordered(self, codes: Tensor, back: bool) -> Tensor:
        """Thread `t` of 4 has the columns `8j + 2t + e` as nibble `4e + j`; if widened, `16j + 4t + e` as `4j + e`."""
        if back and codes.is_cpu:
            return _restored(codes, self.tops is not None)
        if self.tops is not None:
            pairs = codes.view(torch.int16).unflatten(-1, (-1, 4, 2) if back else (-1, 2, 4))
            return pairs.mT.flatten(-3).view(torch.uint8)
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        if back:
            nibbles = nibbles.unflatten(-1, (-1, 4, 2, 4)).movedim(-1, -3).flatten(-4)
        else:
            nibbles = nibbles.unflatten(-1, (-1, 4, 4, 2)).movedim(-3, -1).flatten(-4)
        return nibbles[..., ::2] | nibbles[..., 1::2] << 4

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * self.blocks.per_byte))

    def __getitem__(self, index: Any) -> "Quantized":
        if self.ndim == 2 and index is not None:
            return self.rows(index)
        tops = None if self.tops is None else self.tops[index]
        return replace(self, codes=self.codes[index], scales=self.scales[index], tops=tops)

    def rows(self, rows: slice) -> "Quantized":
        """A view of these rows of each matrix."""
        (first, stop, _), height = rows.indices(self.shape[-2]), self.blocks.rows
        require(first % height == 0, f"row {first} is inside a block of {height}")
        scales, tops = self.scales[..., first // height : -(-stop // height), :], self.tops
        return replace(
            self, codes=self.codes[..., rows, :], scales=scales, tops=None if tops is None else tops[..., rows]
        )

    def tensors(self) -> list[Tensor]:
        return [each for each in (self.codes, self.scales, self.tops) if each is not None]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.ndim > 2:
            return torch.stack([self[i].dequantize(dtype) for i in range(len(self))])
        codes = self.codes if self.blocks.per_byte == 1 else self._reordered(self.codes, back=True)
        return dequantize(codes, self.scales, self.blocks, dtype or self.dtype)


def _restored(codes: Tensor, widened: bool) -> Tensor:
    """Undoes the reordering a word at a time, as a CPU is slow to move single nibbles."""
    words = codes.view(torch.int32)
    if widened:
        runs = [half.to(torch.int16).view(torch.int64) for half in (words, words >> 16)]
    else:
        runs = [(words >> at & 15 | words >> at + 12 & 240).to(torch.uint8).view(torch.int32) for at in (0, 4, 8, 12)]
    return torch.stack(runs, -1).flatten(-2).view(torch.uint8)


def quantized_product(x: Rows, weight: Quantized, dtype: torch.dtype, transposed: bool) -> Tensor:
    """The reference for `x [rows, K]` and a matrix, giving `dtype`. Packed inputs keep all in fp32."""
    precision = torch.float32 if isinstance(x, Packed) else weight.dtype
    rows = unpack(x, torch.float32 if isinstance(x, Packed) else dtype)
    if transposed:
        return fixed.matmul(rows, weight.dequantize(precision).to(rows.dtype).T)
    how = weight.blocks, precision, weight.tops is None
    return fixed.decoded_matmul(
        rows, len(weight), lambda some: weight[some].dequantize(precision), weight.tensors(), how
    )
