"""From bit strings to values: the trellis that exllamav3 and b12x share, and their codebooks.

A checkpoint has a ring of bits for each tile of 16 x 16 weights, and a weight's *state* is a window of 16 of them. Here
each ring is cut into 8 *strips* of 32 weights, which are 16 inputs of 2 outputs. A word holds 16 bits from each of
two strips that are 64 inputs apart, so that a thread decodes its share of a tensor-core operand from its own words
and one of its neighbour's.
"""

import functools
from typing import Literal

import torch
from torch import Tensor

Codebook = Literal["3inst", "mcg", "mul1", "lut_e4m3"]

BLOCK = 128  # of the Hadamard transforms
MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D, "lut_e4m3": 0x3FA7D929}
INCREMENTS = {"3inst": 64248484, "mcg": 0, "mul1": 0, "lut_e4m3": 0xC928FD8E}
_WHOLE = tuple(range(1, 9))
RATES = {"3inst": _WHOLE, "mcg": _WHOLE, "mul1": (*_WHOLE, 1.5, 2.5, 3.5), "lut_e4m3": (2, 3, 4)}


def repacked(trellis: Tensor) -> Tensor:
    """A checkpoint's int16 `[..., K / 16, N / 16, 16 * bits]` as int32 `[..., N / 16, K / 128, 2 * bits, 32]`."""
    *stack, depth, height, length = trellis.shape
    rings = trellis.unflatten(-1, (-1, 2)).flip(-1).reshape(-1, depth // 8, 2, 4, height, 8, length // 8)
    words = rings.permute(0, 4, 1, 6, 5, 3, 2).contiguous().view(torch.int32)
    return words.view(*stack, height, depth // 8, length // 8, 32)


def states(codes: Tensor) -> Tensor:
    """int32 `[N, K]`, for a matrix that is `repacked`."""
    height, depth, words, _ = codes.shape
    halves = codes.view(torch.int16).int() & 0xFFFF
    windows = torch.cat([halves[:, :, -1:].roll(8, -1), halves[:, :, :-1]], 2) << 16 | halves
    ends = torch.arange(1, 33, dtype=torch.int32, device=codes.device) * words // 2
    found = windows.index_select(2, (ends - 1) // 16) >> (-ends % 16)[:, None] & 0xFFFF
    if not found.is_cpu:
        return _as_matrix(found)
    order = _as_matrix(torch.arange(16 * BLOCK).view(1, 1, -1)).flatten()
    found = found.view(torch.float32).view(height * depth, -1).index_select(1, order)  # a tenth of a permutation's time
    return found.view(torch.int32).view(height, depth, 16, BLOCK).transpose(1, 2).reshape(height * 16, -1)


def _as_matrix(found: Tensor) -> Tensor:
    height, depth = found.shape[:2]
    # The axes after `depth`: a strip's positions (4, 2, 2, 2), a ring's strips (8), and the tiles along K (4, 2).
    found = found.view(height, depth, 4, 2, 2, 2, 8, 4, 2).permute(0, 3, 6, 1, 8, 7, 4, 2, 5)
    return found.reshape(height * 16, depth * BLOCK)


@functools.cache
def compact_table() -> Tensor:
    """`lut_e4m3`'s 4,096 bytes: for each 16 ranks, the commonest E4M3 code of their normal quantiles."""
    quantiles = 1.5 * torch.special.ndtri((torch.arange(65536, dtype=torch.float64, device="cpu") + 0.5) / 65536)
    codes = quantiles.to(torch.float8_e4m3fn).view(torch.uint8).long().view(-1, 16)
    counts = codes.new_zeros(4096, 256).scatter_add_(1, codes * (codes != 0x80), torch.ones_like(codes))
    return counts.argmax(1).to(torch.uint8)


@functools.cache
def full_table(bits: int) -> Tensor:
    """`lut_e4m3`'s byte for each state."""
    state, width = torch.arange(65536, device="cpu"), 16 - bits
    mixed = state >> bits ^ state >> bits + 11
    p = (MULTIPLIERS["lut_e4m3"] * ((mixed ^ mixed << 11) % 2**width) + INCREMENTS["lut_e4m3"]) % 2**32
    mirrored = sum((state >> bit & 1) << bits - 1 - bit for bit in range(bits))
    return compact_table()[((p >> 32 - bits ^ mirrored) << width | p % 2**width) >> 4]


@functools.cache
def values(codebook: Codebook, bits: float) -> Tensor:
    """The fp16 value of each state."""
    if codebook == "lut_e4m3":
        return full_table(int(bits)).view(torch.float8_e4m3fn).half()
    p = (MULTIPLIERS[codebook] * torch.arange(65536, device="cpu") + INCREMENTS[codebook]).int()
    if codebook == "mul1":
        return ((p.view(torch.uint8).view(-1, 4).sum(1) + 1024).double() * (887 / 131072) - 10.3828125).half()
    halves = (p.view(torch.int16) & ~0x7000 ^ 0x3B60).view(torch.float16).float()
    return (halves[::2] + halves[1::2]).half()


def hadamard(x: Tensor, size: int = BLOCK) -> Tensor:
    """The orthonormal Sylvester transform of each run of `size` along the last dimension."""
    runs = x.reshape(-1, size)
    for _ in range(size.bit_length() - 1):
        even, odd = runs[:, ::2], runs[:, 1::2]
        runs = torch.cat([even + odd, even - odd], 1)
    return (runs * size**-0.5).view(x.shape)
