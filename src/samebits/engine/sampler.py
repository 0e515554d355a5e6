"""A step's hidden states to tokens and log-probs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits import ops
from samebits.engine.request import Request
from samebits.engine.scheduler import Work
from samebits.layers.head import Head
from samebits.layers.versions import RowVersions
from samebits.ops.paging import upload


def complete_step(head: Head, hidden: Tensor, versions: RowVersions, work: Work) -> None:
    """Give each request the log-probs that it wants, and a new token if the step reached its end."""
    end, rows, ready = 0, [], []
    for request, span in work:
        end += len(span)
        if request.unscored:
            own = slice(end - len(span), end)
            _score_prompt(head, hidden[own], versions.rows(own), request, span)
        if span.stop == len(request.tokens) and request.outcome is None:
            if span.stop >= request.longest:
                request.finish("length")
            else:
                rows.append(end - 1)
                ready.append(request)
    if ready:
        _draw(head, hidden, versions, rows, ready)


def _score_prompt(head: Head, hidden: Tensor, versions: RowVersions, request: Request, span: range) -> None:
    first, stop = request.unscored.start, min(span.stop, request.unscored.stop)
    if first < stop:
        targets = np.array(request.tokens[first + 1 : stop + 1], np.int32)[:, None]
        heat = np.full(len(targets), request.sampling.scoring_temperature, np.float32)
        rows, wanted = slice(first - span.start, stop - span.start), upload([targets, heat], hidden.device)
        request.score(head.logprobs(hidden[rows], versions.rows(rows), *wanted).tolist())


def _draw(head: Head, hidden: Tensor, versions: RowVersions, rows: Sequence[int], requests: Sequence[Request]) -> None:
    settings = [request.sampling for request in requests]
    columns: list[NDArray[Any]] = [
        np.array(rows, np.int32),
        np.array([sampling.scoring_temperature for sampling in settings], np.float32),
        np.array([sampling.temperature for sampling in settings], np.float32),
        np.array([request.key for request in requests], np.int64),
        np.array([len(request.tokens) for request in requests], np.int32),
    ]
    if any(sampling.filtered for sampling in settings):
        columns += [
            np.array([sampling.top_k for sampling in settings], np.int32),
            np.array([sampling.top_p for sampling in settings], np.float32),
            np.array([sampling.min_p for sampling in settings], np.float32),
        ]
    chosen, scoring_heat, heat, keys, positions, *filters = upload(columns, hidden.device)
    logits = (
        head.logits(hidden, versions)
        if len(rows) == len(hidden)
        else head.logits(hidden[chosen], versions.rows(chosen))
    )
    tokens = ops.sample(logits, heat, keys, positions, ops.Filters(*filters) if filters else None)[:, None]
    if alternatives := min(len(head.weight), max(sampling.top_logprobs for sampling in settings)):
        best = ops.topk(logits, alternatives)
        order = logits.gather(1, best.long()).argsort(dim=1, descending=True, stable=True)
        tokens = torch.cat([tokens, best.gather(1, order)], 1)
    logprobs = ops.logprobs(logits, tokens, scoring_heat)
    for request, ids, values in zip(requests, tokens.tolist(), logprobs.tolist(), strict=True):
        wanted = slice(1, 1 + request.sampling.top_logprobs)
        request.append(ids[0], values[0], dict(zip(ids[wanted], values[wanted], strict=True)))
