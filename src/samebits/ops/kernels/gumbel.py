"""Sampling: the filters become a floor on the logits, then each segment of the vocabulary puts up its best token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops import gumbel
from samebits.ops.gumbel import Filters
from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, power_of_2, program
from samebits.ops.kernels.select import topk

STRIDE, MIX_1, MIX_2 = tl.constexpr(gumbel.STRIDE), tl.constexpr(gumbel.MIX_1), tl.constexpr(gumbel.MIX_2)
SEGMENT = 1024
SHORTLIST = 2048  # the best logits, among which a floor nearly always lies
REACH = tl.constexpr(48.0)  # the noise spans less than this, so a token further below the best is never drawn


def sample(logits: Tensor, temperature: Tensor, keys: Tensor, positions: Tensor, filters: Filters | None) -> Tensor:
    logits, temperature = aligned(logits), aligned(temperature)
    (rows, vocabulary), segments = logits.shape, cdiv(logits.shape[1], SEGMENT)
    floors = None
    if filters is not None:
        floors, best = logits.new_empty(rows), logits.gather(1, topk(logits, min(vocabulary, SHORTLIST), None).long())
        settings = (temperature, *map(aligned, filters))
        launch(_floors, (rows,), logits, best, *settings, floors, vocabulary, best.shape[1], BLOCK=8192, warps=16)
    scores, tokens = logits.new_empty(rows, segments), logits.new_empty(rows, segments, dtype=torch.int32)
    noise = (aligned(keys), aligned(positions))
    launch(_race, (rows, segments), logits, temperature, *noise, floors, scores, tokens, vocabulary, SEGMENT=SEGMENT)
    out = tokens.new_empty(rows)
    launch(_winner, (rows,), scores, tokens, out, SEGMENTS=segments, BLOCK=power_of_2(segments), warps=1)
    return out


@triton.jit
def _survey(
    logits: tl.tensor, vocabulary: tl.tensor, pivot: tl.tensor, top: tl.tensor, heat: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the logits from `pivot` up (their count if `heat` is None), their least, and the next below."""
    weight = tl.zeros((BLOCK,), tl.float32)
    least, below = weight + float("inf"), weight - float("inf")
    for first in tl.range(0, vocabulary, BLOCK, num_stages=2):
        tokens = first + tl.arange(0, BLOCK)
        row = tl.load(logits + tokens, mask=tokens < vocabulary, other=-float("inf"))
        weight += tl.where(row >= pivot, 1.0 if heat is None else tl.exp((row - top) * (1.0 / heat)), 0.0)
        least = tl.where(row >= pivot, tl.minimum(least, row), least)
        below = tl.where(row < pivot, tl.maximum(below, row), below)
    return tl.sum(weight), tl.min(least), tl.max(below)


@triton.jit
def _bisect(
    logits: tl.tensor,
    vocabulary: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    heat: tl.tensor,
    wanted: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest floor, from `low` up, that keeps the `wanted` weight. Each step lands on a logit."""
    high = top
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        weight, least, below = _survey(logits, vocabulary, tl.where(pivot > low, pivot, high), top, heat, BLOCK)
        low = tl.where(weight >= wanted, least, low)
        high = tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def _floors(
    logits: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    floors: tl.tensor,
    vocabulary: tl.tensor,
    listed: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row = program(0)
    logits, best = logits + row * vocabulary, best + row * listed
    heat, k, p, ratio = tl.load(temperature + row), tl.load(top_k + row), tl.load(top_p + row), tl.load(min_p + row)
    floor = tl.full((), -float("inf"), tl.float32)
    if (heat > 0) & ((k > 0) | (p < 1) | (ratio > 0)):
        top = _survey(best, listed, float("inf"), None, None, BLOCK)[2]
        floor = top - REACH * heat
        if k > 0:
            source, size = tl.where(k <= listed, best, logits), tl.where(k <= listed, listed, vocabulary)
            floor = _bisect(source, size, floor, top, None, k.to(tl.float32), BLOCK)
        if p < 1:
            wanted = p * _survey(logits, vocabulary, floor, top, heat, BLOCK)[0]
            short = _survey(best, listed, floor, top, heat, BLOCK)[0] >= wanted
            source, size = tl.where(short, best, logits), tl.where(short, listed, vocabulary)
            floor = _bisect(source, size, floor, top, heat, wanted, BLOCK)
        floor = tl.maximum(floor, top + heat * tl.log(ratio))
    tl.store(floors + row, floor)


@triton.jit
def _noise(key: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    z = (tokens.to(tl.uint64) + (position.to(tl.uint64) << 32)) * STRIDE + key.to(tl.uint64)
    z = (z ^ (z >> 30)) * MIX_1
    z = (z ^ (z >> 27)) * MIX_2
    uniform = tl.minimum(((z >> 12).to(tl.float32) + 0.5) * 2.0**-52, 1.0 - 2.0**-24)
    # -log(1 - u). Winners have a small u, where 1 - u would round, so a series takes over there.
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1.0 / 3.0 + uniform * 0.25)))
    return -tl.log(tl.where(uniform < 1.0 / 32.0, series, -tl.log(1.0 - uniform)))


@triton.jit
def _race(
    logits: tl.tensor,
    temperature: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    floors: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    vocabulary: tl.tensor,
    SEGMENT: tl.constexpr,
) -> None:
    begin()
    row, first = program(0), tl.program_id(1) * SEGMENT
    tokens = first + tl.arange(0, SEGMENT)
    score = tl.load(logits + row * vocabulary + tokens, mask=tokens < vocabulary, other=-float("inf"))
    heat = tl.load(temperature + row)
    if floors is not None:
        score = tl.where(score < tl.load(floors + row), -float("inf"), score)
    if heat > 0:
        score = score / heat + _noise(tl.load(keys + row), tl.load(positions + row), tokens)
    best, lane = tl.max(tl.where(score != score, float("inf"), score), 0, return_indices=True)
    target = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + target, best)
    tl.store(winners + target, first + lane)


@triton.jit
def _winner(scores: tl.tensor, winners: tl.tensor, out: tl.tensor, SEGMENTS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    begin()
    row, segments = program(0), tl.arange(0, BLOCK)
    best = tl.argmax(tl.load(scores + row * SEGMENTS + segments, mask=segments < SEGMENTS, other=-float("inf")), 0)
    tl.store(out + row, tl.load(winners + row * SEGMENTS + best))
