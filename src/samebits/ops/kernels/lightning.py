"""The lightning indexer's scores. A tile is keys by (token, head) pairs, so the sum over heads stays within a thread.

Its order follows the tensor core's layout of one token's heads, which is the same in decode and in prefill.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops import limits
from samebits.ops.backend import require
from samebits.ops.formats import Packed, Rows
from samebits.ops.kernels.formats import Stored, read_body, read_plane, stored
from samebits.ops.kernels.launch import Source, begin, cdiv, chip, half_precision, launch, power_of_2, triton_dtype
from samebits.ops.kernels.paged import Places, count_query_tiles, key_source, places, query_tile, slot_of
from samebits.ops.paging import Paging

KEYS = 64
WAVES = 16  # programs for each core


def token_scores(weights: Tensor, q: Rows, k: Rows, paging: Paging, every: int, rows: range) -> tuple[Tensor, Tensor]:
    weights = weights if weights.stride(1) == 1 else weights.contiguous()
    (_, heads, width), entries = q.shape, max(1, paging.longest // every)
    limits.check_head(width)
    require(not (isinstance(k, Packed) and k.format.plain), "index operands have no plain channels")
    # FP8 with one scale for each vector goes to the tensor cores as it is. Other formats are unpacked first.
    as_is = not isinstance(k, Packed) or (k.format[:2] == ("e4m3", width) and k.format.scale != "e8m0" and width >= 32)
    adjacent = as_is and chip().hopper and paging.page_size // every % KEYS == 0
    # Keys that have to be gathered or unpacked are shared by more queries.
    columns = 256 if chip().wgmma and not adjacent and not paging.one_row_each else 128
    group = max(8, power_of_2(heads))
    tokens = max(1, columns // group)
    scores = weights.new_empty(len(rows), cdiv(entries, KEYS) * KEYS)
    lengths = weights.new_empty(len(rows), dtype=torch.int32)
    query_tiles, steps = count_query_tiles(paging, rows, tokens), cdiv(entries, KEYS)
    share = max(1, min(steps, cdiv(query_tiles * steps, WAVES * chip().cores)))
    keys = stored(k)
    launch(
        _token_scores,
        (query_tiles, cdiv(steps, share)),
        *(stored(q if isinstance(q, Packed) else half_precision(q)), weights, weights.stride(0), keys),
        *(key_source(keys.data, KEYS) if adjacent else None, scores, lengths, places(paging)),
        *(len(paging.table), rows.start, rows.stop, share, scores.shape[1]),
        UNPACK=None if as_is else triton_dtype(k.dtype),
        EVERY=every,
        HEADS=heads,
        GROUP=group,
        TOKENS=tokens,
        KEYS=KEYS,
        stages=3 if chip().shared > 150_000 else 1,
    )
    return scores[:, :entries], lengths


@triton.jit
def _operand(cache: Stored, rows: tl.tensor, live: tl.tensor, UNPACK: tl.constexpr) -> tl.tensor:
    if UNPACK is None:
        return read_plane(cache.data, rows, live, cache.stride, cache.body, cache.body)
    else:
        return read_body(cache, rows, live, UNPACK)


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return x.reshape(x.shape[0], x.shape[1], 2, x.shape[2] // 2).permute(0, 1, 3, 2).split()


@triton.jit
def _accumulate(products: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Adds `weight * relu(product)` to `total`, 8 heads at a time."""
    if products.shape[2] == 8:
        return tl.fma(tl.maximum(products, 0.0), weights, total)
    else:
        first, second = _halves(products)
        first_weights, second_weights = _halves(weights)
        return _accumulate(second, second_weights, _accumulate(first, first_weights, total))


@triton.jit(do_not_specialize=["sequences", "low", "high", "share"])
def _token_scores(
    q: Stored,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    k: Stored,
    bulk: "Source",
    scores: tl.tensor,
    lengths: tl.tensor,
    at: Places,
    sequences: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    share: tl.tensor,
    stride: tl.tensor,
    UNPACK: tl.constexpr,
    EVERY: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    begin()
    sequence, first, stop = query_tile(at, tl.num_programs(0) - 1 - tl.program_id(0), sequences, low, high, TOKENS)
    if first >= stop:
        return
    tokens = first + tl.arange(0, TOKENS)
    earliest = tl.load(at.positions + first)
    if tl.program_id(1) == 0:
        tl.store(lengths + tokens - low, (earliest + tokens - first + 1) // EVERY, mask=tokens < stop)
    seen, start = (earliest + stop - first) // EVERY, tl.program_id(1) * share * KEYS
    end = tl.minimum(start + share * KEYS, seen)
    if start >= end:
        return

    columns = tl.arange(0, TOKENS * GROUP)
    rows, heads = (first + columns // GROUP).to(tl.int64), columns % GROUP
    live = (rows < stop) & (heads < HEADS)
    queries = _operand(q, rows * HEADS + heads, live, UNPACK)
    factors = tl.load(weights + rows * weight_stride + heads, mask=live, other=0.0)
    SCALED: tl.constexpr = UNPACK is None and k.group > 0
    if SCALED:
        factors *= tl.load(q.scales + rows * HEADS + heads, mask=live, other=0.0)

    keys = tl.arange(0, KEYS)
    lanes = 0 if bulk is not None else keys
    targets = scores + (tokens - low).to(tl.int64)[None, :] * stride + keys[:, None]
    ahead = slot_of(at, sequence, tl.minimum(start + lanes, end - 1) * EVERY) // EVERY
    for entry in range(start, end, KEYS):
        slots, ahead = ahead, slot_of(at, sequence, tl.minimum(entry + KEYS + lanes, end - 1) * EVERY) // EVERY
        tile = _operand(k, slots, None, UNPACK) if bulk is None else bulk.load([slots, 0])
        if SCALED:
            key_scales = tl.load(k.scales + (slots if bulk is None else slots + keys)[:, None])
        products = tl.dot(tile, queries.T)
        spread = factors[None, :].broadcast_to(products.shape)
        zero = tl.zeros((KEYS, TOKENS, 8), tl.float32)
        total = tl.sum(_accumulate(products.reshape(KEYS, TOKENS, GROUP), spread.reshape(KEYS, TOKENS, GROUP), zero), 2)
        tl.store(targets + entry, total * key_scales if SCALED else total, mask=(tokens < stop)[None, :])
