"""Top-k, by bisection on the scores' bits while a row sits in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.launch import begin, cdiv, launch, power_of_2, program

SLAB = 16384  # the most scores that one program takes


def topk(scores: Tensor, k: int, lengths: Tensor | None) -> Tensor:
    width, slabs = scores.shape[-1], max(1, cdiv(scores.shape[-1], SLAB))
    rows = scores.flatten(0, -2)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    out = rows.new_empty(len(rows), slabs * k, dtype=torch.int32)
    block = max(64, power_of_2(min(width, SLAB)))
    launch(
        _topk,
        (len(rows), slabs),
        *(rows, None if lengths is None else lengths.contiguous(), out, rows.stride(0), width, k),
        len(rows) // max(1, len(scores)),
        BLOCK=block,
        warps=max(1, block // 1024),
    )
    if slabs > 1:
        # The winners of all slabs are in ascending order, with any -1 at the end, so they can compete again.
        best = topk(rows.gather(1, out.clamp(min=0).long()), k, (out >= 0).sum(1, dtype=torch.int32))
        out = out.gather(1, best.clamp(min=0).long()).where(best >= 0, -1)
    return out.view(*scores.shape[:-1], k)


@triton.jit
def choose(scores: tl.tensor, length: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which of the first `length` scores are among the `k` best, and how many such come before each."""
    live = tl.arange(0, scores.shape[0]) < length
    # Integers in the order of the floats. Adding zero turns -0 into +0.
    bits = tl.where(scores != scores, float("inf"), scores + 0.0).to(tl.int32, bitcast=True)
    keys = tl.where(live, bits ^ ((bits >> 31) & 0x7FFFFFFF), -0x80000000)
    # A forced choice scores infinity, and would cost the search eight steps through empty exponents.
    finite = keys < 0x7F800000
    forced = tl.sum((~finite).to(tl.int32))
    low = tl.min(tl.where(live, keys, 0x7FFFFFFF))
    high = tl.where(forced >= k, 0x7F800000, tl.max(tl.where(finite, keys, -0x80000000)))
    count = length + tl.zeros_like(low)  # of keys that are at least `low`
    while (count > k) & (low < high):
        middle = (low | high) - ((low ^ high) >> 1)
        above = tl.sum((keys >= middle).to(tl.int32))
        high = tl.where(above >= k, high, middle - 1)
        low = tl.where(above >= k, middle, low)
        count = tl.where(above >= k, above, count)
    chosen = keys >= low
    if count > k:
        ties = (keys == low).to(tl.int32)
        chosen &= (ties == 0) | (tl.cumsum(ties, 0) <= tl.sum(ties) - (count - k))
    return chosen, tl.cumsum(chosen.to(tl.int32), 0) - 1


@triton.jit(do_not_specialize=["width", "k", "rows_per_length"])
def _topk(
    scores: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    rows_per_length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row, first = program(0), tl.program_id(1) * BLOCK
    if lengths is not None:
        width = tl.minimum(width, tl.load(lengths + tl.program_id(0) // rows_per_length).to(tl.int32))
    length = tl.maximum(tl.minimum(width - first, BLOCK), 0)
    lanes = tl.arange(0, BLOCK)
    chosen, rank = choose(tl.load(scores + row * stride + first + lanes, mask=lanes < length, other=0.0), length, k)
    target = out + (row * tl.num_programs(1) + tl.program_id(1)) * k
    tl.store(target + rank, first + lanes, mask=chosen)
    for padding in range(length, k, 64):
        tl.store(target + padding + tl.arange(0, 64), -1, mask=padding + tl.arange(0, 64) < k)
