"""Rows that are rounded to FP8 or FP4 and stored packed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

FP8_MAX, FP8_LEAST = 448.0, 1e-4  # the second is a floor on a group's largest magnitude
FP4_MAX, FP4_LEAST = 6.0, 6.0 * 2.0**-126
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Format(NamedTuple):
    """A group's scale is its largest magnitude over the format's; values are divided by it and rounded to even."""

    codes: Literal["e4m3", "e2m1"]  # e2m1 holds two to a byte, the even channel low
    group: int = 0  # channels for each scale; with 0, values are only clamped and rounded
    scale: Literal["fp32", "power of 2", "e8m0"] = "fp32"  # the last two are rounded up, and e8m0 takes one byte
    plain: int = 0  # the last channels, which keep the model's dtype


@dataclass(frozen=True, eq=False)
class Packed:
    """Stands for a tensor of `shape` and `dtype`. Its three planes are stored apart, so that each stays aligned.

    Gradients pass straight through the rounding, by way of `link`: a tensor of that shape whose values mean nothing.
    """

    format: Format
    dtype: torch.dtype
    codes: Tensor  # uint8
    scales: Tensor | None
    plain: Tensor | None
    link: Tensor | None = None

    @classmethod
    def empty(cls, shape: tuple[int, ...], format: Format, dtype: torch.dtype, device: torch.device | str) -> "Packed":
        rounded = shape[-1] - format.plain

        def plane(width: int, kind: torch.dtype) -> Tensor:
            return torch.empty(*shape[:-1], width, dtype=kind, device=device)

        if rounded % (format.group or 1) or (format.codes == "e2m1" and (not format.group or format.group % 2)):
            raise ValueError(f"{rounded} channels cannot be stored as {format}")
        scale_dtype = torch.uint8 if format.scale == "e8m0" else torch.float32
        return cls(
            format,
            dtype,
            plane(rounded // (2 if format.codes == "e2m1" else 1), torch.uint8),
            plane(rounded // format.group, scale_dtype) if format.group else None,
            plane(format.plain, dtype) if format.plain else None,
            stand_in(shape, dtype, device) if torch.is_grad_enabled() else None,
        )

    @property
    def shape(self) -> torch.Size:
        rounded = self.codes.shape[-1] * (2 if self.format.codes == "e2m1" else 1)
        return torch.Size((*self.codes.shape[:-1], rounded + self.format.plain))

    def __len__(self) -> int:
        return len(self.codes)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        """The rows that `function`, which must leave the last dimension alone, picks from each plane, with no link."""
        scales, plain = (None if plane is None else function(plane) for plane in (self.scales, self.plain))
        return replace(self, codes=function(self.codes), scales=scales, plain=plain, link=None)


Rows = Tensor | Packed


def stand_in(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """A tensor that takes no memory, and is no view."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


def planes(rows: Rows) -> list[Tensor]:
    return [rows] if isinstance(rows, Tensor) else [p for p in (rows.codes, rows.scales, rows.plain) if p is not None]


def pack(x: Tensor, format: Format) -> Packed:
    """Round `x` along its last dimension. `norm_rope_store` does the same on a GPU, in its own launch."""
    packed, source, x = Packed.empty(x.shape, format, x.dtype, x.device), x, x.detach()
    values = x[..., : x.shape[-1] - format.plain].float()
    most, least = (FP8_MAX, FP8_LEAST) if format.codes == "e4m3" else (FP4_MAX, FP4_LEAST)
    if packed.scales is not None:
        groups = values.unflatten(-1, (-1, format.group))
        scales = groups.abs().amax(-1).clamp(min=least) * (1 / most)
        if format.scale != "fp32":
            scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        packed.scales.copy_(scales.view(torch.int32) >> 23 if format.scale == "e8m0" else scales)
        values = (groups / scales[..., None]).flatten(-2)
    if format.codes == "e4m3":
        packed.codes.copy_(values.clamp(-most, most).to(torch.float8_e4m3fn).view(torch.uint8))
    else:
        size, codes = values.abs(), values.signbit().to(torch.uint8) * 8
        for code, (below, above) in enumerate(zip(_FP4_VALUES, _FP4_VALUES[1:], strict=False)):  # noqa: RUF007
            codes += size >= (below + above) / 2 if code % 2 else size > (below + above) / 2
        packed.codes.copy_(codes[..., ::2] | codes[..., 1::2] << 4)
    if packed.plain is not None:
        packed.plain.copy_(x[..., -format.plain :])
    return replace(packed, link=source) if source.requires_grad else packed


def decode(codes: Tensor, kind: str) -> Tensor:
    """uint8 codes as fp32."""
    if kind == "e4m3":
        return (
            _through_fp16(codes) if codes.is_cpu and codes.numel() > 4096 else codes.view(torch.float8_e4m3fn).float()
        )
    pairs = _pairs(kind, codes.device)
    pairs = pairs.view(torch.int64)[:, 0] if codes.is_cpu else pairs  # a row costs three times as much as a word
    return pairs.index_select(0, codes.flatten().int()).view(torch.float32).view(*codes.shape[:-1], 2 * codes.shape[-1])


def _through_fp16(codes: Tensor) -> Tensor:
    """Ten times as fast as PyTorch's own conversion. Only NaN carries into the exponent's top bit."""
    bits = codes.view(torch.int8).short().mul_(1 << 7).bitwise_and_(~0x4000)
    return bits.bitwise_or_((bits + 0x80).bitwise_and_(0x4000)).view(torch.float16).float().mul_(2.0**8)


@functools.cache
def _pairs(kind: str, device: torch.device) -> Tensor:
    """The two values in each byte."""
    values = range(-8, 8) if kind == "int4" else [*_FP4_VALUES, *(-value for value in _FP4_VALUES)]
    return torch.tensor([[low, high] for high in values for low in values], dtype=torch.float32, device=device)


def decode_scales(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float() if scales.itemsize == 1 else scales.float()


def unpack(rows: Rows, dtype: torch.dtype | None = None) -> Tensor:
    """Code times scale, in fp32, then rounded to `dtype`, by default the rows' own."""
    if isinstance(rows, Tensor):
        return rows.to(dtype or rows.dtype)
    values = decode(rows.codes, rows.format.codes)
    if rows.scales is not None:
        values = (values.unflatten(-1, (-1, rows.format.group)) * decode_scales(rows.scales)[..., None]).flatten(-2)
    values = values if rows.plain is None else torch.cat([values, rows.plain], -1)
    return values.to(dtype or rows.dtype)


def take(rows: Rows, pick: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """Some of the rows, unpacked to `dtype`, as fp32."""
    if isinstance(rows, Tensor) and dtype is None:
        return pick(rows).float()
    return unpack(pick(rows) if isinstance(rows, Tensor) else rows.map(pick), dtype).float()
