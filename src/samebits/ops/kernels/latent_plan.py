"""How the backward pass of token-sparse attention cuts its work, planned on the host.

A *unit* is an aligned block of positions within a span, and gives one term of each entry's gradient. Its size and its
method follow its position and the model's constants alone. A *chunk* is as many units as fit in scratch. A *tile* is a
unit's terms for an aligned block of entries, and a *round* is as many chunks as have their tiles deposited together.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from samebits.ops.entries import Keys
from samebits.ops.kernels.launch import cdiv
from samebits.ops.paging import SPAN, Paging, upload

TILE = 128  # entries, and the most queries in a unit that is summed key by key
SPARSE = 3  # picks are scattered once there are more than this many entries for each
TERM_BYTES = 305_000_000


class Reach(NamedTuple):
    """A `Keys` without its tensors."""

    paging: Paging
    every: int
    window: int | None
    picks: int | None

    @classmethod
    def of(cls, keys: Keys) -> "Reach":
        return cls(keys.paging, keys.every, keys.window, None if keys.picks is None else keys.most)

    def places(self, end: int) -> int:
        """The longest list of the positions before `end`."""
        return min(end // self.every, self.window or self.picks or end)

    def entries(self, positions: range) -> range:
        first = max(0, (positions.start + 1) // self.every - self.window) if self.window else 0
        return range(first, positions.stop // self.every)

    def tiles(self, positions: range) -> range:
        entries = self.entries(positions)
        return range(entries.start // TILE, cdiv(entries.stop, TILE))


class Costs(NamedTuple):
    """Bytes of scratch."""

    place: int  # for each place in a list
    entry: int  # for a partial or a term
    budget: int  # for the places and partials of a chunk


class Unit(NamedTuple):
    sequence: int
    row: int
    positions: range


class Chunk(NamedTuple):
    rows: range
    window: int  # places for the first of two `Keys`
    places: int  # for the last
    entries: int  # the most that a query sees of the last
    scattered: bool


class Step(NamedTuple):
    """A chunk's part in one cache's gradient.

    A tile is its unit's first row, end row, first position and sequence; its first entry and end entry; and the next
    tile in the round for the same block of entries, or -1.
    """

    tiles: Tensor  # int32 [tiles, 8]
    held: int  # tiles of the round before these
    bases: Tensor  # for each row, which of these tiles is its unit's first
    deposit: tuple[Tensor, Tensor] | None  # if the round ends here, its tiles, and those that are their entries' first


@functools.lru_cache(maxsize=8)
def plan(reaches: tuple[Reach, ...], costs: Costs) -> tuple[list[Chunk], list[list[Step]]]:
    """The chunks, and for each `Keys` a step for each chunk."""
    last, capacity = reaches[-1], TERM_BYTES // (TILE * costs.entry)
    window = cdiv(reaches[0].window or 0, TILE) * TILE if len(reaches) == 2 else 0
    chunks: list[Chunk] = []
    units: list[list[Unit]] = []
    held = 0
    for unit, scattered in _units(last, window, costs):
        end, tiles = unit.positions.stop, sum(len(each.tiles(unit.positions)) for each in reaches)
        rows, places = range(unit.row, unit.row + len(unit.positions)), cdiv(max(1, last.places(end)), 16) * 16
        own = Chunk(rows, window, places, end // last.every, scattered)
        joined = _joined(chunks[-1], own) if chunks and chunks[-1].scattered == scattered else None
        if joined and held + tiles <= capacity and _fits(len(joined.rows), joined.places, window, scattered, costs):
            chunks[-1], held = joined, held + tiles
            units[-1].append(unit)
        else:
            chunks.append(own)
            units.append([unit])
            held = tiles
    finer = [[part for unit in some for part in _cut(unit, TILE)] for some in units]
    return chunks, [_steps(each, finer if each.window else units, capacity) for each in reaches]


def _joined(a: Chunk, b: Chunk) -> Chunk:
    rows = range(a.rows.start, b.rows.stop)
    return a._replace(rows=rows, places=max(a.places, b.places), entries=max(a.entries, b.entries))


def _fits(rows: int, places: int, window: int, scattered: bool, costs: Costs) -> bool:
    return rows * ((window + places) * costs.place + scattered * places * costs.entry) <= costs.budget


def _cut(unit: Unit, size: int) -> Iterator[Unit]:
    first, stop = unit.positions.start, unit.positions.stop
    for base in range(first // size * size, stop, size):
        positions = range(max(first, base), min(stop, base + size))
        yield Unit(unit.sequence, unit.row + positions.start - first, positions)


def _units(reach: Reach, window: int, costs: Costs) -> Iterator[tuple[Unit, bool]]:
    block, row = math.gcd(reach.paging.span, SPAN), 0
    for sequence, positions in enumerate(reach.paging.ranges):
        for whole in _cut(Unit(sequence, row, positions), block):
            end = cdiv(whole.positions.stop, block) * block
            scattered = reach.picks is not None and end // reach.every > SPARSE * reach.picks
            size = block if scattered else TILE
            while size > 1 and not _fits(size, reach.places(end), window, scattered, costs):
                size //= 2
            yield from ((unit, scattered) for unit in _cut(whole, size))
        row += len(positions)


def _tiles(reach: Reach, units: list[Unit]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """`Step.tiles`, not yet linked, and `Step.bases`."""
    fields, counts = [], np.array([len(reach.tiles(unit.positions)) for unit in units])
    for sequence, row, positions in units:
        entries = reach.entries(positions)
        fields.append((row, row + len(positions), positions.start, sequence, entries.start, entries.stop, -1, 0))
    tiles, bases = np.repeat(np.array(fields, np.int32), counts, 0), counts.cumsum() - counts
    first = (tiles[:, 4] // TILE + np.arange(len(tiles)) - bases.repeat(counts)) * TILE
    tiles[:, 4], tiles[:, 5] = np.maximum(tiles[:, 4], first), np.minimum(tiles[:, 5], first + TILE)
    return tiles, bases.astype(np.int32).repeat([len(unit.positions) for unit in units])


def _link(tiles: NDArray[np.int32]) -> NDArray[np.int32]:
    """Chain the tiles that have the same entries, and return the first of each chain."""
    names = tiles[:, 3].astype(np.int64) << 32 | tiles[:, 4] // TILE
    order = names.argsort(kind="stable")
    follows = np.diff(names[order], prepend=-1) == 0
    tiles[order[:-1], 6] = np.where(follows[1:], order[1:], -1)
    return order[~follows].astype(np.int32)


def _steps(reach: Reach, units: list[list[Unit]], capacity: int) -> list[Step]:
    rounds: list[list[tuple[NDArray[np.int32], NDArray[np.int32]]]] = []
    for tiles, bases in (_tiles(reach, some) for some in units):
        if not rounds or sum(len(each) for each, _ in rounds[-1]) + len(tiles) > capacity:
            rounds.append([])
        rounds[-1].append((tiles, bases))
    steps = []
    for members in rounds:
        tiles, held = np.concatenate([each for each, _ in members]), 0
        arrays = [_link(tiles), tiles, *(bases for _, bases in members)]
        firsts, table, *uploaded = upload(arrays, reach.paging.positions.device)
        for (own, _), on_device in zip(members, uploaded, strict=True):
            steps.append(Step(table[held : held + len(own)], held, on_device, None))
            held += len(own)
        steps[-1] = steps[-1]._replace(deposit=(table, firsts))
    return steps
