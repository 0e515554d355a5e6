"""Matrices of FP8, FP4 or INT4 codes with a scale for each block, as checkpoints lay them out."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops.backend import require, with_kernel
from samebits.ops.formats import decode, decode_scales


class Blocks(NamedTuple):
    """A value is its code times its block's scale, in fp32. The last blocks of a matrix may be cut short.

    Two 4-bit codes share a byte, the even column low. An `int4` code stands for itself less 8.
    """

    codes: Literal["e4m3", "e2m1", "int4"]
    rows: int
    columns: int
    scale: torch.dtype  # uint8 is E8M0

    @property
    def per_byte(self) -> int:
        return 1 if self.codes == "e4m3" else 2

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales."""
        return (*shape[:-2], -(-shape[-2] // self.rows), -(-shape[-1] // self.columns))


MXFP8, MXFP4 = Blocks("e4m3", 1, 32, torch.uint8), Blocks("e2m1", 1, 32, torch.uint8)


def dequantize(codes: Tensor, scales: Tensor, blocks: Blocks, dtype: torch.dtype) -> Tensor:
    """uint8 `codes [N, K]`, or `[N, K / 2]`, as a matrix."""
    require(codes.ndim == 2 and codes.dtype == torch.uint8, "codes must be a matrix of bytes")
    grid = blocks.grid((len(codes), codes.shape[1] * blocks.per_byte))
    require((scales.shape, scales.dtype) == (grid, blocks.scale), f"scales must be {blocks.scale} {list(grid)}")
    return _dequantize(codes, scales, blocks, dtype)


@with_kernel("scaled.dequantize")
def _dequantize(codes: Tensor, scales: Tensor, blocks: Blocks, dtype: torch.dtype) -> Tensor:
    values = decode(codes, blocks.codes)
    rows, columns = values.shape
    values = F.pad(values, (0, -columns % blocks.columns)) if columns % blocks.columns else values
    factors = decode_scales(scales).repeat_interleave(blocks.rows, 0)[:rows, :, None]
    return values.unflatten(1, (-1, blocks.columns)).mul_(factors).flatten(1)[:, :columns].to(dtype)
