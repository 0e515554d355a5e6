"""The small modules: embedding, norm and RoPE."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samebits import ops
from samebits.layers.batch import Batch, Stream
from samebits.layers.storage import room_for
from samebits.layers.weights import Op, frozen
from samebits.ops.formats import Rows
from samebits.ops.rounding import Rounding


class Embedding(Op):
    def __init__(self, name: str, tokens: int, width: int, dtype: torch.dtype) -> None:
        super().__init__(name)
        self.weight = frozen(tokens, width, dtype=dtype)

    def forward(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.weight)


class Norm(Op):
    """RMSNorm that scales by `weight + offset`; with `bias`, LayerNorm. Some checkpoints store these in fp32."""

    def __init__(self, name: str, width: int, eps: float, offset: float = 0.0, bias: bool = False) -> None:
        super().__init__(name)
        self.weight = frozen(width, dtype=torch.float32)
        self.bias = frozen(width, dtype=torch.float32) if bias else None
        self.eps, self.offset = eps, offset

    def forward(self, x: Tensor, residual: Tensor | None, emit: ops.Rounded | None) -> tuple[Tensor, Tensor]:
        return ops.add_norm(x, residual, self.weight, self.eps, self.offset, emit=emit)

    def enter(self, stream: Stream, rounding: Rounding | None = None) -> Stream:
        emit = room_for(rounding, stream.branch, len(self.weight))
        x, residual = self(stream.branch, stream.residual, emit)
        return stream._replace(branch=x, residual=residual, rounded=emit)

    def per_head(self, batch: Batch) -> ops.HeadNorm:
        bias = None if self.bias is None else batch.versions.vector(f"{self.name}.bias", self.bias)
        return ops.HeadNorm(batch.versions.vector(f"{self.name}.weight", self.weight), self.eps, self.offset, bias)


class Operands(Op):
    """Norms, turns and rounds projected heads, stores those that are keys, and returns the others."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        super().__init__(name)
        self.dtype = dtype

    def forward(self, *parts: ops.Heads) -> list[Rows]:
        return ops.norm_rope_store(parts, self.dtype)


class RopeTable(NamedTuple):
    frequencies: Tensor
    gain: float
    length: int  # of the longest sequence that it is meant for
    behind: int = 0  # a row turns by its position less this


class Rotary(nn.Module):
    """RoPE's tables, made for each batch: for a million positions, stored ones would take hundreds of MB."""

    def __init__(self, tables: Sequence[RopeTable]) -> None:
        super().__init__()

        def constant(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.float32).view(len(tables), 1, -1)

        self.frequencies = constant([table.frequencies.tolist() for table in tables])
        self.gains = constant([table.gain for table in tables]) if any(table.gain != 1 for table in tables) else None
        self.behind = constant([table.behind for table in tables]) if any(table.behind for table in tables) else None

    def forward(self, positions: Tensor) -> list[ops.Rope]:
        angles = (positions[:, None] if self.behind is None else positions[:, None] - self.behind) * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        return list(map(ops.Rope, *((cos, sin) if self.gains is None else (cos * self.gains, sin * self.gains))))
