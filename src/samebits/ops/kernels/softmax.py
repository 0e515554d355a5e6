"""Log-probs. The vocabulary is cut into fixed segments, so that a single row still fills the chip."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, power_of_2, program

SEGMENT = 2048


def logprobs(logits: Tensor, tokens: Tensor, temperature: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    logits, temperature = aligned(logits), aligned(temperature)
    (rows, vocabulary), segments = logits.shape, cdiv(logits.shape[1], SEGMENT)
    summary = tops, masses = logits.new_empty(rows, segments), logits.new_empty(rows, segments)
    launch(_summarize, (rows, segments), logits, temperature, tops, masses, vocabulary, SEGMENT=SEGMENT)
    out = logits.new_empty(tokens.shape)
    launch(
        _pick,
        tuple(tokens.shape),
        *(logits, temperature, tops, masses, aligned(tokens), out, vocabulary),
        SEGMENTS=segments,
        BLOCK=power_of_2(segments),
        warps=1,
    )
    return out, summary


def backward(
    logits: Tensor, tokens: Tensor, temperature: Tensor, summary: Sequence[Tensor], upstream: Tensor, dtype: torch.dtype
) -> Tensor:
    (rows, vocabulary), segments = logits.shape, summary[0].shape[1]
    out = logits.new_empty(rows, cdiv(vocabulary, 16) * 16, dtype=dtype)
    launch(
        _backward,
        (rows, segments),
        *(
            aligned(logits),
            aligned(temperature),
            *summary,
            aligned(tokens),
            aligned(upstream),
            out,
            vocabulary,
            out.shape[1],
        ),
        COUNT=tokens.shape[1],
        SEGMENT=SEGMENT,
        SEGMENTS=segments,
        BLOCK=power_of_2(segments),
    )
    return out[:, :vocabulary]


@triton.jit
def _summarize(
    logits: tl.tensor,
    temperature: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    vocabulary: tl.tensor,
    SEGMENT: tl.constexpr,
) -> None:
    begin()
    row, tokens = program(0), tl.program_id(1) * SEGMENT + tl.arange(0, SEGMENT)
    raw = tl.load(logits + row * vocabulary + tokens, mask=tokens < vocabulary, other=0.0)
    scaled = tl.where(tokens < vocabulary, tl.div_rn(raw, tl.load(temperature + row)), -float("inf"))
    top = tl.maximum(tl.max(scaled), -3e38)
    target = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(tops + target, top)
    tl.store(masses + target, tl.sum(tl.exp(scaled - top)))


@triton.jit
def _normaliser(
    tops: tl.tensor, masses: tl.tensor, SEGMENTS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row's largest scaled logit, and the log of the sum below it."""
    segments = tl.arange(0, BLOCK)
    each_top = tl.load(tops + program(0) * SEGMENTS + segments, mask=segments < SEGMENTS, other=-float("inf"))
    each_mass = tl.load(masses + program(0) * SEGMENTS + segments, mask=segments < SEGMENTS, other=0.0)
    top = tl.max(each_top)
    return top, tl.log(tl.sum(each_mass * tl.exp(each_top - top)))


@triton.jit
def _pick(
    logits: tl.tensor,
    temperature: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    vocabulary: tl.tensor,
    SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row = program(0)
    top, log_mass = _normaliser(tops, masses, SEGMENTS, BLOCK)
    target = row * tl.num_programs(1) + tl.program_id(1)
    token = tl.load(tokens + target)
    logit = tl.load(logits + row * vocabulary + token, mask=(token >= 0) & (token < vocabulary), other=float("nan"))
    tl.store(out + target, (tl.div_rn(logit, tl.load(temperature + row)) - top) - log_mass)


@triton.jit
def _backward(
    logits: tl.tensor,
    temperature: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    tokens: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    vocabulary: tl.tensor,
    stride: tl.tensor,
    COUNT: tl.constexpr,
    SEGMENT: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row, columns = program(0), tl.program_id(1) * SEGMENT + tl.arange(0, SEGMENT)
    raw, heat = tl.load(logits + row * vocabulary + columns, mask=columns < vocabulary), tl.load(temperature + row)
    top, log_mass = _normaliser(tops, masses, SEGMENTS, BLOCK)
    p = tl.exp((tl.div_rn(raw, heat) - top) - log_mass)
    total = tl.zeros((SEGMENT,), tl.float32)
    for i in range(COUNT):
        chosen = columns == tl.load(tokens + row * COUNT + i)
        total += (chosen.to(tl.float32) - p) * (tl.load(upstream + row * COUNT + i) / heat)
    tl.store(out + row * stride + columns, total, mask=columns < vocabulary)
