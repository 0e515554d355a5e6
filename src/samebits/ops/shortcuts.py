"""Whether a faster library call may replace the fixed tiles that define a reference's bits.

That depends on the processor, the shape and the thread count, so it is tried: both run on operands that show any other
order of a sum. A result has the same bits whichever runs.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from samebits.ops.backend import exact_settings

P = ParamSpec("P")
R = TypeVar("R")

PATIENCE = 3  # calls with one shape before a trial is worth its time
_ROUNDS, _ENOUGH = 3, 4096  # results to compare
_DISTINCT_INPUTS, _DISTINCT_OUTPUTS = 13, 32


@dataclass
class _Record:
    calls: int = 0
    verdict: Any = None


def tried(trial: Callable[P, R], patience: int = PATIENCE) -> Callable[P, R | None]:
    """Gives None until the arguments have recurred at this thread count, and from then on one `trial`'s verdict."""

    @functools.lru_cache(maxsize=1 << 14)
    def record_of(*key: Any) -> _Record:
        return _Record()

    @functools.wraps(trial)
    def verdict(*args: P.args, **kwargs: P.kwargs) -> R | None:
        record = record_of(torch.get_num_threads(), *args, *kwargs.items())
        if record.calls < patience:
            record.calls += 1
        elif record.calls == patience:
            record.calls += 1
            with exact_settings(torch.device("cpu")):
                record.verdict = trial(*args, **kwargs)
        return record.verdict

    return verdict


def agree(
    fixed: Callable[..., Tensor], fast: Callable[..., Tensor], draw: Callable[[torch.Generator], Iterable[Tensor]]
) -> bool:
    """Whether the two give equal bytes for operands from `draw`."""
    random = torch.Generator().manual_seed(0)
    for _ in range(_ROUNDS):
        operands = tuple(draw(random))
        wanted, got = (call(*operands).flatten() for call in (fixed, fast))
        bits = torch.int32 if wanted.itemsize == 4 else torch.int16
        if not np.array_equal(wanted.view(bits).numpy(), got.view(bits).numpy()):
            return False
        if len(wanted) >= _ENOUGH:
            break
    return True


def by_distinct_rows(fixed: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
    """`fixed` of operands from `cancelling`, whose rows repeat, for the price of one tile."""
    return fixed(x[:_DISTINCT_INPUTS], weight).index_select(0, torch.arange(len(x)) % _DISTINCT_INPUTS)


def cancelling(
    rows: int, outputs: int, depth: int, dtype: torch.dtype, by_rows: bool, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """`x` and a weight, stored `by_rows` or by columns, whose terms cancel in pairs.

    Their product is nothing but the sum's rounding errors, which rounding it to half precision cannot hide.
    """
    x, some = (
        torch.randn(count, depth, generator=random, dtype=torch.float32)
        * torch.randint(-4, 5, (count, depth), generator=random).exp2()
        for count in (min(rows, _DISTINCT_INPUTS), _DISTINCT_OUTPUTS)
    )
    left, right = torch.randperm(depth, generator=random)[depth % 2 :].view(2, -1)
    x[:, left], some[:, left] = -x[:, right], some[:, right]
    some[-1] *= torch.finfo(dtype).tiny  # some instructions take subnormal values for zero
    x = x.to(dtype).index_select(0, torch.arange(rows) % _DISTINCT_INPUTS)
    usual, rare = some.to(dtype).split(_DISTINCT_OUTPUTS - 1)
    copies = -(-outputs // len(usual))
    weight = usual.repeat(copies, 1)[:outputs] if by_rows else usual.T.repeat(1, copies)[:, :outputs].contiguous().T
    weight[:1] = rare  # just once, as some instructions are very slow on subnormal values
    weight[1:2], weight[1:2, -1] = 0, -torch.finfo(dtype).tiny * torch.finfo(dtype).eps  # may underflow to -0
    return x, weight
