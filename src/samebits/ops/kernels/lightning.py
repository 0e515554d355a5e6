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
from samebits.ops.kernels.scaled import WIDENED_RANGE, widened, widened_scale
from samebits.ops.paging import Paging

KEYS = 64
MANY_ROWS = 32  # for each sequence; from here, a copy of its keys pays, and is about no larger than the scores
WAVES = 16  # programs for each core


def token_scores(weights: Tensor, q: Rows, k: Rows, paging: Paging, every: int, rows: range) -> tuple[Tensor, Tensor]:
    weights = weights if weights.stride(1) == 1 else weights.contiguous()
    (_, heads, width), entries = q.shape, max(1, paging.longest // every)
    limits.check_head(width)
    require(not (isinstance(k, Packed) and k.format.plain), "index operands have no plain channels")
    keys, dtype = stored(k), _product_dtype(k)
    scaled, padded = dtype == torch.float8_e4m3fn, cdiv(entries, KEYS) * KEYS
    where = (places(paging), len(paging.table), rows.start, rows.stop, padded)
    adjacent = keys.data.dtype == dtype and paging.page_size // every % KEYS == 0
    lined_up = chip().wgmma and scaled and not adjacent and len(rows) >= MANY_ROWS * len(paging.table)
    if lined_up:
        data = weights.new_empty(1, len(paging.table) * padded, width, dtype=dtype)
        scales = weights.new_empty(data.shape[1])
        launch(_line_up, (len(paging.table), padded // KEYS), keys, data, scales, *where, EVERY=every, KEYS=KEYS)
        keys = stored(data)._replace(scales=scales)
    bulk = chip().hopper and (adjacent or lined_up)
    # Keys that have to be gathered or unpacked are shared by more queries.
    columns = 128 if not chip().wgmma else 32 if paging.one_row_each else 128 if bulk else 256
    group = max(8, power_of_2(heads))
    tokens = max(1, columns // group)
    scores = weights.new_empty(len(rows), padded)
    lengths = weights.new_empty(len(rows), dtype=torch.int32)
    query_tiles, steps = count_query_tiles(paging, rows, tokens), cdiv(entries, KEYS)
    share = max(1, min(steps, cdiv(query_tiles * steps, WAVES * chip().cores)))
    launch(
        _token_scores,
        (query_tiles, cdiv(steps, share)),
        *(stored(q if isinstance(q, Packed) else half_precision(q)), weights, weights.stride(0), keys),
        *(key_source(keys.data, KEYS) if bulk else None, scores, lengths, *where, share),
        DTYPE=tl.float8e4nv if scaled else triton_dtype(dtype),
        LINED_UP=lined_up,
        EVERY=every,
        HEADS=heads,
        GROUP=group,
        TOKENS=tokens,
        KEYS=KEYS,
        stages=3 if chip().shared > 150_000 else 1,
    )
    return scores[:, :entries], lengths


def _product_dtype(k: Rows) -> torch.dtype:
    """FP8 with one scale for each vector goes to the tensor cores as it is, and MXFP4 is widened to that."""
    if isinstance(k, Packed) and k.shape[2] >= 32:
        codes, group, scale, _ = k.format
        if (group == k.shape[2] and scale != "e8m0") if codes == "e4m3" else (group >= 8 and scale == "e8m0"):
            return torch.float8_e4m3fn
    return k.dtype


@triton.jit
def _operand(cache: Stored, rows: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Vectors, and if they are FP8 their scales."""
    if not DTYPE.is_fp8():
        return read_body(cache, rows, live, DTYPE), 1.0
    elif cache.data.dtype.element_ty == DTYPE:
        scales = read_plane(cache.scales, rows, live, 1, 1, 1).reshape(rows.shape)
        return read_plane(cache.data, rows, live, cache.stride, cache.body, cache.body), scales
    else:
        WORDS: tl.constexpr = cache.body // 8
        GROUPS: tl.constexpr = cache.body // cache.group
        words = read_plane(cache.data.to(tl.pointer_type(tl.int32)), rows, live, WORDS, WORDS, WORDS)
        exponents = read_plane(cache.scales, rows, live, GROUPS, GROUPS, GROUPS).to(tl.int32)
        tops = tl.maximum(tl.max(exponents, 1), WIDENED_RANGE)
        # A block too far below the largest for FP8's range is about as small as the tensor cores' rounding.
        least = tops[:, None] - WIDENED_RANGE
        kept = (exponents >= least)[:, :, None].broadcast_to(rows.shape[0], GROUPS, WORDS // GROUPS)
        words = tl.where(kept.reshape(words.shape), words, 0)
        return widened(words, tl.maximum(exponents, least), tops), widened_scale(tops)


@triton.jit(do_not_specialize=["sequences", "low", "high"])
def _line_up(
    k: Stored,
    data: tl.tensor,
    scales: tl.tensor,
    at: Places,
    sequences: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    stride: tl.tensor,
    EVERY: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The keys that these rows see, as FP8, `stride` for each sequence."""
    begin()
    sequence, start = tl.program_id(0), tl.program_id(1) * KEYS
    first, stop = tl.maximum(tl.load(at.starts + sequence), low), tl.minimum(tl.load(at.starts + sequence + 1), high)
    seen = (tl.load(at.positions + stop - 1, mask=stop > first, other=-1) + 1) // EVERY
    if start < seen:
        entries = start + tl.arange(0, KEYS)
        slots = slot_of(at, sequence, tl.minimum(entries, seen - 1) * EVERY) // EVERY
        tile, own = _operand(k, slots, None, data.dtype.element_ty)
        targets = sequence.to(tl.int64) * stride + entries
        tl.store(data + targets[:, None] * k.body + tl.arange(0, k.body)[None, :], tile)
        tl.store(scales + targets, own)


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
    stride: tl.tensor,
    share: tl.tensor,
    DTYPE: tl.constexpr,
    LINED_UP: tl.constexpr,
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
    queries, scales = _operand(q, rows * HEADS + heads, live, DTYPE)
    factors = tl.load(weights + rows * weight_stride + heads, mask=live, other=0.0) * scales

    keys = tl.arange(0, KEYS)
    lanes = 0 if bulk is not None else keys
    targets = scores + (tokens - low).to(tl.int64)[None, :] * stride + keys[:, None]
    ahead = slot_of(at, sequence, tl.minimum(start + lanes, end - 1) * EVERY) // EVERY
    for entry in range(start, end, KEYS):
        slots, ahead = ahead, slot_of(at, sequence, tl.minimum(entry + KEYS + lanes, end - 1) * EVERY) // EVERY
        if bulk is None:
            tile, key_scales = _operand(k, slots, None, DTYPE)
        else:
            slots = sequence * stride + entry if LINED_UP else slots
            tile, key_scales = bulk.load([slots, 0]), tl.load(k.scales + slots + keys) if DTYPE.is_fp8() else 1.0
        products = tl.dot(tile, queries.T)
        spread = factors[None, :].broadcast_to(products.shape)
        zero = tl.zeros((KEYS, TOKENS, 8), tl.float32)
        total = tl.sum(_accumulate(products.reshape(KEYS, TOKENS, GROUP), spread.reshape(KEYS, TOKENS, GROUP), zero), 2)
        total = total * key_scales[:, None] if DTYPE.is_fp8() else total
        tl.store(targets + entry, total, mask=(tokens < stop)[None, :])
