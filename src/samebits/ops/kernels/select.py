"""Top-k. A wide row is cut into groups of neighbours, and only the `k` groups with the best maxima compete.

That loses no winner, even among ties: a score in any other group is beaten by the maximum of each of those `k`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops.kernels.cutoff import choose, choose_among_many
from samebits.ops.kernels.launch import begin, cdiv, chip, launch, power_of_2, program

HELD = 16384  # the most scores that one program holds in registers
WARP = 1024  # scores for one warp
CHUNK = 4096  # scores for one program, where several share a row


def topk(scores: Tensor, k: int, lengths: Tensor | None) -> Tensor:
    rows = scores.flatten(0, -2)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    count, width = rows.shape
    source = (
        rows,
        None if lengths is None else lengths.contiguous(),
        rows.stride(0),
        width,
        count // max(1, len(scores)),
    )
    out = rows.new_empty(count, k, dtype=torch.int32)

    few = count <= 4 * chip().cores  # then a row's latency matters more than its work
    padded, slots = max(64, power_of_2(width)), power_of_2(k)
    # This size about evens the two rounds: the number of groups, and the number of scores in `k` of them.
    group = min(1 << max(0, (padded // slots).bit_length() - 1) // 2, HELD // slots, 128)
    groups, block = padded // group, slots * group

    if padded <= min(HELD, max(8 * slots, 8192 if few else 2048)):
        launch(_one_round, (count,), *source, None, out, k, GROUP=1, BLOCK=padded, warps=cdiv(padded, WARP))
    elif groups <= HELD and (padded <= 32768 or count >= chip().cores // 2):
        warps = max(cdiv(max(groups, block), WARP), 4 if few else 1)
        launch(
            _two_rounds,
            (count,),
            *(*source, rows.new_empty(count, groups), out.new_empty(count, slots), out, k),
            GROUP=group,
            GROUPS=groups,
            BLOCK=block,
            CHUNK=max(warps * WARP, 8192 if few else 0),
            warps=warps,
        )
    else:
        chunks = cdiv(width, CHUNK)
        maxima, counts = rows.new_empty(count, chunks * CHUNK // group), out.new_empty(count)
        launch(_maxima, (count, chunks), *source, maxima, counts, GROUP=group, CHUNK=CHUNK)
        best = topk(maxima, k, counts)
        launch(_one_round, (count,), *source, best, out, k, GROUP=group, BLOCK=block, warps=cdiv(block, WARP))
    return out.view(*scores.shape[:-1], k)


@triton.jit(do_not_specialize=["width", "rows_per_length", "k"])
def _one_round(
    scores: tl.tensor,
    lengths: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    rows_per_length: tl.tensor,
    best: tl.tensor,
    out: tl.tensor,
    k: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin()
    row, length = program(0), _length(lengths, width, rows_per_length)
    if best is not None:
        best += row * k
    _store_winners(scores + row * stride, length, best, out + row * k, k, GROUP, BLOCK)


@triton.jit(do_not_specialize=["width", "rows_per_length", "k"])
def _two_rounds(
    scores: tl.tensor,
    lengths: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    rows_per_length: tl.tensor,
    maxima: tl.tensor,
    best: tl.tensor,
    out: tl.tensor,
    k: tl.tensor,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program takes a row through both rounds, so that some programs read while others search."""
    begin()
    row, length = program(0), _length(lengths, width, rows_per_length)
    scores, maxima, best = scores + row * stride, maxima + row * GROUPS, best + row * (BLOCK // GROUP)
    for chunk in range(tl.cdiv(length, CHUNK)):
        _store_maxima(scores, length, maxima, chunk, GROUP, CHUNK)
    tl.debug_barrier()
    _store_winners(maxima, tl.cdiv(length, GROUP), None, best, k, 1, GROUPS)
    tl.debug_barrier()
    _store_winners(scores, length, best, out + row * k, k, GROUP, BLOCK)


@triton.jit(do_not_specialize=["width", "rows_per_length"])
def _maxima(
    scores: tl.tensor,
    lengths: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    rows_per_length: tl.tensor,
    maxima: tl.tensor,
    counts: tl.tensor,
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    begin()
    row, chunk, length = program(0), tl.program_id(1), _length(lengths, width, rows_per_length)
    maxima += row * tl.num_programs(1) * (CHUNK // GROUP)
    if chunk * CHUNK < length:
        _store_maxima(scores + row * stride, length, maxima, chunk, GROUP, CHUNK)
    tl.store(counts + row, tl.cdiv(length, GROUP), mask=chunk == 0)


@triton.jit
def _length(lengths: tl.tensor, width: tl.tensor, rows_per_length: tl.tensor) -> tl.tensor:
    if lengths is not None:
        width = tl.maximum(tl.minimum(width, tl.load(lengths + tl.program_id(0) // rows_per_length)), 0).to(tl.int32)
    return width


@triton.jit
def _load(sources: tl.tensor, lanes: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The first `count` lanes, then -inf. Only a load without a mask takes 16 bytes at a time."""
    if count >= lanes.numel:
        scores = tl.load(sources)
    else:
        scores = tl.load(sources, mask=lanes < count, other=-float("inf"))
    return scores


@triton.jit
def _store_maxima(
    row: tl.tensor, length: tl.tensor, maxima: tl.tensor, chunk: tl.tensor, GROUP: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    lanes = tl.arange(0, CHUNK)
    even, odd = _load(row + chunk * CHUNK + lanes, lanes, length - chunk * CHUNK).reshape(CHUNK // 2, 2).split()
    pairs = tl.maximum(even, odd, propagate_nan=tl.PropagateNan.ALL)
    groups = tl.where(pairs != pairs, float("inf"), pairs).reshape(CHUNK // GROUP, GROUP // 2)
    tl.store(maxima + chunk * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP), tl.max(groups, 1))


@triton.jit
def _store_winners(
    row: tl.tensor,
    length: tl.tensor,
    best: tl.tensor,
    out: tl.tensor,
    k: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The top-k of a row, or of its `best` groups if they are given."""
    if length <= k:
        for first in range(0, k, max(64, BLOCK // 8)):
            places = first + tl.arange(0, max(64, BLOCK // 8))
            tl.store(out + places, tl.where(places < length, places, -1), mask=places < k)
    else:
        if best is None:
            columns = tl.arange(0, BLOCK)
            scores, count = _load(row + columns, columns, length), length
        else:
            kept = tl.minimum(k, tl.cdiv(length, GROUP))
            # The groups ascend, so only the last can be cut short.
            count = (kept - 1) * GROUP + tl.minimum(length - tl.load(best + kept - 1) * GROUP, GROUP)
            slots, within = tl.arange(0, BLOCK // GROUP), tl.arange(0, GROUP)[None, :]
            columns = tl.load(best + slots, mask=slots < kept, other=0)[:, None] * GROUP + within
            scores = _load(row + columns, slots[:, None] * GROUP + within, count).reshape(BLOCK)
        if BLOCK < 1024:
            chosen, rank = choose(scores, count, k)
        else:
            chosen, rank = choose_among_many(scores, count, k)
        tl.store(out + rank, columns.reshape(BLOCK), mask=chosen)
