"""Sums whose bits do not depend on the order or the grouping of their terms.

The exponents of fp32 are cut into fixed *bins* of 32 bits, so a term is exactly two integer digits in adjacent bins.
Each element of a sum keeps the bin of its largest term, its *top*, and one integer *limb* for that bin and for the one
below. Lower digits are dropped, and no limb carries into another, so a limb is always the sum of the same digits.
This is binned summation (Demmel and Nguyen), with a top for each element: no bound on the terms is needed beforehand.

What is dropped of a term is under 2^-32 of the element's largest. An element takes 2^27 terms.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel

TOP_BITS, SPOILED = 4, 15  # the top after a term that is not finite
UNIT = -150  # the exponent of bin 0's last bit
_BLOCK = 1 << 17  # terms at a time on CPU, which then stay in its cache

Limbs = tuple[Tensor, Tensor, Tensor]  # top, high, low


class ExactSum(NamedTuple):
    """A running sum of fp32 tensors, in 16 bytes an element. All zeros is the empty sum."""

    high: Tensor  # int64: the upper limb, with the top in its last 4 bits
    low: Tensor  # int64

    @classmethod
    def zeros(cls, shape: Sequence[int], device: torch.device | str) -> "ExactSum":
        return cls(*(torch.zeros(tuple(shape), dtype=torch.int64, device=device) for _ in cls._fields))

    @property
    def shape(self) -> torch.Size:
        return self.high.shape

    @property
    def top(self) -> Tensor:
        return self.high & SPOILED

    def limbs_under(self, top: Tensor) -> tuple[Tensor, Tensor]:
        """Its limbs for the bin `top`, which is not below its own, and for the one before. Those of two sums add."""
        return _under(_limbs(self), top)

    @classmethod
    def of_limbs(cls, top: Tensor, high: Tensor, low: Tensor) -> "ExactSum":
        return cls(high << TOP_BITS | top, low)

    def at(self, index: Any) -> "ExactSum":
        """Some elements. As with a tensor, integers and slices give a view."""
        return ExactSum(self.high[index], self.low[index])

    def add(self, terms: Tensor) -> None:
        """Add each of `terms [count, *shape]`. The sum must be contiguous."""
        require(terms.shape[1:] == self.shape, "terms must be [count, *shape of the sum]")
        if terms.numel():
            _add(terms.reshape(len(terms), -1), ExactSum(self.high.view(-1), self.low.view(-1)))

    def add_at(self, index: Any, terms: Tensor) -> None:
        """`add` to the elements that `index` picks, none of them twice."""
        some = ExactSum(*(words.contiguous() for words in self.at(index)))
        some.add(terms)
        self.high[index], self.low[index] = some

    def merge(self, other: "ExactSum") -> None:
        """Add all the terms that `other` has had."""
        _deposit(self, _limbs(other))

    def value(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """NaN where a term was not finite."""
        return _value(self.high.contiguous(), self.low.contiguous(), dtype)


def exact_total(terms: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The sum along the first dimension."""
    total = ExactSum.zeros(terms.shape[1:], terms.device)
    total.add(terms)
    return total.value(dtype)


def _limbs(total: ExactSum) -> Limbs:
    return total.top, total.high >> TOP_BITS, total.low


def _power_of_2(exponent: Tensor) -> Tensor:
    return ((exponent + 1023) << 52).view(torch.float64)


def _under(limbs: Limbs, top: Tensor) -> tuple[Tensor, Tensor]:
    own, high, low = limbs
    return high * (level := own == top), torch.where(level, low, high * (own + 1 == top))


def _deposit(total: ExactSum, limbs: Limbs) -> None:
    top = torch.maximum(total.top, limbs[0])
    (high, low), (more_high, more_low) = total.limbs_under(top), _under(limbs, top)
    torch.add(low, more_low, out=total.low)
    torch.bitwise_or(high + more_high << TOP_BITS, top, out=total.high)


@with_kernel("exact.add")
def _add(terms: Tensor, total: ExactSum) -> None:
    """Digits are whole numbers that fp32 holds, and few enough that float64 adds them without rounding."""
    for some in terms.split(_BLOCK):
        step = max(1, 4 * _BLOCK // max(4, len(some)))
        for first in range(0, some.shape[1], step):
            block = some[:, first : first + step].float()
            top = _raise_top(own := total.at(slice(first, first + step)), block)
            root = (127 - UNIT // 2 - 16 * top).clamp_(min=0).mul_(1 << 23).view(torch.float32)  # of the bin's scale
            scaled = (block * root).mul_(root)
            rest = scaled.frac()  # several times as fast as `trunc`
            scaled.sub_(rest)
            rest.mul_(2.0**32).sub_(rest.frac())
            for words, digits, shift in (own.high, scaled, TOP_BITS), (own.low, rest, 0):
                digits = digits[0] if len(digits) == 1 else digits.sum(0, dtype=torch.float64)
                words.add_(digits.nan_to_num_(0, 0, 0).long(), alpha=1 << shift)


def _raise_top(total: ExactSum, terms: Tensor) -> Tensor:
    """Make room for these terms, and return the tops as int32. Few elements that hold anything have to move."""
    largest = terms.view(torch.int32) & 0x7FFFFFFF
    exponent = (largest[0] if len(terms) == 1 else largest.amax(0)) >> 23
    old = total.high.int().bitwise_and_(SPOILED)
    top = torch.maximum((exponent + 23 >> 5).add_(exponent + 1 >> 8, alpha=SPOILED - 8), old)
    moved = torch.from_numpy(np.flatnonzero((top.numpy() != old.numpy()) & ((total.high | total.low).numpy() != 0)))
    if len(moved):
        high, total.low[moved] = total.at(moved).limbs_under(top[moved])
        total.high[moved] = high << TOP_BITS | old[moved]
    total.high.add_(top - old)
    return top


@with_kernel("exact.value")
def _value(words: Tensor, low: Tensor, dtype: torch.dtype) -> Tensor:
    return fixed.in_blocks(partial(_rounded, dtype), words.view(-1), low.view(-1)).view(words.shape)


def _rounded(dtype: torch.dtype, words: Tensor, low: Tensor) -> Tensor:
    top, high, _ = _limbs(ExactSum(words, low))
    value = low.double().mul_(2.0**-32).add_(high).mul_(_power_of_2(UNIT + 32 * top))
    value.masked_fill_(top == SPOILED, torch.nan)
    return value if dtype == torch.float64 else value.float().to(dtype)
