"""Matrices of FP8, FP4 or INT4 codes with a scale for each block, as checkpoints lay them out."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops.backend import require, with_kernel
from samebits.ops.formats import FP4_MAX, FP8_MAX, Format, decode, decode_scales, pack, planes, unpack

_DECODED = 1 << 20  # weights that stay in a CPU's cache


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
    step = max(1, _DECODED // max(1, blocks.rows * blocks.per_byte * codes.shape[1]))
    if step < len(scales):
        pieces = zip(codes.split(step * blocks.rows), scales.split(step), strict=True)
        return torch.cat([_dequantize(*piece, blocks, dtype) for piece in pieces])
    values = decode(codes, blocks.codes)
    rows, columns = values.shape
    values = F.pad(values, (0, -columns % blocks.columns)) if columns % blocks.columns else values
    factors = decode_scales(scales).repeat_interleave(blocks.rows, 0)[:rows, :, None]
    return values.unflatten(1, (-1, blocks.columns)).mul_(factors).flatten(1)[:, :columns].to(dtype)


def quantize(values: Tensor, blocks: Blocks, powers: bool = False) -> tuple[Tensor, Tensor]:
    """FP8 or MXFP4 codes and scales for a matrix, rounded to nearest. With `powers`, fp32 scales are powers of 2."""
    require(values.ndim == 2 and (blocks.codes == "e4m3" or blocks == MXFP4), "a matrix can become FP8 or MXFP4")
    if blocks == MXFP4:
        return _mxfp4(values.float())
    (rows, columns), height, width = values.shape, blocks.rows, blocks.columns
    tiles = F.pad(values.float(), (0, -columns % width, 0, -rows % height))
    tiles = tiles.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales = (tiles.abs().amax((1, 3)).double() / FP8_MAX).float().clamp(min=2.0**-126)
    if powers or blocks.scale == torch.uint8:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    codes = (tiles / scales[:, None, :, None]).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    stored = scales.view(torch.int32) >> 23 if blocks.scale == torch.uint8 else scales
    return codes.flatten(2).flatten(0, 1)[:rows, :columns].contiguous(), stored.to(blocks.scale)


def _mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """A block takes the least scale that clips nothing, or half of that if its squared error is then smaller."""
    format, groups = Format("e2m1", 32, "e8m0"), values.unflatten(1, (-1, 32))
    whole = pack(groups, format)
    assert whole.scales is not None
    limit = decode_scales(whole.scales) * (FP4_MAX / 2)
    clipped = pack(groups.clamp(-limit, limit), format)
    errors = [(unpack(each) - groups).square_().sum(-1, keepdim=True) for each in (whole, clipped)]
    codes, scales = (
        torch.where(errors[1] < errors[0], *pair).flatten(1)
        for pair in zip(planes(clipped), planes(whole), strict=True)
    )
    return codes, scales
