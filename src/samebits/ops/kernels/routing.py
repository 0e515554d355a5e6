"""The router. It has few outputs, so K is cut into fixed segments, which are added in order at every batch size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.cutoff import choose
from samebits.ops.kernels.launch import aligned, begin, cdiv, half_precision, launch, power_of_2, program
from samebits.ops.kernels.tiles import Tiles
from samebits.ops.routing import Routing

SEGMENT = 512


def _choose_tiles(rows: int, weight: Tensor) -> Tiles:
    """For a few rows, all of a segment's reads are in flight at once. An fp32 weight needs three accumulators."""
    if rows <= 16:
        return Tiles(16, 8, 128, 1, 5).fitted()
    if rows <= 1024:
        return Tiles(64, 32, 128, 4, 3).fitted()
    return Tiles(128, 32 if weight.dtype == torch.float32 or len(weight) <= 32 else 128, 64, 4, 3).fitted()


def segment_logits(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` as fp32 `[rows, segments, outputs]`."""
    (rows, depth), experts = x.shape, len(weight)
    logits = x.new_empty(rows, cdiv(depth, SEGMENT), experts, dtype=torch.float32)
    tiles = _choose_tiles(rows, weight)
    launch(
        _logits,
        (cdiv(rows, tiles.m) * cdiv(experts, tiles.n), logits.shape[1]),
        *(half_precision(x), aligned(weight), logits, rows),
        EXPERTS=experts,
        K=depth,
        SEGMENT=SEGMENT,
        BM=tiles.m,
        BN=tiles.n,
        BK=tiles.k,
        warps=tiles.warps,
        stages=tiles.stages,
    )
    return logits


def route(
    x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing, given: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    logits, rows, experts = segment_logits(x, weight), len(x), len(weight)
    ids = x.new_empty(rows, routing.top_k + routing.shared, dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)
    launch(
        _select,
        (rows,),
        *(
            logits,
            *(None if each is None else aligned(each) for each in (bias, given)),
            ids,
            weights,
            float(routing.scale),
        ),
        EXPERTS=experts,
        SEGMENTS=logits.shape[1],
        TOP_K=routing.top_k,
        SHARED=routing.shared,
        SCORING=routing.scoring,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        NORMALIZE=routing.normalize,
        BLOCK=max(64, power_of_2(experts)),
        warps=1,
    )
    return ids, weights, logits


@triton.jit(do_not_specialize=["M"])
def _logits(
    x: tl.tensor,
    w: tl.tensor,
    logits: tl.tensor,
    M: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    SEGMENT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    begin()
    across, segment = tl.cdiv(EXPERTS, BN), tl.program_id(1)
    rows = program(0) // across * BM + tl.arange(0, BM)[:, None]
    experts = tl.program_id(0) % across * BN + tl.arange(0, BN)
    # An fp32 weight is the sum of three pieces of the input's dtype, scaled up lest fp16 underflow. Each has its own
    # chain along K, so no tiling changes a bit.
    WIDE: tl.constexpr = w.dtype.element_ty == tl.float32
    STEP: tl.constexpr = 1 << x.dtype.element_ty.fp_mantissa_width
    total = tl.zeros((BM, BN), tl.float32)
    finer, finest = total, total
    for k in range(0, min(SEGMENT, K), BK):
        depth = segment * SEGMENT + k + tl.arange(0, BK)[None, :]
        a = tl.load(x + rows * K + depth, mask=(rows < M) & (depth < K), other=0.0)
        b = tl.load(w + experts[:, None] * K + depth, mask=(experts[:, None] < EXPERTS) & (depth < K), other=0.0)
        total = tl.dot(a, b.to(a.dtype).T, total)
        if WIDE:
            b = (b - b.to(a.dtype)) * STEP
            finer = tl.dot(a, b.to(a.dtype).T, finer)
            b = (b - b.to(a.dtype)) * STEP
            finest = tl.dot(a, b.to(a.dtype).T, finest)
    if WIDE:  # Triton would fold a plain addition into a product that has a single step
        total = tl.fma(tl.fma(finest, 1 / STEP, finer), 1 / STEP, total)
    target = logits + (rows * tl.num_programs(1) + segment) * EXPERTS + experts[None, :]
    tl.store(target, total, mask=(rows < M) & (experts[None, :] < EXPERTS))


@triton.jit
def _within_best_groups(ranking: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP: tl.constexpr) -> tl.tensor:
    experts = tl.arange(0, ranking.shape[0])
    merit = tl.zeros_like(ranking)
    for group in tl.static_range(GROUPS):
        members = tl.where(experts // SIZE == group, ranking, -float("inf"))
        best, leader = tl.max(members, 0, return_indices=True)
        merit = tl.where(
            experts // SIZE == group, best + tl.max(tl.where(experts == leader, -float("inf"), members)), merit
        )
    # Each expert carries its group's merit, so whole groups are chosen.
    return tl.where(choose(merit, SIZE * GROUPS, SIZE * TOP)[0], ranking, -float("inf"))


@triton.jit
def scores_of(
    logits: tl.tensor,
    row: tl.tensor,
    experts: tl.tensor,
    EXPERTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SCORING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A row's logits and scores."""
    live = experts < EXPERTS
    total = tl.zeros(experts.shape, tl.float32)
    for segment in tl.static_range(SEGMENTS):
        total += tl.load(logits + (row * SEGMENTS + segment) * EXPERTS + experts, mask=live, other=-float("inf"))
    if SCORING == "sqrtsoftplus":
        soft = tl.log(1.0 + tl.exp(-tl.abs(total).to(tl.float64)))
        scores = tl.sqrt_rn((tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL) + soft).to(tl.float32))
    else:
        scores = tl.softmax(total, 0) if SCORING == "softmax" else tl.sigmoid(total)
    return total, scores


@triton.jit
def _select(
    logits: tl.tensor,
    bias: tl.tensor,
    given: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    SCORING: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row, experts = program(0), tl.arange(0, BLOCK)
    live = experts < EXPERTS
    _, scores = scores_of(logits, row, experts, EXPERTS, SEGMENTS, SCORING)
    ranking = scores if bias is None else scores + tl.load(bias + experts, mask=live, other=0.0)
    if given is not None:
        ranking = tl.zeros((BLOCK,), tl.float32)
        for slot in tl.static_range(TOP_K):
            ranking += experts == tl.load(given + row * TOP_K + slot)
        scores *= ranking
    elif TOP_GROUPS < GROUPS:
        ranking = _within_best_groups(ranking, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    chosen, rank = choose(ranking, EXPERTS, TOP_K)
    if NORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    first = row * (TOP_K + SHARED)
    tl.store(ids + first + rank, experts, mask=chosen)
    tl.store(weights + first + rank, scores * scale, mask=chosen)
    for shared in tl.static_range(SHARED):
        tl.store(ids + first + TOP_K + shared, EXPERTS + shared)
        tl.store(weights + first + TOP_K + shared, 1.0)
