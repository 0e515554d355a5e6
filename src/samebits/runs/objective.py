"""What the loop asks of supervised training and of GRPO alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from samebits.runs.rows import Row
from samebits.train import Example, PolicyLoss

Item = TypeVar("Item")
Record = dict[str, Any]


class Lesson(NamedTuple):
    """One step's examples, with what the logs should say of them."""

    examples: list[Example]
    figures: Record
    rollouts: Sequence[Record] = ()


class Objective(Protocol):
    loss: str | PolicyLoss
    updates: int  # of the weights, in one step

    def lesson(self, rows: Sequence[int], step: int) -> Lesson: ...

    def evaluate(self) -> Record: ...


def encoded(rows: Sequence[Row], encode: Callable[[dict[str, Any]], Item]) -> list[Item]:
    items = []
    for row in rows:
        with row.blamed():
            items.append(encode(row.fields()))
    return items
