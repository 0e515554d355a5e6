"""Embedding, norm, linear and rotary tables."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samebits import ops
from samebits.layers.weights import Op, Packing, Slot, frozen


class Embedding(Op):
    def __init__(self, name: str, tokens: int, width: int, dtype: torch.dtype) -> None:
        super().__init__(name)
        self.weight = frozen(tokens, width, dtype=dtype)

    def slots(self, packing: Packing) -> dict[str, Slot]:
        return {f"{self.name}.weight": Slot.whole(self.weight)}

    def forward(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.weight)


class Norm(Op):
    """RMSNorm that scales by `weight + offset`."""

    def __init__(self, name: str, width: int, eps: float, offset: float, dtype: torch.dtype) -> None:
        super().__init__(name)
        self.weight = frozen(width, dtype=dtype)
        self.eps, self.offset = eps, offset

    def slots(self, packing: Packing) -> dict[str, Slot]:
        return {f"{self.name}.weight": Slot.whole(self.weight)}

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return ops.add_norm(x, residual, self.weight, self.eps, self.offset)


class Linear(Op):
    """The projections `outputs` (name: width) of one input, as a single matrix."""

    def __init__(
        self,
        scope: str,
        inputs: int,
        outputs: Mapping[str, int],
        dtype: torch.dtype,
        bias: bool = False,
        gate: ops.Gate | None = None,
    ) -> None:
        super().__init__(f"{scope}.{'+'.join(outputs)}")
        self.scope, self.outputs, self.gate = scope, outputs, gate
        self.weight = frozen(sum(outputs.values()), inputs, dtype=dtype)
        self.bias = frozen(len(self.weight), dtype=dtype) if bias else None

    def slots(self, packing: Packing) -> dict[str, Slot]:
        outputs = {"gate_up_proj": len(self.weight)} if self.gate and packing.gate_up else self.outputs
        return {
            f"{self.scope}.{name}.{kind}": Slot.whole(rows)
            for kind, tensor in self.named_parameters()
            for name, rows in zip(outputs, tensor.split(list(outputs.values())), strict=True)
        }

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias, gate=self.gate)


class Rotary(nn.Module):
    """RoPE's tables, made for each batch: for a million positions, stored ones would take hundreds of MB."""

    def __init__(self, frequencies: Tensor, gain: float) -> None:
        super().__init__()
        self.frequencies = frozen(len(frequencies), dtype=torch.float32)
        self.frequencies.copy_(frequencies)
        self.gain = gain

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)
