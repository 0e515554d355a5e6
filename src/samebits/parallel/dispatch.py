"""Pairs on their way to the ranks that hold their experts, and results on their way back."""

from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops.paging import Spans, indices
from samebits.parallel.group import Group
from samebits.parallel.split import share


class Room(NamedTuple):
    """In a CUDA graph, sizes are fixed beforehand. A step whose routes do not fit must be run again without."""

    overflow: Tensor  # int32 [1], set to 1 if they did not
    originals: Tensor  # int32 [rows]: the row itself, or for padding the last real one, whose results it takes

    def rows(self, rows: slice) -> "Room":
        return Room(self.overflow, (self.originals[rows] - rows.start).clamp(min=0))

    @staticmethod
    def pairs(rows: int, slots: int, ranks: int) -> int:
        """That one rank can send to another: for a small batch any routes, else four times the mean."""
        return min(rows * slots, 64 + 4 * rows * slots // ranks)


class Seats(NamedTuple):
    """Where experts are, as one rank sees it. The shared ones come last, and every rank has them."""

    places: Tensor  # int32 [2, experts]: the rank, and the number there
    absent: int  # the number here after the last, for rows that only fill a buffer
    shared: int

    @classmethod
    def of(cls, group: Group, routed: int, shared: int, device: torch.device) -> "Seats":
        counts = [len(share(routed, group.size, rank)) for rank in range(group.size)]
        places = [(rank, i) for rank, count in enumerate(counts) for i in range(count)]
        places += [(group.index, counts[group.index] + i) for i in range(shared)]
        return cls(torch.tensor(places, dtype=torch.int32, device=device).T, counts[group.index] + shared, shared)


class Dispatch:
    """The `Route` for `ids [rows, slots]`.

    Each pair travels by itself, in the order of the rows, with its row's adapter slot and span. It arrives as a row
    with one slot.
    """

    _sent: list[int]
    _received: list[int]
    _pairs: Tensor  # in the order in which they are sent; -1 where a buffer has room left
    _places: Tensor  # of each pair, among those

    def __init__(
        self,
        group: Group,
        ids: Tensor,
        seats: Seats,
        slots: Tensor | None,
        spans: Spans | None,
        room: Room | None,
    ) -> None:
        self.group, (ranks, experts) = group, seats.places[:, ids]
        if room is None:
            self._count(ranks, seats.shared)
        else:
            self._seat(ranks, room)
        self._rows = self._pairs // ids.shape[1]
        experts = experts.flatten()[self._pairs]
        labels = [experts, torch.zeros_like(experts) if slots is None else slots[self._rows]]
        if room is not None:
            used = self._pairs >= 0
            labels = [experts.where(used, seats.absent), labels[1] * used]
        if spans is not None:
            span = torch.searchsorted(spans.bounds, self._rows.int(), right=True, out_int32=True)
            labels.append(span * group.size + group.index)
        arrived = self._send(torch.stack(labels, 1)).T.contiguous()
        self.ids = (arrived[0] if any(self._received) else arrived[0] + seats.absent)[:, None]
        self.slots, self.spans = None if slots is None else arrived[1], spans and _runs(arrived[2])

    def _owners(self, ranks: Tensor) -> Tensor:
        """`[ranks, pairs]`: whether the pair goes there."""
        return torch.arange(self.group.size, device=ranks.device)[:, None] == ranks.flatten()

    def _count(self, ranks: Tensor, shared: int) -> None:
        """Ranks tell each other how many pairs will come."""
        group, counts = self.group, self._owners(ranks).sum(1)
        counts = torch.stack([counts, group.exchange(counts, [1] * group.size, [1] * group.size)])
        self._sent, self._received = _even(ranks, shared, group) if ranks.is_meta else counts.tolist()
        self._pairs, order = ranks.flatten().argsort(stable=True), torch.arange(ranks.numel(), device=ranks.device)
        self._places = torch.empty_like(order).index_copy_(0, self._pairs, order)

    def _seat(self, ranks: Tensor, room: Room) -> None:
        """A rank has room for all its own pairs, as those of the shared experts stay with it."""
        group, pairs = self.group, torch.arange(ranks.numel(), device=ranks.device)
        each, own = room.pairs(len(ranks), ranks.shape[1], group.size), len(pairs)
        self._sent = self._received = [own if rank == group.index else each for rank in range(group.size)]
        # Padding comes last, so it moves no real pair. Were it sent, all of it would crowd onto the same few ranks.
        originals = pairs.view_as(ranks)[room.originals].flatten()
        owners, ranks = self._owners(ranks), ranks.flatten()[originals]
        turn = owners.cumsum(1)[ranks, originals] - 1
        lost = (turn >= each) & (ranks != group.index)
        room.overflow.bitwise_or_(lost.any())
        self._places = ranks * each + (ranks > group.index) * (own - each) + turn.masked_fill(lost, each - 1)
        self._pairs = pairs.new_full([sum(self._sent)], -1).index_put_((self._places,), originals)

    def _send(self, x: Tensor) -> Tensor:
        arrived = self.group.exchange(x, self._sent, self._received)
        return arrived if len(arrived) else F.pad(arrived, (0, 0, 0, 1))

    def rows(self, x: Tensor) -> Tensor:
        return self._send(x[self._rows])

    def pairs(self, x: Tensor) -> Tensor:
        return self._send(x.reshape(-1, 1)[self._pairs])

    def back(self, x: Tensor) -> Tensor:
        return self.group.exchange(x[: sum(self._received)], self._received, self._sent)[self._places]


def _even(ranks: Tensor, shared: int, group: Group) -> list[list[int]]:
    """For a rehearsal, which has no routes."""
    rows, routed = len(ranks), len(ranks) * (ranks.shape[1] - shared)
    return [[len(share(routed, group.size, i)) + rows * shared * (i == group.index) for i in range(group.size)]] * 2


def _runs(labels: Tensor) -> Spans:
    lengths = [len(labels)] if labels.is_meta else labels.unique_consecutive(return_counts=True)[1].tolist()
    cuts = [0, *accumulate(lengths)]
    return Spans(cuts, indices(cuts, labels.device))
