"""The hyper-connection before a sublayer, or before the head."""

import torch
from torch import Tensor

from samebits import ops
from samebits.layers.basic import Norm
from samebits.layers.batch import Stream
from samebits.layers.storage import room_for
from samebits.layers.weights import Op, Packing, Slot, frozen
from samebits.ops import limits
from samebits.ops.rounding import Rounding


class HyperNorm(Op):
    """Stands where a `Norm` would: takes in the last sublayer's output, and gives the next one's normed input."""

    def __init__(self, prefix: str, norm: Norm, streams: int, eps: float, iterations: int, last: bool = False) -> None:
        super().__init__(f"{prefix}fn")
        self.prefix, self.norm, self.streams, self.eps, self.iterations = prefix, norm, streams, eps, iterations
        count = streams if last else streams * (streams + 2)
        self.fn = frozen(count, streams * len(norm.weight), dtype=torch.float32)
        self.base, self.scale = frozen(count, dtype=torch.float32), frozen(1 if last else 3, dtype=torch.float32)

    def check_gpu(self) -> None:
        limits.check_streams(self.streams)

    def slots(self, packing: Packing) -> dict[str, Slot]:
        return {self.prefix + name: Slot.whole(weight) for name, weight in self.named_parameters(recurse=False)}

    def forward(self, stream: Stream, emit: ops.Rounded | None) -> tuple[Tensor, Tensor, Tensor]:
        if stream.residual is None or stream.shares is None:
            streams = stream.branch[:, None].repeat(1, self.streams, 1)
        else:
            streams = ops.hyper_write(stream.residual, stream.branch, stream.shares)
        hyper = ops.Hyper(self.fn, self.base, self.scale, self.eps, self.iterations)
        return streams, *ops.hyper_read(streams, hyper, self.norm.weight, self.norm.eps, emit=emit)

    def enter(self, stream: Stream, rounding: Rounding | None = None) -> Stream:
        emit = room_for(rounding, stream.branch, len(self.norm.weight))
        streams, x, shares = self(stream, emit)
        return stream._replace(branch=x, residual=streams, shares=shares, rounded=emit)
