"""Log-probs. The vocabulary is cut into fixed segments, so that a single row still fills the chip."""

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.launch import aligned, begin, cdiv, launch, power_of_2, program

SEGMENT = 2048


def logprobs(logits: Tensor, tokens: Tensor, temperature: Tensor) -> Tensor:
    logits, temperature = aligned(logits), aligned(temperature)
    (rows, vocabulary), segments = logits.shape, cdiv(logits.shape[1], SEGMENT)
    tops, masses = logits.new_empty(rows, segments), logits.new_empty(rows, segments)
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
    return out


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
    row, segments = program(0), tl.arange(0, BLOCK)
    each_top = tl.load(tops + row * SEGMENTS + segments, mask=segments < SEGMENTS, other=-float("inf"))
    each_mass = tl.load(masses + row * SEGMENTS + segments, mask=segments < SEGMENTS, other=0.0)
    top = tl.max(each_top)
    mass = tl.sum(each_mass * tl.exp(each_top - top))
    target = row * tl.num_programs(1) + tl.program_id(1)
    token = tl.load(tokens + target)
    logit = tl.load(logits + row * vocabulary + token, mask=(token >= 0) & (token < vocabulary), other=float("nan"))
    tl.store(out + target, (tl.div_rn(logit, tl.load(temperature + row)) - top) - tl.log(mass))
