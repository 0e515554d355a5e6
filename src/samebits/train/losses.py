"""Losses for each token.

Ours are elementwise, and run on the device over a whole pack, so that nothing waits between forward and backward.
A user's runs on the CPU, an example at a time. Either way batching cannot touch a bit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.models.checks import check_amount
from samebits.ops.paging import upload
from samebits.train.example import Example

Function = Callable[[Tensor, Example], Tensor]


class _Joined(NamedTuple):
    """Examples end to end."""

    weights: Tensor
    old_logprobs: Tensor | None = None
    advantages: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class PolicyLoss:
    """`-min(r * A, clip(r) * A)`, where `r = exp(logprob - old_logprob)`. With `clip=None`, `-r * A`.

    `r` is clipped to `1 - clip` and `1 + clip_high`, which defaults to `clip`. `kl` weighs the estimate
    `exp(d) - d - 1` of the KL to the base model, where `d` is its log-prob less ours; that costs a scoring pass.
    """

    clip: float | None = 0.2
    clip_high: float | None = None
    kl: float = 0.0

    def __post_init__(self) -> None:
        for name in ("clip", "clip_high", "kl"):
            if getattr(self, name) is not None:
                check_amount(getattr(self, name), name)

    def __call__(self, logprobs: Tensor, example: Example | _Joined, base: Tensor | None = None) -> Tensor:
        assert example.old_logprobs is not None and example.advantages is not None
        change, low = logprobs - example.old_logprobs, math.inf if self.clip is None else self.clip
        least, most = (
            math.log1p(-low) if low < 1 else -math.inf,
            math.log1p(low if self.clip_high is None else self.clip_high),
        )
        # Clipping comes before `exp`, whose overflow would spoil even a gradient of zero.
        loss = (
            -torch.where(example.advantages < 0, change.clamp(min=least), change.clamp(max=most)).exp()
            * example.advantages
        )
        if self.kl:
            if base is None:
                raise ValueError("a PolicyLoss with kl needs the base model's log-probs")
            gap = (base - logprobs).where(example.weights != 0, 0.0)
            loss = loss + self.kl * (gap.exp() - 1 - gap)
        return loss


@dataclass(frozen=True, kw_only=True)
class IndexerLoss:
    """The KL from each indexer's attention to its scores: `weight` times the sum over layers of the mean over queries.

    It trains the indexers' own weights, or their LoRA if that targets `indexer`. In the dense `warmup`, attention
    reads all keys and nothing else learns.
    """

    weight: float = 1.0
    warmup: bool = False

    def __post_init__(self) -> None:
        check_amount(self.weight, "weight", zero=False)


def _cross_entropy(logprobs: Tensor, example: Example) -> Tensor:
    return -logprobs


NAMED: dict[str, Function] = {
    "cross_entropy": _cross_entropy,
    "importance_sampling": PolicyLoss(clip=None),
    "ppo": PolicyLoss(),
    "grpo": PolicyLoss(),
}


def named(loss: str | Function) -> Function:
    if callable(loss) and not isinstance(loss, type):
        return loss
    if not isinstance(loss, str) or loss not in NAMED:
        raise ValueError(f"loss must be {', '.join(NAMED)}, a PolicyLoss(...) or a function, not {loss!r}")
    return NAMED[loss]


def weighted(
    function: Callable[..., Tensor], logprobs: Tensor, examples: Sequence[Example], bases: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Weight times loss for each token of a pack, and the gradient of their sum. `bases` are for a KL."""
    if function is _cross_entropy or type(function) is PolicyLoss:
        fields = _Joined._fields[: 1 if function is _cross_entropy else 3]
        columns = [[getattr(example, name) for example in examples] for name in fields] + [bases] * bool(bases)
        joined = upload([torch.cat(list(column)).numpy() for column in columns], logprobs.device)
        return _weighted(partial(function, base=joined.pop()) if bases else function, logprobs, _Joined(*joined))
    pieces = logprobs.cpu().split([len(example.weights) for example in examples])
    functions: list[Function] = [partial(function, base=base) for base in bases]
    functions = functions or [function] * len(examples)
    terms, gradients = zip(*map(_weighted, functions, pieces, examples), strict=True)
    return torch.cat(terms).to(logprobs.device), torch.cat(gradients).to(logprobs.device)


@torch.enable_grad()
def _weighted(function: Function, logprobs: Tensor, example: Any) -> tuple[Tensor, Tensor]:
    leaf = logprobs.clone().requires_grad_()
    losses = function(leaf, example)
    if not isinstance(losses, Tensor) or losses.shape != leaf.shape:
        got = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(f"a loss must return a tensor with one value for each of the {len(leaf)} log-probs, not {got}")
    terms = (losses.float() * example.weights).where(example.weights != 0, 0.0)
    (gradient,) = torch.autograd.grad(terms.sum(), leaf, allow_unused=True) if terms.requires_grad else (None,)
    if gradient is None and terms.any():
        raise ValueError("the loss does not depend on the log-probs that it was given")
    return terms.detach(), torch.zeros_like(logprobs) if gradient is None else gradient
