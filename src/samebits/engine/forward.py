"""Runs of tokens through a network, over the pool: eagerly, or as a CUDA graph."""

import atexit
import weakref
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from samebits.engine.graphs import Graphs
from samebits.engine.pool import Pool
from samebits.layers.batch import Batch, Window
from samebits.layers.versions import RowVersions, Version
from samebits.models import Model
from samebits.ops.paging import Paging, page_table, row_arrays
from samebits.parallel.dispatch import Room

SHORTEST_CONTEXT = 2048
# A step that prefills no more than this is launched by a graph, as launching would take longer than running it.
# Padding would multiply the traffic between the experts' ranks, so there the limit is the size of a decode step.
MIXED_ROWS, SPREAD_ROWS = 1024, 256
MIXED_PAIRS = 1 << 26  # rows times context, which bounds the scratch that graphs hold


class Mode(IntEnum):
    DECODE = 0  # a graph in which each row is a sequence of its own
    MIXED = 1  # a graph for any runs
    EAGER = 2


class Shape(NamedTuple):
    """How a step runs. Any shape that is at least as large in each field serves the same work. Zeros mean no work."""

    mode: int = Mode.DECODE  # a graph has the shape as its key
    rows: int = 0  # an eager step is not padded to them
    context: int = 0  # above every position
    adapted: int = 0  # 1 if a row has an adapter. Such a graph serves every version

    @classmethod
    def graphed(cls, rows: int, context: int, adapted: bool = False, mode: Mode = Mode.DECODE) -> "Shape":
        if mode == Mode.MIXED:
            step = 64 if rows <= 256 else 128
        else:
            step = _next_power_of_2(rows) if rows <= 16 else 16 if rows <= 256 else 64
        return cls(mode, -(-rows // step) * step, max(SHORTEST_CONTEXT, _next_power_of_2(context)), int(adapted))

    @property
    def eager(self) -> bool:
        return self.mode == Mode.EAGER


class Run(NamedTuple):
    """Consecutive positions of one sequence."""

    tokens: "array[int]"
    span: range
    tables: Mapping[Window, Sequence[int]]
    version: Version | None = None


class Forward:
    """In a graph that decodes, each row is a sequence of its own, with a copy of its page table.

    All keys are written before any is read, so those graphs also verify drafts, of any lengths. A step has at most
    `sequences` runs.
    """

    def __init__(self, model: Model, pool: Pool, graphs: bool, sequences: int) -> None:
        # gloo goes through the host, which a graph cannot.
        graphs &= not any(group.on_host and not group.alone for group in (model.mesh.tensor, model.mesh.experts))
        self.model, self.pool, self.graphs = model, pool, Graphs(model.device, graphs)
        self._layout, self._sequences = model.rack.layout, sequences
        if self.graphs.used and not model.mesh.world.alone:  # NCCL cannot shut down while a graph has its collectives
            atexit.register(_forget, weakref.ref(self.graphs))

    def shape(self, runs: Sequence[Run], prefills: bool = False) -> Shape:
        rows, context = sum(len(run.span) for run in runs), max(run.span.stop for run in runs)
        adapted = any(run.version for run in runs)
        if not self.graphs.used:
            return Shape(Mode.EAGER, rows, context, int(adapted))
        if prefills:
            return self.fitted(Shape(Mode.MIXED, rows, context, int(adapted)))
        return Shape.graphed(rows, context, adapted)

    def fitted(self, shape: Shape) -> Shape:
        """A shape that prefills is rounded up to a graph's size, or is eager if no graph is that large."""
        if shape.mode != Mode.MIXED:
            return shape
        graphed = Shape.graphed(shape.rows, shape.context, bool(shape.adapted), Mode.MIXED)
        return graphed if self.mixes(graphed) else shape._replace(mode=Mode.EAGER)

    def mixes(self, shape: Shape) -> bool:
        """Whether a graph of this size is worth having for steps that prefill."""
        most = MIXED_ROWS if self.model.mesh.experts.alone else SPREAD_ROWS
        return shape.rows <= most and shape.rows * shape.context <= MIXED_PAIRS

    def idle(self, span: range = range(1)) -> Run:
        """A run that touches only the spare pages."""
        tables = {window: [pages.count] * -(-span.stop // pages.size) for window, pages in self.pool.pages.items()}
        return Run(array("i", [0] * len(span)), span, tables)

    def __call__(
        self,
        name: str,
        network: Callable[..., Sequence[Tensor]],
        runs: Sequence[Run],
        shape: Shape,
        tensors: Sequence[Tensor] = (),
        drawn: Tensor | None = None,
    ) -> tuple[list[Tensor], RowVersions]:
        """`network(batch, *tensors)`, and the rows' versions. Each tensor, in or out, has a row for each token.

        A graph that decodes can take `drawn` tokens, which are on the device, in place of the runs' own.
        """
        layout, versions = self.model.rack.layout, {run.version for run in runs if run.version}
        # Other ranks' rows come to this one's experts, with their versions. A draft has its experts to itself.
        spread = name == "model" and not self.model.mesh.experts.alone
        versions = set(self.model.rack.live.values()) if spread and shape.adapted else versions
        if layout is not self._layout:
            self.graphs.forget()
            self._layout = layout
        rows, present = sum(len(run.span) for run in runs), RowVersions(layout, versions)
        longest = max(run.span.stop for run in runs) if shape.eager else shape.context
        adapted, roomed = bool(versions if shape.eager else shape.adapted), spread and not shape.eager

        def function(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
            tokens, slots, positions, sequences, starts, *tables = inputs[len(tensors) :]
            room = Room(tokens.new_zeros(1), tables.pop()) if roomed else None
            pagings = {
                window: Paging(positions, sequences, starts, table, self.pool.pages[window].size, longest)
                for window, table in zip(self.pool.pages, tables, strict=True)
            }
            seen = replace(present, slots=slots if adapted else None, any_version=not shape.eager)
            results = network(Batch(tokens, pagings, self.pool.cache, seen, room=room), *inputs[: len(tensors)])
            results = [*results, room.overflow] if room else results
            return [*results, slots] if adapted else results

        arrays = self._arrays(runs, longest, shape)
        arrays += [_originals(rows, shape.rows)] if roomed else []
        key = None if shape.eager else shape
        results = [x[:rows] for x in self.graphs.run(name, key, function, arrays, tensors, drawn)]
        slots = results.pop() if adapted else None
        # NCCL's watchdog sees no collective in a graph. By this one, a lost rank still ends the wait.
        if roomed and self.model.mesh.stage.most(results.pop()).item():
            return self(name, network, runs, shape._replace(mode=Mode.EAGER), tensors)
        return results, replace(present, slots=slots if versions else None)

    def _arrays(self, runs: Sequence[Run], longest: int, shape: Shape) -> list[NDArray[Any]]:
        count = len(runs)
        if shape.mode == Mode.MIXED:
            # An idle run pads the rows, and sequences without rows follow it. Their number is odd, unlike the rows'.
            runs = [*runs, self.idle(range(shape.rows - sum(len(run.span) for run in runs)))]
            count = min(shape.rows, self._sequences) + 1 | 1
        tokens = np.frombuffer(b"".join(run.tokens for run in runs), np.int32)
        tables = [
            page_table([run.tables[window] for run in runs], -(-longest // pages.size), count)
            for window, pages in self.pool.pages.items()
        ]
        positions, sequences, starts = row_arrays([run.span for run in runs])
        slots = np.array([run.version.slot if run.version else 0 for run in runs], np.int32)[sequences]
        if shape.mode == Mode.MIXED:
            starts = np.pad(starts, (0, count - len(runs)), constant_values=shape.rows)
        if shape.mode != Mode.DECODE or shape.rows == len(runs):
            return [tokens, slots, positions, sequences, starts, *tables]
        # Padding repeats a real row. It writes the same bits to the same slots, and wakes no other expert.
        starts, rows = np.arange(shape.rows + 1, dtype=np.int32), _originals(len(tokens), shape.rows)
        return [tokens[rows], slots[rows], positions[rows], starts[:-1], starts, *(t[sequences[rows]] for t in tables)]


def _originals(rows: int, padded: int) -> NDArray[np.int32]:
    return np.minimum(np.arange(padded, dtype=np.int32), rows - 1)


def _forget(graphs: "weakref.ref[Graphs]") -> None:
    if alive := graphs():
        alive.forget()


def _next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
