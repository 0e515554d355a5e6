"""The settings that may change bits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Numerics:
    """Results are equal bit for bit under one `Numerics`. `Numerics()` rounds nothing below the model's dtype.

    `span` is the aligned block of positions that forms one term of a sum over tokens. No forward pass has such a sum.
    """

    span: int = 512

    def __post_init__(self) -> None:
        if not isinstance(self.span, int) or self.span <= 0 or self.span % 128:
            raise ValueError(f"span must be a positive multiple of 128, not {self.span!r}")
