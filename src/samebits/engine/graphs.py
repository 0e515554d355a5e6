"""CUDA graphs of functions whose inputs are host arrays and device tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.ops.paging import stage, unstage, upload

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    staged: Tensor
    inputs: list[Tensor]  # the tensors, then the arrays
    outputs: list[Tensor]


class Graphs:
    """A graph is captured on first use of its key. Its outputs last until the next call with the same `name`."""

    def __init__(self, device: torch.device, wanted: bool) -> None:
        self.device, self.used = device, wanted and device.type == "cuda"
        self.captures = self.replays = 0
        self.forget()

    def forget(self) -> None:
        self._graphs: dict[Hashable, Graph] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        if self.used:
            self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)

    def run(
        self,
        name: str,
        key: Hashable | None,
        function: Function,
        arrays: Sequence[NDArray[Any]],
        tensors: Sequence[Tensor] = (),
        first: Tensor | None = None,
    ) -> Sequence[Tensor]:
        """`function` of `tensors`, then `arrays`; eagerly if `key` is None. Running it twice must change nothing.

        The key fixes the shapes, except that a tensor may have fewer rows than the first array: its last is repeated.
        `first` is such a tensor, and replaces that array.
        """
        if key is None:
            uploaded = upload(arrays, self.device)
            _fill(uploaded, [] if first is None else [first])
            return function([*tensors, *uploaded])
        tensors, count = [*tensors, *([] if first is None else [first])], len(tensors)
        host, offsets = stage(arrays, self.device)
        if (graph := self._graphs.get((name, key))) is None:
            staged = host.to(self.device)
            inputs = [self._buffer((name, "in", i), len(arrays[0]), each) for i, each in enumerate(tensors[:count])]
            inputs += unstage(staged, offsets, arrays)
            _fill(inputs, tensors)
            captured, outputs = self._capture(name, function, inputs)
            graph = self._graphs[name, key] = Graph(captured, staged, inputs, outputs)
        graph.staged.copy_(host, non_blocking=True)
        _fill(graph.inputs, tensors)
        graph.graph.replay()
        self.replays += 1
        return graph.outputs

    def _buffer(self, role: Hashable, rows: int, like: Tensor) -> Tensor:
        """Graphs share these, which lie outside the memory that a replay may overwrite."""
        shape = rows, *like.shape[1:]
        if (role, shape) not in self._buffers:
            self._buffers[role, shape] = like.new_empty(shape)
        return self._buffers[role, shape]

    def _capture(
        self, name: str, function: Function, inputs: Sequence[Tensor]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        trial = function(inputs)  # compiles the kernels
        outputs = [self._buffer((name, "out", i), len(each), each) for i, each in enumerate(trial)]
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache, at a cost to the next prefill.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                _fill(outputs, function(inputs))
            finally:
                graph.capture_end()
        self.captures += 1
        return graph, outputs


def _fill(buffers: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    for buffer, tensor in zip(buffers, tensors, strict=False):
        if len(tensor) == len(buffer):
            buffer.copy_(tensor)
        else:
            buffer[: len(tensor)], buffer[len(tensor) :] = tensor, tensor[-1]
