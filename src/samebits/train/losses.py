"""Losses for each token of one example. They run on the CPU, an example at a time, so batching cannot touch them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits.models.checks import check_amount
from samebits.train.example import Example

Function = Callable[[Tensor, Example], Tensor]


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

    def __call__(self, logprobs: Tensor, example: Example, base: Tensor | None = None) -> Tensor:
        assert example.old_logprobs is not None and example.advantages is not None
        ratio, low = (logprobs - example.old_logprobs).exp(), math.inf if self.clip is None else self.clip
        high = low if self.clip_high is None else self.clip_high
        clipped = torch.where(example.advantages < 0, ratio.clamp(min=1 - low), ratio.clamp(max=1 + high))
        loss = -clipped * example.advantages
        if self.kl:
            assert base is not None
            gap = (base - logprobs).where(example.weights != 0, 0.0)
            loss = loss + self.kl * (gap.expm1() - gap)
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
    if callable(loss):
        return loss
    if not isinstance(loss, str) or loss not in NAMED:
        raise ValueError(f"loss must be {', '.join(NAMED)}, a PolicyLoss or a function, not {loss!r}")
    return NAMED[loss]


@torch.enable_grad()
def weighted(function: Function, logprobs: Tensor, example: Example) -> tuple[Tensor, Tensor]:
    """Weight times loss for each token, and the gradient of their sum."""
    leaf = logprobs.clone().requires_grad_()
    losses = function(leaf, example)
    if not isinstance(losses, Tensor) or losses.shape != leaf.shape:
        got = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(f"a loss must return a tensor with one value for each of the {len(leaf)} log-probs, not {got}")
    terms = (losses.float() * example.weights).where(example.weights != 0, 0.0)
    (gradient,) = torch.autograd.grad(terms.sum(), leaf, allow_unused=True) if terms.requires_grad else (None,)
    if gradient is None:
        raise ValueError("the loss does not depend on the log-probs that it was given")
    return terms.detach(), gradient
