"""The router of a mixture of experts."""

import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel
from samebits.ops.select import topk


class Routing(NamedTuple):
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"]
    normalize: bool = True  # divide the chosen scores by their sum
    scale: float = 1.0
    shared: int = 0  # experts after the routed ones, which every token takes with weight 1
    groups: int = 1  # of experts, each ranked by the sum of its best two
    top_groups: int = 1  # experts are chosen within these

    def check(self, experts: int) -> None:
        require(self.scoring in ("softmax", "sigmoid", "sqrtsoftplus"), f"scoring {self.scoring!r} is not supported")
        require(0 < self.top_groups <= self.groups, f"cannot take {self.top_groups} of {self.groups} groups of experts")
        size, rest = divmod(experts, self.groups)
        require(not rest and (size > 1 or self.groups == 1), f"{experts} experts do not make {self.groups} groups")
        require(
            0 < self.top_k <= size * self.top_groups, f"cannot take {self.top_k} of {size * self.top_groups} experts"
        )


def route(
    x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing, given: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Choose experts for `x [rows, K]` with `weight [experts, K]`, which may be fp32. All arithmetic is fp32.

    `bias [experts]` takes part in the choice but not in the weights. `given [rows, top_k]` replaces the choice; an
    expert that it repeats gets the added weights, and the spare slots go to others with weight 0. Returns int32 expert
    ids, ascending, and fp32 weights, both `[rows, top_k + shared]`.
    """
    require(x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1], "route takes x [rows, K] and weight [E, K]")
    require(weight.dtype in (x.dtype, torch.float32), "the router's weight must be fp32 or in x's dtype")
    require(bias is None or bias.shape == weight.shape[:1], "bias must be [experts]")
    require(given is None or given.shape == (len(x), routing.top_k), "given must be [rows, top_k]")
    routing.check(len(weight))
    return _route(x, weight, bias, routing, given)


def _scores(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "sqrtsoftplus":
        # `softplus` gives other bits in a vector's scalar tail. float64 keeps small values of log(1 + e) accurate.
        return (logits.relu() + (1 + (-logits.double().abs()).exp()).log()).float().sqrt()
    return logits.softmax(1) if scoring == "softmax" else fixed.sigmoid(logits)


@with_kernel("routing.route")
def _route(
    x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing, given: Tensor | None
) -> tuple[Tensor, Tensor]:
    scores = _scores(fixed.matmul(x.float(), weight.float()), routing.scoring)
    ranking = scores if bias is None else scores + bias
    if given is not None:
        ranking = (given[..., None] == torch.arange(len(weight))).sum(1).float()
        scores = scores * ranking
    elif routing.top_groups < routing.groups:
        groups = ranking.unflatten(1, (routing.groups, -1))
        best = topk(groups.topk(2).values.sum(2), routing.top_groups)
        ranking = groups.where((best[..., None] == torch.arange(routing.groups)).any(1)[..., None], -math.inf).flatten(
            1
        )
    ids = topk(ranking, routing.top_k)
    weights = scores.gather(1, ids.long())
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    shared = torch.arange(len(weight), len(weight) + routing.shared, dtype=torch.int32).expand(len(x), -1)
    return torch.cat([ids, shared], 1), F.pad(weights * routing.scale, (0, routing.shared), value=1.0)
