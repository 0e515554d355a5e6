"""From the gradient of the router's weights to that of its logits. One warp takes a row."""

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops import routing
from samebits.ops.kernels.launch import aligned, begin, launch, power_of_2, program
from samebits.ops.kernels.routing import scores_of
from samebits.ops.routing import Routing

TAIL = tl.constexpr(routing.TAIL)


def backward(
    logits: Tensor, ids: Tensor, weights: Tensor, grad: Tensor, routing: Routing, share: float, out: Tensor
) -> None:
    launch(
        _select_backward,
        (len(out),),
        *(logits, ids, weights, aligned(grad), out, share),
        EXPERTS=logits.shape[2],
        SEGMENTS=logits.shape[1],
        TOP_K=routing.top_k,
        SLOTS=ids.shape[1],
        SCORING=routing.scoring,
        PADDED=out.shape[1],
        BLOCK=max(64, power_of_2(out.shape[1])),
        warps=1,
    )


@triton.jit
def _select_backward(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    share: tl.tensor,
    EXPERTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    SCORING: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row, experts = program(0), tl.arange(0, BLOCK)
    total, scores = scores_of(logits, row, experts, EXPERTS, SEGMENTS, SCORING)
    weight, incoming = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        chosen = experts == tl.load(ids + row * SLOTS + slot)
        weight = tl.where(chosen, tl.load(weights + row * SLOTS + slot), weight)
        incoming = tl.where(chosen, tl.load(grad + row * SLOTS + slot), incoming)
    d_logs = incoming * weight - weight * (tl.sum(incoming * weight) * share)
    if SCORING == "softmax":
        d_logits = d_logs - scores * tl.sum(d_logs)
    elif SCORING == "sigmoid":
        d_logits = d_logs * tl.sigmoid(-total)
    else:
        d_logits = d_logs * 0.5 * tl.where(total < TAIL, 1.0, tl.sigmoid(total) / (scores * scores))
    tl.store(out + row * PADDED + experts, d_logits, mask=experts < PADDED)
