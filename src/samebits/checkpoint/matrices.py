"""Quantized matrices as a checkpoint has them, on their way into a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits import ops
from samebits.checkpoint.layouts import Layout
from samebits.layers.storage import Encoded, Scaled, Trellised
from samebits.ops.backend import require
from samebits.ops.trellis import Trellis, padded
from samebits.ops.trellis_codes import BLOCK


def _grown(tensor: Tensor, shape: tuple[int, ...], value: int = 0) -> Tensor:
    spare = [each for have, want in zip(tensor.shape, shape, strict=True) for each in (want - have, 0)]
    return F.pad(tensor, spare[::-1], value=value)


class ScaledMatrix(NamedTuple):
    codes: Tensor  # uint8
    scales: Tensor
    blocks: ops.Blocks

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return ops.dequantize(*self, dtype)

    def into(self, view: ops.Quantized, index: Any) -> None:
        if index is ...:
            view.fill(*self)
            return
        own, scales = view.blocks, self.scales
        rows, columns = range(len(self.codes))[index[0]], range(self.codes.shape[1] * own.per_byte)[index[1]]
        sides = (rows, own.rows, self.blocks.rows), (columns, own.columns, self.blocks.columns)
        for dim, (cut, step, size) in enumerate(sides):
            covering = torch.arange(cut.start, cut.stop, step, device=scales.device) // size
            scales = scales.index_select(dim, covering)
        codes = self.codes[index[0], columns.start // own.per_byte : columns.stop // own.per_byte]
        zeros = 0x88 if own.codes == "int4" else 0
        view.fill(_grown(codes, view.codes.shape, zeros), _grown(scales, view.scales.shape), own)


class TrellisMatrix(NamedTuple):
    trellis: Tensor
    suh: Tensor
    svh: Tensor
    shape: tuple[int, ...]
    storage: Trellised

    def _whole(self, dtype: torch.dtype) -> Trellis:
        whole = Trellis.zeros(self.shape, *self.storage, dtype, self.trellis.device)
        self.into(whole, ...)
        return whole

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return self._whole(dtype).dequantize()

    def into(self, view: Trellis, index: Any) -> None:
        """Rows and columns beyond the share get scales of zero."""
        if index is ...:
            view.fill(self.trellis, self.suh, self.svh)
            return
        whole, trellis, scales = self._whole(view.dtype), self.trellis, []
        for dim, own in enumerate([whole.suh[0], whole.svh]):  # the checkpoint has K first
            cut, size = range(self.shape[1 - dim])[index[1 - dim]], padded(view.shape[1 - dim])
            require(cut.start % BLOCK == 0, f"in EXL3, it can only be cut into experts of a multiple of {BLOCK}")
            trellis = trellis.narrow(dim, cut.start // 16, padded(len(cut)) // 16)
            scales.append(_grown(own[cut.start : cut.stop], (size,)))
        view.fill(_grown(trellis, (len(scales[0]) // 16, len(scales[1]) // 16, trellis.shape[2])), scales[0], scales[1])


def assemble(layout: Layout, tensors: Mapping[str, Tensor]) -> Tensor | Encoded:
    """From its stored tensors, by their roles."""
    if isinstance(layout.storage, Scaled):
        blocks, scales = layout.storage.blocks, tensors["scales"]
        scales = scales.view(torch.uint8) if blocks.scale == torch.uint8 else scales.to(blocks.scale)
        return ScaledMatrix(tensors["codes"].view(torch.uint8), scales, blocks)
    if isinstance(layout.storage, Trellised):
        return TrellisMatrix(tensors["trellis"], tensors["suh"], tensors["svh"], layout.shape, layout.storage)
    values = tensors["values"]
    return values if values.shape == layout.shape else values[: layout.shape[0]]  # EXL3 pads a bias


def values_of(weight: Tensor | Encoded, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if isinstance(weight, Tensor) else weight.dequantize(dtype)
