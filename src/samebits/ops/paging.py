"""Where each packed row sits in its sequence, and where that sequence's keys sit in a cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.ops.backend import require, runs_kernels


def page_size(device: torch.device) -> int:
    """Tokens in a page. The kernels read a page as one tile; on CPU a small page gives finer prefix hits."""
    return 128 if runs_kernels(device) else 16


@dataclass(frozen=True, eq=False)
class Paging:
    """Rows are packed sequence by sequence, at consecutive positions, and each sequence has at least one.

    A cache is `[heads, slots, width]`. Position `p` of sequence `s` is slot
    `table[s, p // page_size] * page_size + p % page_size`. All tensors are int32.
    """

    positions: Tensor  # [rows]
    sequences: Tensor  # [rows]
    starts: Tensor  # [sequences + 1], the first row of each
    table: Tensor  # [sequences, pages]
    page_size: int
    longest: int  # above every position; it sizes grids and scratch, and never changes a value

    @classmethod
    def build(
        cls, spans: Sequence[range], pages: Sequence[Sequence[int]], page_size: int, device: torch.device | str
    ) -> "Paging":
        """Sequence `s` has rows for the positions `spans[s]`, and its keys are in `pages[s]`."""
        require(
            all(span and span.stop <= len(held) * page_size for span, held in zip(spans, pages, strict=True)),
            "each sequence needs at least one row, and pages up to its last position",
        )
        longest = max((span.stop for span in spans), default=1)
        arrays = [*row_arrays(spans), page_table(pages, -(-longest // page_size))]
        positions, sequences, starts, table = upload(arrays, torch.device(device))
        return cls(positions, sequences, starts, table, page_size, longest)

    @property
    def one_row_each(self) -> bool:
        return self.positions.shape[0] == self.table.shape[0]

    def rows(self, rows: range) -> "Paging":
        """Just these rows. Some sequences may then have none, which only the references allow."""
        if len(rows) == len(self.positions):
            return self
        some, starts = slice(rows.start, rows.stop), (self.starts - rows.start).clamp(0, len(rows))
        return replace(self, positions=self.positions[some], sequences=self.sequences[some], starts=starts)

    @cached_property
    def row_slots(self) -> Tensor:
        return self.slots(self.sequences, self.positions)

    def slots(self, sequences: Tensor, positions: Tensor) -> Tensor:
        """Cache slots, as int64. The arguments broadcast."""
        return self.table[sequences, positions // self.page_size].long() * self.page_size + positions % self.page_size


def row_arrays(spans: Sequence[range]) -> list[NDArray[np.int32]]:
    """`Paging.positions`, `sequences` and `starts`, on the host."""
    starts = np.array([0, *accumulate(map(len, spans))], np.int32)
    sequences = np.repeat(np.arange(len(spans), dtype=np.int32), starts[1:] - starts[:-1])
    shifts = np.array([span.start for span in spans], np.int32) - starts[:-1]
    return [np.arange(starts[-1], dtype=np.int32) + shifts[sequences], sequences, starts]


def page_table(pages: Sequence[Sequence[int]], width: int) -> NDArray[np.int32]:
    """`Paging.table`, on the host. Triton compiles anew for a stride that is not a multiple of 16, so it always is."""
    table = np.zeros((len(pages), -(-width // 16) * 16), np.int32)
    for row, held in zip(table, pages, strict=True):
        row[: min(width, len(held))] = held[:width]
    return table


def stage(arrays: Sequence[NDArray[Any]], device: torch.device) -> tuple[Tensor, list[int]]:
    """The arrays' bytes in one host buffer, which `device` can copy without waiting, and each one's offset."""
    offsets = [0, *accumulate(-(-array.nbytes // 16) * 16 for array in arrays)]
    buffer = torch.empty(offsets[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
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
