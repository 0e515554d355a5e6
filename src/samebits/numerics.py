"""The settings that may change bits."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Numerics:
    """Results are equal bit for bit under one `Numerics`. `Numerics()` rounds nothing below the model's dtype.

    `kv` and `index` round the KV cache and the indexer's operands, in the family's own layout, on every path.
    `activations` rounds the inputs of FP8, MXFP8 and MXFP4 matrices.
    `latent_eps` is for the norms of MLA's two latents; by default it is the config's `rms_norm_eps`, whereas
    transformers always takes 1e-6. `span` is the aligned block of positions that forms one term of a sum over tokens.
    Only gradients and losses have such sums.
    """

    kv: Literal["fp8"] | None = None
    index: Literal["fp8", "mxfp4"] | None = None
    activations: Literal["fp8"] | None = None
    latent_eps: float | None = None
    span: int = 512

    def __post_init__(self) -> None:
        if self.kv not in (None, "fp8"):
            raise ValueError(f"kv must be None or 'fp8', not {self.kv!r}")
        if self.index not in (None, "fp8", "mxfp4"):
            raise ValueError(f"index must be None, 'fp8' or 'mxfp4', not {self.index!r}")
        if self.activations not in (None, "fp8"):
            raise ValueError(f"activations must be None or 'fp8', not {self.activations!r}")
        if self.latent_eps is not None and not self.latent_eps > 0:
            raise ValueError(f"latent_eps must be positive, not {self.latent_eps!r}")
        if not isinstance(self.span, int) or self.span <= 0 or self.span % 128:
            raise ValueError(f"span must be a positive multiple of 128, not {self.span!r}")
