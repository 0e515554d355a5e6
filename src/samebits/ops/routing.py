"""The router of a mixture of experts."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel
from samebits.ops.select import topk


class Routing(NamedTuple):
    top_k: int
    scoring: Literal["softmax", "sigmoid"]
    normalize: bool = True  # divide the chosen scores by their sum
    scale: float = 1.0
    shared: int = 0  # experts after the routed ones, which every token takes with weight 1


def route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Choose experts for `x [rows, K]` with `weight [experts, K]`, which may be fp32. All arithmetic is fp32.

    `bias [experts]` takes part in the choice but not in the weights. Returns int32 expert ids, ascending, and fp32
    weights, both `[rows, top_k + shared]`.
    """
    require(x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1], "route takes x [rows, K] and weight [E, K]")
    require(weight.dtype in (x.dtype, torch.float32), "the router's weight must be fp32 or in x's dtype")
    require(bias is None or bias.shape == weight.shape[:1], "bias must be [experts]")
    require(0 < routing.top_k <= len(weight), "top_k must be from 1 to the number of experts")
    require(routing.scoring in ("softmax", "sigmoid"), "scoring must be softmax or sigmoid")
    return _route(x, weight, bias, routing)


@with_kernel("routing.route")
def _route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    logits = fixed.matmul(x.float(), weight.float())
    scores = logits.softmax(1) if routing.scoring == "softmax" else fixed.sigmoid(logits)
    ids = topk(scores if bias is None else scores + bias, routing.top_k)
    weights = scores.gather(1, ids.long())
    if routing.normalize:
        weights = weights / weights.sum(1, keepdim=True)
    shared = torch.arange(len(weight), len(weight) + routing.shared, dtype=torch.int32).expand(len(x), -1)
    return torch.cat([ids, shared], 1), F.pad(weights * routing.scale, (0, routing.shared), value=1.0)
