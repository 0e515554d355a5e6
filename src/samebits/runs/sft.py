"""Supervised training."""

import math
from collections.abc import Sequence
from itertools import compress

import torch

from samebits.runs.encoding import Encoder
from samebits.runs.objective import Lesson, Record, encoded
from samebits.runs.rows import Row
from samebits.train import PolicyLoss

_SCORED = 512  # sequences at a time


class Supervised:
    loss: str | PolicyLoss = "cross_entropy"
    updates = 1

    def __init__(self, encoder: Encoder, rows: Sequence[Row], held_out: Sequence[Row], chunk: int | None) -> None:
        self.model, self.chunk = encoder.model, chunk
        self.held_out = [tokens for row in encoded(held_out, encoder.sequences) for tokens in row]
        self.rows = encoded(rows, encoder.sequences)

    def lesson(self, rows: Sequence[int], step: int) -> Lesson:
        return Lesson([tokens.example() for i in rows for tokens in self.rows[i]], {})

    @torch.no_grad()
    def evaluate(self) -> Record:
        sums = []
        for first in range(0, len(self.held_out), _SCORED):
            some = self.held_out[first : first + _SCORED]
            scores = self.model.logprobs([tokens.ids for tokens in some], chunk_tokens=self.chunk)
            sums += [math.fsum(compress(own.tolist(), tokens.learnt)) for own, tokens in zip(scores, some, strict=True)]
        return {"eval_loss": -math.fsum(sums) / sum(tokens.learnt.count(1) for tokens in self.held_out)}
