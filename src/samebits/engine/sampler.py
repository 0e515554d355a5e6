"""A step's hidden states to tokens and log-probs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits import ops
from samebits.engine.request import Request
from samebits.engine.scheduler import Work
from samebits.engine.steering import Steer, steered
from samebits.layers.head import Head
from samebits.layers.versions import RowVersions
from samebits.ops.paging import indices, upload

Draws = list[tuple[Request, range]]  # rows of logits: for the request's next token, then for one after each drafted
Meanwhile = Callable[[list[Request], Tensor], None]


class Dice(NamedTuple):
    """All that decides a draw besides the logits, with a row for each. Drafters roll the same dice."""

    scoring_heat: Tensor
    heat: Tensor
    keys: Tensor
    positions: Tensor
    filters: ops.Filters | None

    @classmethod
    def of(cls, requests: Sequence[Request], positions: Sequence[int], device: torch.device) -> "Dice":
        settings = [request.sampling for request in requests]
        columns: list[NDArray[Any]] = [
            np.array([sampling.scoring_temperature for sampling in settings], np.float32),
            np.array([sampling.temperature for sampling in settings], np.float32),
            np.array([request.key for request in requests], np.int64),
            np.array(positions, np.int32),
        ]
        if any(sampling.filtered for sampling in settings):
            columns += [
                np.array([sampling.top_k for sampling in settings], np.int32),
                np.array([sampling.top_p for sampling in settings], np.float32),
                np.array([sampling.min_p for sampling in settings], np.float32),
            ]
        scoring_heat, heat, keys, places, *filters = upload(columns, device)
        return cls(scoring_heat, heat, keys, places, ops.Filters(*filters) if filters else None)

    def roll(self, logits: Tensor, ahead: int = 0) -> Tensor:
        positions = self.positions + ahead if ahead else self.positions
        return ops.sample(logits, self.heat, self.keys, positions, self.filters)


def complete_step(
    head: Head, hidden: Tensor, versions: RowVersions, work: Work, meanwhile: Meanwhile | None = None
) -> None:
    """Give each request the log-probs that it wants and, if the step reached its end, its new tokens.

    `meanwhile` gets the first tokens that are drawn, on the device, while they are on their way to the host.
    """
    end = 0
    rows: list[int] = []
    draws: Draws = []
    for request, span in work:
        end += len(span)
        if request.unscored:
            own = slice(end - len(span), end)
            _score_prompt(head, hidden[own], versions.rows(own), request, span)
        if span.stop >= len(request.tokens) and request.outcome is None:
            if len(request.tokens) >= request.longest:
                request.finish("length")
            else:
                count = 1 + span.stop - len(request.tokens)
                draws.append((request, range(len(rows), len(rows) + count)))
                rows += range(end - count, end)
    if draws:
        if len(rows) < len(hidden):
            chosen = indices(rows, hidden.device)
            hidden, versions = hidden[chosen], versions.rows(chosen)
        logits = head.logits(hidden, versions)
        while draws:
            draws, meanwhile = _draw(logits, draws, meanwhile), None


def _score_prompt(head: Head, hidden: Tensor, versions: RowVersions, request: Request, span: range) -> None:
    wanted, stop = request.sampling.prompt_top_logprobs, min(span.stop, request.unscored.stop)
    size = (32 if hidden.is_cpu else 512) if wanted else len(span)  # rows whose logits are held
    for first in range(request.unscored.start, stop, size):
        last = min(stop, first + size)
        ids = np.array(request.tokens[first + 1 : last + 1], np.int32)[:, None]
        heats = np.full(len(ids), request.sampling.scoring_temperature, np.float32)
        rows, (targets, heat) = slice(first - span.start, last - span.start), upload([ids, heats], hidden.device)
        if wanted:
            logits = head.logits(hidden[rows], versions.rows(rows))
            own, lower = logits.gather(1, targets.long()), torch.arange(logits.shape[1], device=logits.device) < targets
            ranks = torch.where(lower, logits >= own, logits > own).sum(1) + 1
            tokens, values = (each.tolist() for each in _with_best(logits, targets, wanted, heat))
            tops = [dict(zip(each[1:], value[1:], strict=True)) for each, value in zip(tokens, values, strict=True)]
            request.score([value[0] for value in values], tops, ranks.tolist())
        else:
            request.score(head.logprobs(hidden[rows], versions.rows(rows), targets, heat).tolist(), [], [])
        if request.outcome is not None:
            return


def _with_best(logits: Tensor, tokens: Tensor, count: int, heat: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, its token and then the `count` likeliest; and their log-probs."""
    if count:
        best = ops.topk(logits, min(count, logits.shape[1]))
        order = logits.gather(1, best.long()).argsort(dim=1, descending=True, stable=True)
        tokens = torch.cat([tokens, best.gather(1, order)], 1)
    return tokens, ops.logprobs(logits, tokens, heat)


def _fetch(tensors: Sequence[Tensor], meanwhile: Callable[[], None]) -> list[Any]:
    """Their values. It does not wait for what `meanwhile` launches."""
    copies = [each.to("cpu", non_blocking=True) for each in tensors]
    copied = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None
    meanwhile()
    if copied is not None:
        copied.synchronize()
    return [each.tolist() for each in copies]


def _draw(logits: Tensor, draws: Draws, meanwhile: Meanwhile | None) -> Draws:
    """Returns what is left. A request that steers draws a row at a time, since each token changes the next draw.

    A row counts only if every drafted token before it is the one that was drawn.
    """
    steers: dict[int, Steer] = {}
    firsts, rows, requests, positions = [], list[int](), list[Request](), list[int]()
    for request, own in draws:
        firsts.append(len(rows))
        if request.steering is not None:
            own = own[:1]
            try:
                steers[len(rows)] = request.steering.next()
            except ValueError as error:
                request.fail(error.with_traceback(None))  # whose frames would keep the logits alive
        rows += own
        requests += [request] * len(own)
        positions += range(len(request.tokens), len(request.tokens) + len(own))
    if len(rows) < len(logits):
        logits = logits[indices(rows, logits.device)]
    dice = Dice.of(requests, positions, logits.device)
    drawn = dice.roll(steered(logits, steers) if steers else logits)
    alternatives = max(request.sampling.top_logprobs for request, _ in draws)
    found = _with_best(logits, drawn[:, None], alternatives, dice.scoring_heat)
    tokens, logprobs = _fetch(found, lambda: meanwhile(requests, drawn) if meanwhile else None)
    left = []
    for (request, own), first, stop in zip(draws, firsts, [*firsts[1:], len(rows)], strict=True):
        wanted = slice(1, 1 + request.sampling.top_logprobs)
        going = request.outcome is None
        for ids, values in zip(tokens[first:stop], logprobs[first:stop], strict=True):
            going = going and request.append(ids[0], values[0], dict(zip(ids[wanted], values[wanted], strict=True)))
        if going and own[stop - first :]:
            left.append((request, own[stop - first :]))
    return left
