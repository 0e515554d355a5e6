"""Where each packed row sits in its sequence, and where that sequence's keys sit in a cache."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.ops.backend import require, runs_kernels

SPAN = 512


def page_size(device: torch.device) -> int:
    """Tokens in a page. The kernels read a page as one tile; on CPU a small page gives finer prefix hits."""
    return 128 if runs_kernels(device) else 16


class Spans(NamedTuple):
    """Runs of rows. In a sum over rows, each run is added up in fp32, in order, and is one term of an `ExactSum`."""

    cuts: list[int]  # the first row of each, then the end
    bounds: Tensor  # the same on the device, as int32

    @classmethod
    def build(cls, ranges: Sequence[range], span: int, device: torch.device) -> "Spans":
        """For sequences with rows at these positions, the aligned blocks of `span` positions."""
        cuts = [0]
        for each in ranges:
            shift = cuts[-1] - each.start
            cuts += [shift + end for end in (*range(each.start // span * span + span, each.stop, span), each.stop)]
        return cls(cuts, indices(cuts, device))

    @property
    def rows(self) -> list[range]:
        return [range(*ends) for ends in pairwise(self.cuts)]

    def groups(self, rows: int) -> Iterator[tuple[slice, "Spans"]]:
        """As many spans at a time as have at most `rows`, or one. Their rows count from the group's first."""
        first = 0
        while first < len(self.cuts) - 1:
            base = self.cuts[first]
            last = max(first + 1, bisect_right(self.cuts, base + rows) - 1)
            cuts = [cut - base for cut in self.cuts[first : last + 1]]
            yield slice(base, self.cuts[last]), Spans(cuts, self.bounds[first : last + 1] - base)
            first = last


@dataclass(frozen=True, eq=False)
class Paging:
    """Rows are packed sequence by sequence, at consecutive positions.

    The last sequences may have no rows, unless there are as many sequences as rows: then each has one.
    A cache is `[heads, slots, width]`. Position `p` of sequence `s` is slot
    `table[s, p // page_size] * page_size + p % page_size`. All tensors are int32.
    """

    positions: Tensor  # [rows]
    sequences: Tensor  # [rows]
    starts: Tensor  # [sequences + 1], the first row of each
    table: Tensor  # [sequences, pages]
    page_size: int
    longest: int  # above every position; it sizes grids and scratch, and never changes a value
    ranges: Sequence[range] = ()  # each sequence's positions, on the host, which backward passes need
    span: int = SPAN  # gradients keep their bits if sequences are only cut at multiples of this

    @classmethod
    def build(
        cls,
        ranges: Sequence[range],
        pages: Sequence[Sequence[int]],
        page_size: int,
        device: torch.device | str,
        span: int = SPAN,
    ) -> "Paging":
        """Sequence `s` has rows for the positions `ranges[s]`, and its keys are in `pages[s]`."""
        require(
            all(each and each.stop <= len(held) * page_size for each, held in zip(ranges, pages, strict=True)),
            "each sequence needs at least one row, and pages up to its last position",
        )
        require(span > 0 and span % 128 == 0, "span must be a positive multiple of 128")
        longest = max((each.stop for each in ranges), default=1)
        arrays = [*row_arrays(ranges), page_table(pages, -(-longest // page_size), len(pages))]
        positions, sequences, starts, table = upload(arrays, torch.device(device))
        return cls(positions, sequences, starts, table, page_size, longest, tuple(ranges), span)

    @property
    def one_row_each(self) -> bool:
        return self.positions.shape[0] == self.table.shape[0]

    def rows(self, rows: range) -> "Paging":
        """Just these rows. Any sequence may then have none, which only the references allow."""
        if len(rows) == len(self.positions):
            return self
        some, starts = slice(rows.start, rows.stop), (self.starts - rows.start).clamp(0, len(rows))
        return replace(self, positions=self.positions[some], sequences=self.sequences[some], starts=starts, ranges=())

    @cached_property
    def spans(self) -> Spans:
        require(len(self.ranges) == len(self.table), "gradients need a Paging that comes from Paging.build")
        return Spans.build(self.ranges, self.span, self.positions.device)

    @cached_property
    def row_slots(self) -> Tensor:
        return self.slots(self.sequences, self.positions)

    def slots(self, sequences: Tensor, positions: Tensor) -> Tensor:
        """Cache slots, as int64. The arguments broadcast."""
        return self.table[sequences, positions // self.page_size].long() * self.page_size + positions % self.page_size


def row_arrays(ranges: Sequence[range]) -> list[NDArray[np.int32]]:
    """`Paging.positions`, `sequences` and `starts`, on the host."""
    starts = np.array([0, *accumulate(map(len, ranges))], np.int32)
    sequences = np.repeat(np.arange(len(ranges), dtype=np.int32), starts[1:] - starts[:-1])
    shifts = np.array([each.start for each in ranges], np.int32) - starts[:-1]
    return [np.arange(starts[-1], dtype=np.int32) + shifts[sequences], sequences, starts]


def page_table(pages: Sequence[Sequence[int]], width: int, height: int) -> NDArray[np.int32]:
    """`Paging.table`, on the host. Triton compiles anew for a stride that is not a multiple of 16, so it always is."""
    table = np.zeros((height, -(-width // 16) * 16), np.int32)
    for row, held in zip(table, pages, strict=False):
        row[: min(width, len(held))] = held[:width]
    return table


def stage(arrays: Sequence[NDArray[Any]], device: torch.device) -> tuple[Tensor, list[int]]:
    """The arrays' bytes in one host buffer, which `device` can copy without waiting, and each one's offset."""
    offsets = [0, *accumulate(-(-array.nbytes // 16) * 16 for array in arrays)]
    buffer = torch.empty(offsets[-1], dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    raw = buffer.numpy()
    for array, offset in zip(arrays, offsets, strict=False):
        raw[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
    return buffer, offsets


def unstage(buffer: Tensor, offsets: Sequence[int], arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
    return [
        buffer[offset : offset + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, offset in zip(arrays, offsets, strict=False)
    ]


def upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Several host arrays on the device, by one asynchronous copy."""
    buffer, offsets = stage(arrays, device)
    return unstage(buffer.to(device, non_blocking=True), offsets, arrays)


def indices(values: Sequence[int], device: torch.device) -> Tensor:
    """As int32 on the device, without waiting for it."""
    return upload([np.array(values, np.int32)], device)[0]
