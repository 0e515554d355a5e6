"""A step's work to hidden states: eagerly, or for decode through CUDA graphs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.engine.pool import Pool
from samebits.engine.scheduler import Work
from samebits.layers.batch import Batch
from samebits.layers.versions import RowVersions
from samebits.models import Model
from samebits.ops.paging import Paging, page_table, row_arrays, stage, unstage, upload

_SHORTEST_CONTEXT = 2048


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    slots: Tensor | None
    hidden: Tensor


class Forward:
    """A graph is captured on first use, for a rounded number of rows and a context rounded up to a power of two.

    Steps in which no row has an adapter have graphs of their own. The others serve every version.
    """

    def __init__(self, model: Model, pool: Pool, graphs: bool) -> None:
        self.model, self.pool, self.uses_graphs = model, pool, graphs
        self.captures = self.replays = 0
        self._layout = model.rack.layout
        self.forget()

    def forget(self) -> None:
        self.graphs: dict[tuple[int, int, bool], Graph] = {}
        if self.uses_graphs:
            self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.model.device)

    def __call__(self, work: Work) -> tuple[Tensor, RowVersions]:
        longest, layout = max(span.stop for _, span in work), self.model.rack.layout
        versions = {request.version for request, _ in work if request.version}
        eager = not self.uses_graphs or any(len(span) > 1 for _, span in work)
        present = RowVersions(layout, versions, any_version=not eager)
        if eager:
            batch = self._batch(upload(self._arrays(work, longest), self.model.device), longest, present)
            return self.model(batch), batch.versions

        if layout is not self._layout:
            self.forget()
            self._layout = layout
        rows = _next_power_of_2(len(work)) if len(work) <= 16 else -(-len(work) // 16) * 16
        longest = max(_SHORTEST_CONTEXT, _next_power_of_2(longest))
        # Padding repeats a real row. It writes the same bits to the same slots, and wakes no other expert.
        arrays = self._arrays(work + work[-1:] * (rows - len(work)), longest)
        (host, offsets), key = stage(arrays, self.model.device), (rows, longest, bool(versions))
        if key not in self.graphs:
            inputs = host.to(self.model.device)
            self.graphs[key] = self._capture(inputs, self._batch(unstage(inputs, offsets, arrays), longest, present))
        graph = self.graphs[key]
        graph.inputs.copy_(host, non_blocking=True)
        graph.graph.replay()
        self.replays += 1
        return graph.hidden[: len(work)], RowVersions(layout, versions, graph.slots).rows(slice(len(work)))

    def _arrays(self, work: Work, longest: int) -> list[NDArray[Any]]:
        tokens = np.frombuffer(b"".join(request.tokens[span.start : span.stop] for request, span in work), np.int32)
        leases = [self.pool.leases[request] for request, _ in work]
        tables = [
            page_table([lease.tables[window] for lease in leases], -(-longest // pages.size))
            for window, pages in self.pool.pages.items()
        ]
        positions, sequences, starts = row_arrays([span for _, span in work])
        slots = np.array([request.version.slot if request.version else 0 for request, _ in work], np.int32)
        return [tokens, slots[sequences], positions, sequences, starts, *tables]

    def _batch(self, tensors: Sequence[Tensor], longest: int, present: RowVersions) -> Batch:
        tokens, slots, positions, sequences, starts, *tables = tensors
        pagings = {
            window: Paging(positions, sequences, starts, table, self.pool.pages[window].size, longest)
            for window, table in zip(self.pool.pages, tables, strict=True)
        }
        return Batch(tokens, pagings, self.pool.cache, replace(present, slots=slots if present.versions else None))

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
        self.captures += 1
        return Graph(graph, inputs, batch.versions.slots, hidden)


def _next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
