"""What the ops' backward passes share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from samebits.ops.backend import require
from samebits.ops.exact import ExactSum, exact_total
from samebits.ops.formats import Packed, Rows


def link(rows: Rows | None) -> Tensor | None:
    """The tensor through which autograd reaches these rows."""
    return rows.link if isinstance(rows, Packed) else rows


def differentiating(*inputs: Rows | None) -> bool:
    """Whether an op must record its backward pass. If not, it goes straight to its body."""
    return torch.is_grad_enabled() and _wanted(inputs)


def sum_for(cache: Rows, given: ExactSum | None, device: torch.device) -> ExactSum:
    """Where a backward pass adds a cache's gradient: the caller's sum, which outlives the call, or a new one."""
    if given is None:
        return ExactSum.zeros(cache.shape, device)
    require(given.shape == cache.shape, "a cache's gradient must have the cache's shape")
    return given


def gradient_of(cache: Rows, total: ExactSum, given: ExactSum | None) -> Tensor | None:
    """What autograd gets for a cache: nothing if the caller keeps the sum."""
    return total.value(cache.dtype) if given is None and _wanted([cache]) else None


def repeat(weight: Tensor, count: int, total: ExactSum | None = None) -> Tensor:
    """`[count, *weight.shape]`. The copies' gradients are added exactly: into `total`, or else for autograd."""
    return _Repeat.apply(weight, count, total)


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, count: int, total: ExactSum | None) -> Tensor:
        ctx.total = total
        return weight.expand(count, *weight.shape).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, None]:
        if ctx.total is None:
            return exact_total(upstream, upstream.dtype), None, None
        ctx.total.add(upstream)
        return None, None, None


def _wanted(inputs: Iterable[Rows | None]) -> bool:
    return any(each is not None and each.requires_grad for each in map(link, inputs))
