"""A step's work to hidden states: eagerly, or for decode through CUDA graphs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.engine.pool import Pool
from samebits.engine.scheduler import Work
from samebits.layers.batch import Batch
from samebits.models import Model
from samebits.ops.paging import Paging, page_table, row_arrays, stage, unstage, upload

_SHORTEST_CONTEXT = 2048


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    hidden: Tensor


class Forward:
    """A graph is captured on first use, for a rounded number of rows and a context rounded up to a power of two."""

    def __init__(self, model: Model, pool: Pool, graphs: bool) -> None:
        self.model, self.pool = model, pool
        self.graphs: dict[tuple[int, int], Graph] | None = {} if graphs else None
        self.replays = 0
        if graphs:
            self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(model.device)

    def __call__(self, work: Work) -> Tensor:
        longest = max(span.stop for _, span in work)
        if self.graphs is None or any(len(span) > 1 for _, span in work):
            return self.model(self._batch(upload(self._arrays(work, longest), self.model.device), longest))

        rows = _next_power_of_2(len(work)) if len(work) <= 16 else -(-len(work) // 16) * 16
        longest = max(_SHORTEST_CONTEXT, _next_power_of_2(longest))
        # Padding repeats a real row. It writes the same bits to the same slots, and wakes no other expert.
        arrays = self._arrays(work + work[-1:] * (rows - len(work)), longest)
        host, offsets = stage(arrays, self.model.device)
        if (rows, longest) not in self.graphs:
            inputs = host.to(self.model.device)
            self.graphs[rows, longest] = self._capture(inputs, self._batch(unstage(inputs, offsets, arrays), longest))
        graph = self.graphs[rows, longest]
        graph.inputs.copy_(host, non_blocking=True)
        graph.graph.replay()
        self.replays += 1
        return graph.hidden[: len(work)]

    def _arrays(self, work: Work, longest: int) -> list[NDArray[Any]]:
        tokens = np.frombuffer(b"".join(request.tokens[span.start : span.stop] for request, span in work), np.int32)
        leases = [self.pool.leases[request] for request, _ in work]
        tables = [
            page_table([lease.tables[window] for lease in leases], -(-longest // pages.size))
            for window, pages in self.pool.pages.items()
        ]
        return [tokens, *row_arrays([span for _, span in work]), *tables]

    def _batch(self, tensors: Sequence[Tensor], longest: int) -> Batch:
        tokens, positions, sequences, starts, *tables = tensors
        pagings = {
            window: Paging(positions, sequences, starts, table, self.pool.pages[window].size, longest)
            for window, table in zip(self.pool.pages, tables, strict=True)
        }
        return Batch(tokens, pagings, self.pool.cache)

    def _capture(self, inputs: Tensor, batch: Batch) -> Graph:
        self.model(batch)  # compiles the kernels; running a step twice changes nothing
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache, at a cost to the next prefill.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                hidden = self.model(batch)
            finally:
                graph.capture_end()
        return Graph(graph, inputs, hidden)


def _next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
