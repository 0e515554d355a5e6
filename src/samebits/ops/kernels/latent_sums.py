"""A cache's gradient: each unit's terms, by one of two methods, and their way into the exact sum.

Where a unit's queries read much the same entries, a product over all its (query, head) rows *sweeps* a tile of them.
Where picks are sparse, each query writes a partial for each pick, and these are sorted by entry and added up.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.backend import require
from samebits.ops.entries import Keys
from samebits.ops.exact import ExactSum
from samebits.ops.kernels.exact import deposit, include, nothing
from samebits.ops.kernels.latent_operands import Factors, Queries, fused
from samebits.ops.kernels.latent_plan import Chunk, Step
from samebits.ops.kernels.latent_sweep import TILE, sweep
from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, power_of_2, program
from samebits.ops.kernels.paged import Places, places, slot_of
from samebits.ops.kernels.partials import shuffled


class Collector:
    """Takes one cache's share of each chunk in turn. Terms wait, in the model's dtype, until their round ends."""

    def __init__(self, keys: Keys, steps: Sequence[Step], total: ExactSum) -> None:
        require(all(words.is_contiguous() for words in total), "on a GPU, a cache's gradient must be contiguous")
        self.keys, self.steps, self.total = keys, iter(steps), total
        held = max((step.held + len(step.tiles) for step in steps), default=0)
        self.terms = total.low.new_empty(held, TILE.value, total.shape[2], dtype=keys.cache.dtype)

    def add(self, chunk: Chunk, queries: Queries, factors: Factors, first: int, partials: Tensor | None) -> None:
        """In the chunk's lists, these keys begin at place `first`."""
        step, picks = next(self.steps), self.keys.picks
        terms = self.terms[step.held : step.held + len(step.tiles)]
        if picks is None:
            sweep(self.keys, chunk, first, step.tiles, queries, factors, None, terms)
        elif partials is None:
            found = picks.new_full((len(chunk.rows), cdiv(chunk.entries, 16) * 16), -1)
            self._invert(chunk, picks, None, found)
            sweep(self.keys, chunk, first, step.tiles, queries, factors, found, terms)
        else:
            targets = picks.new_empty(partials.shape[:2])
            self._invert(chunk, picks, step.bases, targets)
            _scatter(partials, targets, terms.flatten(0, 1), fused(queries))
        if step.deposit is not None:
            self._deposit(*step.deposit)

    def _invert(self, chunk: Chunk, picks: Tensor, bases: Tensor | None, out: Tensor) -> None:
        launch(
            _invert,
            (len(chunk.rows), cdiv(chunk.places, 512)),
            *(aligned(picks), self.keys.paging.positions, bases, out, chunk.rows.start, out.shape[1]),
            EVERY=self.keys.every,
            PICKS=picks.shape[1],
            LANES=512,
        )

    def _deposit(self, tiles: Tensor, firsts: Tensor) -> None:
        width = self.terms.shape[2]
        columns = min(512, width & -width)
        launch(
            _deposit,
            (len(firsts), TILE.value * columns // 1024, width // columns),
            *(self.terms, tiles, firsts, self.total, places(self.keys.paging)),
            EVERY=self.keys.every,
            WIDTH=width,
            ROWS=1024 // columns,
            COLUMNS=columns,
        )


def _scatter(partials: Tensor, targets: Tensor, terms: Tensor, shuffle: bool) -> None:
    """Each of `terms` becomes the sum of the partials that target it, in order."""
    (count, width), (targets, order) = terms.shape, targets.flatten().sort(stable=True)
    bounds = torch.searchsorted(targets, torch.arange(count + 1, dtype=torch.int32, device=order.device))
    launch(
        _collect,
        (count,),
        *(partials, order, bounds, terms),
        WIDTH=width,
        PADDED=power_of_2(width),
        UNROLL=4,
        SHUFFLED=shuffle,
        warps=max(1, power_of_2(width) // 256),
    )


@triton.jit(do_not_specialize=["low"])
def _invert(
    picks: tl.tensor,
    positions: tl.tensor,
    bases: tl.tensor,
    out: tl.tensor,
    low: tl.tensor,
    stride: tl.tensor,
    EVERY: tl.constexpr,
    PICKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """For each query, the place of each entry that it picks; or with `bases`, the term that each place adds to."""
    begin()
    row, index = low + program(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    seen = (tl.load(positions + row) + 1) // EVERY
    entries = tl.load(picks + row * PICKS + index, mask=(index < PICKS) & (index < seen), other=-1)
    live = (entries >= 0) & (entries < seen)
    if bases is None:
        tl.store(out + program(0) * stride + entries, index, mask=live)
    else:
        terms = tl.where(live, tl.load(bases + program(0)) * TILE + entries, -1)
        tl.store(out + program(0) * stride + index, terms, mask=index < stride)


@triton.jit
def _collect(
    partials: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    terms: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    UNROLL: tl.constexpr,
    SHUFFLED: tl.constexpr,
) -> None:
    begin()
    columns, total = tl.arange(0, PADDED), tl.zeros((PADDED,), tl.float32)
    end = tl.load(bounds + program(0) + 1).to(tl.int32)
    for first in range(tl.load(bounds + program(0)).to(tl.int32), end, UNROLL):
        # All loads are issued before the first is used.
        rows, loaded = (), ()
        for i in tl.static_range(UNROLL):
            rows += (tl.load(order + tl.minimum(first + i, end - 1)),)  # type: ignore[assignment]
        for i in tl.static_range(UNROLL):
            live = columns < tl.where(first + i < end, WIDTH // 8, 0) * 8
            loaded += (tl.load(partials + rows[i] * WIDTH + columns, mask=live, other=0.0),)  # type: ignore[assignment]
        for i in tl.static_range(UNROLL):
            total += loaded[i].to(tl.float32)
    if SHUFFLED:
        total = shuffled(total)
    tl.store(terms + program(0) * WIDTH + columns, total, mask=columns < WIDTH)


@triton.jit
def _deposit(
    terms: tl.tensor,
    tiles: tl.tensor,
    firsts: tl.tensor,
    into: ExactSum,
    at: Places,
    EVERY: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A chain's tiles are in the order of their positions, so the first starts lowest and the last ends highest."""
    begin()
    tile = tl.load(firsts + program(0))
    sequence, start = tl.load(tiles + tile * 8 + 3), tl.load(tiles + tile * 8 + 4)
    within = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    entries, total, end = start // TILE * TILE + within, nothing(ROWS, COLUMNS), start
    while tile >= 0:
        end = tl.load(tiles + tile * 8 + 5)
        live = (entries >= tl.load(tiles + tile * 8 + 4)) & (entries < end)
        total = include(total, tl.load(terms + (tile.to(tl.int64) * TILE + within) * WIDTH + columns, live, 0.0))
        tile = tl.load(tiles + tile * 8 + 6)
    live = (entries >= start) & (entries < end)
    slots = slot_of(at, sequence, tl.where(live, entries, start) * EVERY) // EVERY
    deposit(into, slots.to(tl.int64) * WIDTH + columns, live, total)
