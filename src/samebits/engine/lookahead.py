"""The next decode step, launched before the host has seen the tokens that it takes.

The device then works while the host delivers those tokens and schedules. The row of a request that turns out to have
ended is dropped, like that of a rejected draft.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from samebits.engine.forward import Forward, Run
from samebits.engine.pool import Lease, Pool
from samebits.engine.request import Request
from samebits.engine.scheduler import Work
from samebits.layers.batch import Batch
from samebits.layers.versions import RowVersions
from samebits.ops.paging import indices


class _Row(NamedTuple):
    number: int
    position: int
    lease: Lease


class Ahead(NamedTuple):
    rows: dict[Request, _Row]
    features: list[Tensor]  # which last until the model's next graph runs
    versions: RowVersions

    @classmethod
    def launch(
        cls, forward: Forward, network: Callable[[Batch], Sequence[Tensor]], requests: Sequence[Request], drawn: Tensor
    ) -> "Ahead | None":
        """For requests that are about to get the tokens `drawn`, unless one is known to end or lacks a page."""
        pool, unknown, rows, runs = forward.pool, array("i", [0]), {}, []
        for row, request in enumerate(requests):
            position, lease = len(request.tokens), pool.leases[request]
            if position + 1 >= request.longest or not pool.reserve(request, position + 1):
                return None
            rows[request] = _Row(row, position, lease)
            runs.append(Run(unknown, range(position, position + 1), lease.tables, request.version))
        return cls(rows, *forward("model", network, runs, forward.shape(runs), drawn=drawn))

    def serves(self, requests: Sequence[Request], pool: Pool) -> bool:
        """Whether there are any, and it has the next row of each. A request that was pre-empted has another lease."""
        rows = [(each, self.rows.get(each)) for each in requests]
        return bool(rows) and all(
            x and x.position == each.computed and x.lease is pool.leases[each] for each, x in rows
        )

    def take(self, work: Work) -> tuple[list[Tensor], RowVersions]:
        if len(work) == len(self.rows):
            return self.features, self.versions
        rows = indices([self.rows[each].number for each, _ in work], self.features[0].device)
        return [each[rows] for each in self.features], self.versions.rows(rows)
