"""How many tokens each request drafts. That changes the time taken, and nothing else."""

from collections.abc import Sequence

from samebits.engine.drafters import Drafter, Passed
from samebits.engine.forward import Forward
from samebits.engine.request import Request

_MOST_ROWS = 512  # in a step that verifies
_MEMORY = 0.8  # the weight that a request's record keeps at each new draft
_PROBE = 8  # once in this many steps, a request with a poor record drafts a token, which is compared but not run


class Speculation:
    """A token is drafted if its chance of being reached and accepted pays for its row.

    That chance is estimated from the request's own record. A row costs about a quarter of a step in a small batch,
    where it only wakes experts, and its full share in a large one.
    """

    def __init__(self, drafter: Drafter | None, forward: Forward, rows: int) -> None:
        self.drafter, self._forward, self._batch_rows = drafter, forward, rows
        self._crowd = 16 if forward.model.device.type == "cpu" else 64  # the batch at which it is halfway between
        self._steps = self.drafts = self.drafted = self.accepted = 0

    def most_rows(self, requests: int) -> int:
        """In a step in which so many decode."""
        each = 1 + (self.drafter.length if self.drafter else 0)
        return min(self._batch_rows, max(requests, min(requests * each, _MOST_ROWS)))

    def expects(self, request: Request) -> bool:
        """Whether the request is likely to verify a draft in its next step: it does now, or has had no chance yet."""
        return self.drafter is not None and bool(not request.logprobs or (request.draft and request.verified))

    def step(self, passed: Passed, before: Sequence[int]) -> None:
        """Judge the drafts of requests that had `before` tokens, and make the next."""
        if self.drafter is None:
            return
        self._steps += 1
        drawn = []
        for (request, span), length in zip(passed.work, before, strict=True):
            if request.draft:
                self._judge(request, span.stop - length, length)
            if request.outcome is None and len(request.tokens) > length:
                drawn.append(request)
        most = self.most_rows(len(drawn)) // max(1, len(drawn)) - 1
        price, probing = 0.25 + 0.75 * len(drawn) / (len(drawn) + self._crowd), int(self._steps % _PROBE == 0)
        wanted = {}
        for request in drawn if most else ():
            request.verified = _worth(request, price, min(most, request.longest - len(request.tokens) - 1))
            count = request.verified or probing
            if count and self._forward.pool.reserve(request, len(request.tokens) + self.drafter.length):
                wanted[request] = count
        for request, draft in self.drafter.draft(self._forward, passed, wanted).items():
            request.draft = draft[: wanted[request]]

    def _judge(self, request: Request, verified: int, length: int) -> None:
        if compared := [a == b for a, b in zip(request.draft, request.tokens[length:], strict=False)]:
            request.hits = request.hits * _MEMORY + sum(compared)
            request.misses = request.misses * _MEMORY + (not compared[-1])
        if verified > 0:
            self.drafts += 1
            self.drafted += verified
            self.accepted += sum(compared[:verified])
        request.draft, request.verified = [], 0


def _worth(request: Request, price: float, most: int) -> int:
    chance, count = request.hits / (request.hits + request.misses), 0
    while count < most and chance ** (count + 1) >= price:
        count += 1
    return count
