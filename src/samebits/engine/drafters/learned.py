"""Drafting with a draft model, whose keys lie in the pool beside the target's."""

from abc import abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

import torch
from torch import Tensor

from samebits.engine.drafters.base import Drafter, Passed
from samebits.engine.forward import Forward, Run, Shape
from samebits.engine.request import Request
from samebits.engine.sampler import Dice
from samebits.layers.batch import Batch
from samebits.models.drafts import Draft, DSpark, Recurrent
from samebits.ops.paging import indices

Network = TypeVar("Network", bound=Draft)


class Learned(Drafter, Generic[Network]):
    """Every row of every step gets its keys, drafting or not, so a cached prefix serves the draft too."""

    def __init__(self, network: Network) -> None:
        self.network, self.length, self.taps, self.states = network, network.length, network.taps, network.states

    def draft(self, forward: Forward, passed: Passed, wanted: Mapping[Request, int]) -> dict[Request, list[int]]:
        runs, last, rows, first = [], {}, [], 0
        for request, span in passed.work:
            following, tables = request.tokens[span.start + 1 : span.stop + 1], forward.pool.leases[request].tables
            following.extend([0] * (len(span) - len(following)))  # for the rows of rejected tokens
            runs.append(Run(following, span, tables))
            if request in wanted:
                position = len(request.tokens) - 2
                last[request] = Run(request.tokens[-1:], range(position, position + 1), tables)
                rows.append(first + position - span.start)
            first += len(span)
        state = self._absorb(forward, runs, passed.features, forward.shape(runs, passed.prefills))
        if not last:
            return {}
        if len(rows) < len(state):
            state = state[indices(rows, state.device)]
        drafts = self._drafts(forward, list(last), list(last.values()), state, max(wanted.values()))
        return dict(zip(last, drafts, strict=True))

    def warm_up(
        self,
        forward: Forward,
        runs: Sequence[Run],
        features: Sequence[Tensor],
        shape: Shape,
        requests: Sequence[Request],
    ) -> None:
        state = self._absorb(forward, runs, features, shape)
        if requests:
            last = [forward.idle(range(shape.context))._replace(tokens=array("i", [0]), span=range(1))] * len(runs)
            self._drafts(forward, requests, last, state, min(2, self.length), shape.context)

    def _absorb(self, forward: Forward, runs: Sequence[Run], features: Sequence[Tensor], shape: Shape) -> Tensor:
        def absorb(batch: Batch, *features: Tensor) -> list[Tensor]:
            state = self.network.read(features)
            self.network.keys(batch, state)
            return [state]

        return forward("draft keys", absorb, runs, shape, features[1:] or features)[0][0]

    def _drafts(
        self,
        forward: Forward,
        requests: Sequence[Request],
        last: Sequence[Run],
        state: Tensor,
        count: int,
        context: int = 0,
    ) -> list[list[int]]:
        dice = Dice.of(requests, [len(request.tokens) for request in requests], state.device)
        shape = forward.shape(last)
        if not shape.eager:
            shape = Shape.graphed(len(last), max(context, max(run.span.stop for run in last) + self.length + 1))
        tokens = indices([run.tokens[0] for run in last], state.device)
        return torch.stack(self._roll(forward, last, shape, tokens, state, dice, count), 1).tolist()

    @abstractmethod
    def _roll(
        self, forward: Forward, last: Sequence[Run], shape: Shape, tokens: Tensor, state: Tensor, dice: Dice, count: int
    ) -> list[Tensor]:
        """`count` tokens for each request. `last` has its last accepted row, and `tokens` the token drawn from that."""


class Stepwise(Learned[Recurrent]):
    def _roll(
        self, forward: Forward, last: Sequence[Run], shape: Shape, tokens: Tensor, state: Tensor, dice: Dice, count: int
    ) -> list[Tensor]:
        def step(batch: Batch, tokens: Tensor, *carried: Tensor) -> list[Tensor]:
            return self.network.step(replace(batch, token_ids=tokens), *carried)

        carried, drafted = [state], [tokens]
        for ahead in range(count):
            runs = [run._replace(span=range(run.span.start + ahead, run.span.stop + ahead)) for run in last]
            (x, *carried), _ = forward(f"draft of {len(carried)}", step, runs, shape, [drafted[-1], *carried])
            drafted.append(dice.roll(self.network.widened(self.network.logits(x)), ahead))
        return drafted[1:]


class Blockwise(Learned[DSpark]):
    def _roll(
        self, forward: Forward, last: Sequence[Run], shape: Shape, tokens: Tensor, state: Tensor, dice: Dice, count: int
    ) -> list[Tensor]:
        network, size, first = self.network, self.network.spec.size, self.network.spec.first
        masks = array("i", [network.spec.mask] * (size - 1))
        runs = [Run(run.tokens + masks, range(run.span.stop, run.span.stop + size), run.tables) for run in last]
        ends = indices([run.span[-1] for run in runs for _ in run.span], tokens.device)
        (x,), _ = forward("draft block", network.step, runs, shape._replace(rows=shape.rows * size), [ends])
        logits = network.logits(x.unflatten(0, (-1, size))[:, first : first + count].flatten(0, 1).contiguous())
        drafted = [tokens]
        for ahead in range(count):
            drafted.append(dice.roll(network.widened(logits[ahead::count] + network.bias(drafted[-1])), ahead))
        return drafted[1:]
