"""One engine on several ranks.

Each rank is given every request. Before each step they all tell each other what is new, and so all know the same. A
request runs on one data rank, or on its tensor ranks in lockstep, and its deltas reach every rank's caller.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import NamedTuple

import torch

from samebits.engine.forward import Shape
from samebits.engine.intake import give_versions
from samebits.engine.offers import Offer, Offers
from samebits.engine.request import Delta, Request, Rollout
from samebits.engine.worker import Stats, Worker
from samebits.parallel import RankError
from samebits.parallel.mesh import portable

_PAUSE = 0.002  # seconds, while ranks wait for each other's callers
_TRIES = 20  # to meet, while other ranks come for another engine
_DECODE_COST = 256  # the most that a request's tokens to come count in a rank's load
_OWN_STATS = ("cache_tokens", "cache_bytes", "steps", "graph_captures", "graph_replays")


class _News(NamedTuple):
    engine: int
    free: bool  # whether the model is, for a step
    late: bool  # whether an offer has waited past the timeout
    keys: list[bytes]  # of new offers
    seeds: list[list[int]]  # rank 0's, for those
    aborts: list[int]
    items: list[tuple[int, Delta | Exception]]
    stats: Stats


@dataclass
class _Admitted:
    request: Request  # which keeps its version alive here, for rows that come to this rank's experts
    deliver: Callable[[Delta | Exception], None]
    home: int
    cost: int


class Crew:
    """As `Intake`."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.mesh = worker, worker.model.mesh
        self._name, self._home = next(self.mesh.engines), self.mesh.rank // self.mesh.tensor.size
        # Callers' threads append to these two.
        self._new, self._aborted = deque[Offer](), deque[Sequence[Request]]()
        self._offers, self._unwanted = Offers(self.mesh.size), set[Request]()
        self._unfinished: dict[Request, int | None] = {}  # with its number, once it is admitted
        self._live, self._count = dict[int, _Admitted](), 0
        self._items: list[tuple[int, Delta | Exception]] = []  # for the next meeting
        self._stats = [worker.stats] * self.mesh.size
        self._broken: Exception | None = None

    def add(self, requests: Sequence[Request]) -> None:
        if self._broken:
            raise RankError(f"the engine cannot go on: {self._broken}")
        if requests:
            self._unfinished.update(dict.fromkeys(requests))
            self._new.append(Offer.of(requests))

    def abort(self, requests: Sequence[Request] | None) -> None:
        """One rank's wish is enough."""
        self._aborted.append(list(self._unfinished) if requests is None else requests)

    @property
    def busy(self) -> bool:
        return bool(self._new) or self._all_busy

    @property
    def _all_busy(self) -> bool:
        return bool(self._live or self._offers)

    @property
    def stats(self) -> Stats:
        homes = self._stats[:: self.mesh.tensor.size]
        summed = (field.name for field in fields(Stats) if field.name not in _OWN_STATS)
        return replace(self.worker.stats, **{name: sum(getattr(each, name) for each in homes) for name in summed})

    def settle(self) -> None:
        """Nothing can be done without the other ranks."""

    def step(self) -> None:
        if not self.busy:
            return
        with self.mesh.engine_lock:
            stepped = self._step()
        if self.busy and not (stepped and self._live):
            time.sleep(_PAUSE)

    def _step(self) -> bool:
        """The model is only held while the others are known to come, since their callers may be waiting for it.

        Where the threads of several engines meet, those of rank 0's engine stay, and the others make way.
        """
        for _ in range(_TRIES):
            with self.mesh.turns.if_free(self._all_busy) as free:
                new = list(self._new)
                news = self.mesh.engine.objects(self._news(free, new))
                if all(each.engine == self._name for each in news):
                    self._hear(news, new)
                    if stepping := all(each.free for each in news):
                        self._run()
                    return stepping
            if news[0].engine != self._name:
                break
        return False

    def _run(self) -> None:
        self._admit()
        shape = self.worker.plan()
        if not self.mesh.experts.alone:
            largest = self.mesh.engine.most(torch.tensor(shape, device="cpu")).tolist()
            shape = self.worker.forward.fitted(Shape(*largest))  # one rank's mode may meet another's size
        self.worker.run(shape)

    def fail(self, error: Exception) -> None:
        """If other ranks were waiting for this one inside the step, they are now out of step for good."""
        self.worker.scheduler.fail(error)
        if isinstance(error, RankError) or not (self.mesh.experts.alone and self.mesh.tensor.alone):
            self._broken = error
            self._new.clear()
            self._offers.clear()
            for number in list(self._live):
                self._deliver(number, error)
            self._refuse(list(self._unfinished), error)

    def _news(self, free: bool, new: Sequence[Offer]) -> _News:
        while self._aborted:
            self._unwanted.update(self._aborted.popleft())
        self._unwanted = {request for request in self._unwanted if request.outcome is None}
        aborts = [number for number in map(self._unfinished.get, self._unwanted) if number is not None]
        keys, seeds = [offer.key for offer in new], [offer.seeds for offer in new if self.mesh.rank == 0]
        late = self._offers.late(self.mesh.layout.timeout)
        return _News(self._name, free, late, keys, seeds, aborts, self._items, self.worker.stats)

    def _hear(self, news: Sequence[_News], new: Sequence[Offer]) -> None:
        self._items, self._stats = [], [each.stats for each in news]
        self._offers.add([self._new.popleft() for _ in new], [each.keys for each in news], news[0].seeds)
        for each in news:
            for number, item in each.items:
                self._deliver(number, item)
        if any(each.late for each in news):
            error = RankError("the other ranks were not given the same request within the timeout")
            self._refuse(self._offers.clear(), error)
        numbers = sorted({number for each in news for number in each.aborts if number in self._live})
        self.worker.scheduler.abort([self._live[x].request for x in numbers if self._live[x].home == self._home])

    def _refuse(self, requests: Iterable[Request], error: Exception) -> None:
        for request in requests:
            self._unfinished.pop(request, None)
            request.fail(error)

    def _deliver(self, number: int, item: Delta | Exception) -> None:
        admitted = self._live[number]
        outcome: Rollout | Exception | None = item if isinstance(item, Exception) else item.rollout
        if outcome is not None:
            admitted.request.outcome = outcome
            del self._live[number], self._unfinished[admitted.request]
        admitted.deliver(item)

    def _admit(self) -> None:
        version_of, admitted = cache(self.worker.model.version_of), list[Request]()  # each look asks all ranks
        for requests in self._offers.take_ready():
            try:
                give_versions(version_of, requests)
            except RankError:
                raise
            except Exception as error:  # on every rank alike
                self._refuse(requests, error)
            else:
                admitted += requests
        if admitted:
            self._place(admitted)

    def _place(self, requests: Sequence[Request]) -> None:
        """Each goes where it adds least to the largest load. A cached prefix counts for nothing."""
        own = [self.worker.pool.cached(request) for request in requests if request.index == 0]
        hits = zip(*self.mesh.engine.objects(own)[:: self.mesh.tensor.size], strict=True)
        loads = [0] * (self.mesh.size // self.mesh.tensor.size)
        for each in self._live.values():
            loads[each.home] += each.cost
        for request in requests:
            if request.index == 0:
                fresh = [len(request.prompt_ids) - hit for hit in next(hits)]
            home = min(range(len(loads)), key=lambda rank: loads[rank] + fresh[rank])
            cost, fresh[home] = fresh[home] + min(request.sampling.max_tokens, _DECODE_COST), 0
            loads[home] += cost
            self._count += 1
            self._live[self._count] = _Admitted(request, request.deliver, home, cost)
            self._unfinished[request], request.deliver = self._count, partial(self._note, self._count)
            if home == self._home:
                self.worker.scheduler.add([request])

    def _note(self, number: int, item: Delta | Exception) -> None:
        """Every rank unpickles all ranks' deltas, so those that no caller reads are joined into the last."""
        if isinstance(item, Exception):
            item = portable(item)
        elif not self._live[number].request.streamed:
            if item.rollout is None:
                return
            item = replace(item, token_ids=item.rollout.token_ids)
        if self.mesh.tensor.index == 0:
            self._items.append((number, item))
