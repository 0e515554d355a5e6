"""Frozen weights that stay packed. `linear` and `experts` take them in place of tensors."""

from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from samebits.ops.rounding import Rounding


class Coded(ABC):
    """Stands for a matrix `[N, K]`, or a stack of them, in `dtype`."""

    dtype: torch.dtype
    rounding: Rounding | None

    @property
    @abstractmethod
    def shape(self) -> torch.Size: ...

    @abstractmethod
    def __getitem__(self, index: Any) -> Self:
        """A view. `None` makes a stack of one, and an integer or a slice picks from a stack."""

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """All that it stores."""

    @abstractmethod
    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def __len__(self) -> int:
        return self.shape[0]


class Transformed(Coded):
    """A format whose products also transform their inputs and outputs, and so have bodies of their own."""

    @abstractmethod
    def product(self, x: Tensor, *rest: Any) -> Tensor:
        """`matmul.product` by this stack: `rest` is `bias, fp32, lora, shrunk, transposed`."""

    @abstractmethod
    def multiply_stack(self, x: Tensor, *rest: Any) -> None:
        """`grouped.multiply_stack` by this stack: `rest` is `first, pairs, out, lora, shrunk, spread, transposed`."""


Weight = Tensor | Coded


def rounding_of(weight: Weight) -> Rounding | None:
    return weight.rounding if isinstance(weight, Coded) else None


def trainable(weight: Weight) -> Tensor | None:
    """What autograd takes as an op's input."""
    return weight if isinstance(weight, Tensor) else None
