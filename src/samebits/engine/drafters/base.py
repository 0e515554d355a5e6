"""The drafters' interface."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from samebits.engine.forward import Forward, Run, Shape
from samebits.engine.request import Request
from samebits.engine.scheduler import Work
from samebits.layers.batch import State


class Passed(NamedTuple):
    """A step that has run. Its requests have their new tokens."""

    work: Work
    features: Sequence[Tensor]  # a row for each position of the work: the head's input, then each tap
    prefills: bool


class Drafter(ABC):
    length = 4  # of its longest draft
    taps: Sequence[int] = ()  # the layers whose input it reads; the number of layers stands for the last one's output
    states: Sequence[State] = ()  # which it keeps in the pool

    @abstractmethod
    def draft(self, forward: Forward, passed: Passed, wanted: Mapping[Request, int]) -> dict[Request, list[int]]:
        """Called after every step. For some of the `wanted` requests, up to so many tokens that may come next.

        Those requests have pages for `length` tokens more.
        """

    def warm_up(  # noqa: B027
        self,
        forward: Forward,
        runs: Sequence[Run],
        features: Sequence[Tensor],
        shape: Shape,
        requests: Sequence[Request],
    ) -> None:
        """Compile and capture what follows an idle step. If drafts may follow it, `requests` has one for each run."""


class HostDrafter(Drafter):
    """A drafter that needs only the tokens."""

    @abstractmethod
    def guess(self, request: Request, count: int) -> Sequence[int]:
        """Up to `count` tokens that may follow `request.tokens`."""

    def draft(self, forward: Forward, passed: Passed, wanted: Mapping[Request, int]) -> dict[Request, list[int]]:
        guesses = {request: self.guess(request, count) for request, count in wanted.items()}
        return {r: forward.model.check_tokens(guess, "a draft") for r, guess in guesses.items() if len(guess)}
