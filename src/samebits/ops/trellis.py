"""Trellis-coded weights, as in exllamav3's EXL3 checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops import fixed, grouped
from samebits.ops.backend import require, with_kernel
from samebits.ops.coded import Transformed
from samebits.ops.lora import Lora, expand
from samebits.ops.trellis_codes import (
    BLOCK,
    MULTIPLIERS,
    RATES,
    Codebook,
    compact_table,
    hadamard,
    repacked,
    states,
    values,
)

_DECODED = 1 << 19  # weights that stay in a CPU's cache


def padded(size: int) -> int:
    return size + -size % BLOCK


@dataclass(frozen=True, eq=False)
class Trellis(Transformed):
    """`y = hadamard(hadamard(x * suh) @ inner.T) * svh`. Make it with `zeros` and `fill`, or with `of`.

    A matrix is one or more *parts* along N, such as gate and up, each of which is a linear layer of the checkpoint.
    All parts of all matrices of a stack have one rate and one codebook. `shape` has the model's sizes; K and each part
    are stored padded to 128.
    """

    codebook: Codebook
    dtype: torch.dtype
    parts: tuple[int, ...]
    depth: int
    codes: Tensor  # as `trellis_codes.repacked` gives them
    suh: Tensor  # fp16 [..., parts, K]
    svh: Tensor  # fp16 [..., N]
    table: Tensor | None  # for `lut_e4m3`: the compact one or the full one
    rounding = None

    @classmethod
    def zeros(
        cls,
        shape: Sequence[int],
        bits: float,
        codebook: Codebook,
        dtype: torch.dtype,
        device: torch.device | str,
        parts: Sequence[int] | None = None,
    ) -> "Trellis":
        """For `[N, K]` or `[matrices, N, K]`, unpadded. `parts` add up to N; `bits` is `trellis.shape[2] / 16`."""
        require(len(shape) in (2, 3) and min(shape) > 0, "a trellis weight is [N, K] or [matrices, N, K]")
        *stack, outputs, depth = shape
        parts = tuple(parts or [outputs])
        require(sum(parts) == outputs and min(parts) > 0, f"parts {parts} must add up to {outputs}")
        require(codebook in RATES, f"the codebook must be one of {', '.join(RATES)}, not {codebook!r}")
        require(bits in RATES[codebook], f"the {codebook} codebook has no rate of {bits:g} bits")
        height, width = sum(map(padded, parts)), padded(depth)
        with torch.device(device):
            codes = torch.zeros(*stack, height // 16, width // BLOCK, int(2 * bits), 32, dtype=torch.int32)
            suh, svh = (torch.zeros(*stack, *size, dtype=torch.float16) for size in ((len(parts), width), (height,)))
        table = compact_table().to(device) if codebook == "lut_e4m3" else None
        return cls(codebook, dtype, parts, depth, codes, suh, svh, table)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], dtype: torch.dtype, shape: Sequence[int] | None = None) -> "Trellis":
        """One layer, from its tensors by their last names (`trellis`, `suh`, `mul1`, ...), on their device."""
        trellis, suh, svh = tensors.get("trellis"), *(tensors.get(f"{s}h", tensors.get(s)) for s in ("su", "sv"))
        if trellis is None or suh is None or svh is None or trellis.ndim != 3:
            raise ValueError("an EXL3 layer has trellis [K / 16, N / 16, 16 * bits], suh or su, and svh or sv")
        shape = shape or (trellis.shape[1] * 16, trellis.shape[0] * 16)
        weight = cls.zeros(shape, trellis.shape[2] / 16, cls.codebook_of(tensors), dtype, trellis.device)
        weight.fill(trellis, suh, svh)
        return weight

    @staticmethod
    def codebook_of(tensors: Mapping[str, Tensor]) -> Codebook:
        """From a layer's marker, `mcg` or `mul1`, if it has one."""
        require("mcg" not in tensors or "mul1" not in tensors, "a layer cannot have both the mcg and the mul1 marker")
        name: Codebook = "mcg" if "mcg" in tensors else "mul1" if "mul1" in tensors else "3inst"
        if name != "3inst":
            found = [int(value) % 2**32 for value in tensors[name].flatten()[:2]]
            require(found == [MULTIPLIERS[name]], f"the {name} marker must be {MULTIPLIERS[name]:#x}")
        return name

    def fill(self, trellis: Tensor, suh: Tensor, svh: Tensor, part: int = 0) -> None:
        """One part of one matrix, `stack[expert].fill(...)`, from a checkpoint's padded tensors on any device.

        Old checkpoints' `su` and `sv`, which are int16, may stand for `suh` and `svh`. A stack takes stacks of each.
        """
        require(0 <= part < len(self.parts), f"there is no part {part}")
        own = self.part(part)
        *stack, height, depth, words, _ = own.codes.shape
        shape = (*stack, depth * 8, height, words * 8)
        fits = (trellis.dtype, trellis.shape) == (torch.int16, shape)
        require(fits, f"trellis must be int16 {list(shape)}, not {trellis.dtype} {list(trellis.shape)}")
        for name, target, scales in ("suh", own.suh[..., 0, :], suh), ("svh", own.svh, svh):
            if scales.dtype == torch.int16:
                scales = 1 - 2 * (scales[..., None] >> torch.arange(16, device=scales.device) & 1).flatten(-2)
            require(scales.shape == target.shape, f"{name} must be {list(target.shape)}, not {list(scales.shape)}")
            target.copy_(scales, non_blocking=True)
        own.codes.copy_(repacked(trellis.to(own.codes.device, non_blocking=True)))

    @property
    def bits(self) -> float:
        return self.codes.shape[-2] / 2

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.svh.shape[:-1], sum(self.parts), self.depth))

    def __getitem__(self, index: Any) -> "Trellis":
        """As `Coded`'s. A matrix also takes a slice of rows, within one part and between its blocks of 128."""
        if self.ndim == 3 or index is None:
            return replace(self, codes=self.codes[index], suh=self.suh[index], svh=self.svh[index])
        first, stop, _ = index.indices(len(self))
        for part, size in enumerate(self.parts):
            if 0 <= first < stop <= size and first % BLOCK == 0 and (stop == size or stop % BLOCK == 0):
                return self.part(part)._rows(first, stop - first, 0)
            first, stop = first - size, stop - size
        require(index.indices(len(self))[:2] == (0, len(self)), "these rows cut a block of 128, or span parts")
        return self

    def part(self, index: int) -> "Trellis":
        return self._rows(sum(map(padded, self.parts[:index])), self.parts[index], index)

    def _rows(self, first: int, count: int, part: int) -> "Trellis":
        codes, svh = self.codes.narrow(-4, first // 16, padded(count) // 16), self.svh.narrow(-1, first, padded(count))
        return replace(self, parts=(count,), codes=codes, suh=self.suh.narrow(-2, part, 1), svh=svh)

    def tensors(self) -> list[Tensor]:
        return [each for each in (self.codes, self.suh, self.svh, self.table) if each is not None]

    def inner(self) -> Tensor:
        """A matrix's decoded values, fp16 `[N, K]` with the padding."""
        found = states(self.codes)
        return values(self.codebook, self.bits).to(found.device).index_select(0, found.flatten()).view(found.shape)

    def pieces(self, weights: int = _DECODED) -> Iterator["Trellis"]:
        """A matrix of one part, cut along N."""
        step = max(1, weights // (BLOCK * self.depth)) * BLOCK
        return (self[first : first + step] for first in range(0, len(self), step))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.ndim > 2:
            return torch.stack([self[i].dequantize(dtype) for i in range(len(self))])
        rows = []
        for piece in (piece for part in range(len(self.parts)) for piece in self.part(part).pieces(1 << 22)):
            half = hadamard(piece.inner().to(torch.float64 if dtype == torch.float64 else torch.float32)) * piece.suh
            rows.append((hadamard(half.T) * piece.svh).T[: len(piece), : self.depth].to(dtype or self.dtype))
        return torch.cat(rows)

    def product(self, x: Tensor, *rest: Any) -> Tensor:
        return _product(x, self, *rest)

    def multiply_stack(self, x: Tensor, *rest: Any) -> None:
        _multiply_stack(x, self, *rest)


def inner_product(x: Tensor, part: Trellis, transposed: bool = False) -> Tensor:
    """For the references: fp32 rows by the inner values of a matrix of one part."""
    if not transposed:
        return fixed.decoded_matmul(x, padded(len(part)), lambda rows: part[rows].inner(), [part.codes], part.codebook)
    total, first = x.new_zeros(len(x), padded(part.depth)), 0
    for piece in part.pieces():
        total += fixed.matmul(x[:, first : (first := first + padded(len(piece)))], piece.inner().T.float())
    return total


def part_product(x: Tensor, part: Trellis, transposed: bool = False) -> Tensor:
    """As `inner_product`, with the scales and the transforms."""
    before, after = (part.svh, part.suh[0]) if transposed else (part.suh[0], part.svh)
    rotated = hadamard(F.pad(x, (0, len(before) - x.shape[1])) * before)
    return (hadamard(inner_product(rotated, part, transposed)) * after)[:, : part.shape[transposed]]


@with_kernel("trellis.product")
def _product(
    x: Tensor,
    weight: Trellis,
    bias: Tensor | None,
    fp32: bool,
    lora: Lora | None,
    shrunk: Tensor | None,
    transposed: bool,
) -> Tensor:
    rows, parts = x[:, 0].float(), [weight[0].part(part) for part in range(len(weight.parts))]
    if transposed:
        terms = [part_product(some, part, True) for some, part in zip(rows.split(weight.parts, 1), parts, strict=True)]
        y = sum(terms[1:], terms[0]).contiguous()[:, None]
    else:
        y = torch.cat([part_product(rows, part) for part in parts], 1)[:, None]
    y = y if bias is None else y + bias
    if lora is not None and shrunk is not None:
        expand(y, shrunk, lora, transposed)
    return y if fp32 else y.to(x.dtype)


@with_kernel("trellis.multiply_stack")
def _multiply_stack(x: Tensor, stack: Trellis, *rest: Any) -> None:
    grouped.multiply_stack(x, stack, *rest)
