"""Adding up what the programs of a `Pass` wrote. Terms and parts are rounded to the model's dtype."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from samebits.ops.backend import require
from samebits.ops.exact import ExactSum
from samebits.ops.kernels.exact import deposit, include, nothing
from samebits.ops.kernels.key_major import Items, Pass, locate
from samebits.ops.kernels.launch import begin, cdiv, launch, program
from samebits.ops.kernels.paged import Places


def new_terms(work: Pass, like: Tensor, width: int) -> Tensor:
    return like.new_empty(*work.grid, work.items.keys.value, width)


def new_parts(work: Pass, like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(work.rows.stop - work.rows.start, len(work.heads), work.parts, *shape)


def add_terms(work: Pass, at: Places, terms: Tensor, total: ExactSum) -> None:
    """Into a cache's gradient. If the cache has one head, it takes the terms of all."""
    require(all(words.is_contiguous() for words in total), "on a GPU, a cache's gradient must be contiguous")
    keys, width = terms.shape[2:]
    rows = min(keys, 512 // width)
    launch(
        _add_terms,
        (len(work.firsts) * (keys // rows), min(len(work.heads), total.shape[0])),
        *(terms, total, work.firsts, work.items, at, work.heads.start, len(work.heads), total.shape[1]),
        SHARED=total.shape[0] == 1,
        WIDTH=width,
        ROWS=rows,
    )


def add_parts(work: Pass, at: Places, parts: Tensor, picks: Tensor | None, out: Tensor) -> None:
    """Fill the pass's rows and heads of `out [rows, heads, width]`, adding in fp32 in the order of the keys."""
    size = parts.shape[3:].numel()
    launch(
        _add_parts,
        (len(parts), len(work.heads), cdiv(size, 1024)),
        *(parts, out, picks, work.items, at, work.rows.start, work.heads.start, work.parts),
        SIZE=size,
        LANES=128 if size <= 128 else 1024,
        warps=1 if size <= 128 else 4,
    )


@triton.jit
def store_term(terms: tl.tensor, items: Items, span: tl.tensor, key_row: tl.tensor, term: tl.tensor) -> None:
    """This program's, up to the last key of its span."""
    keys, channels = tl.arange(0, term.shape[0])[:, None], tl.arange(0, term.shape[1])[None, :]
    terms += (program(0) * tl.num_programs(1) + program(1)) * term.numel
    tl.store(terms + keys * term.shape[1] + channels, term, mask=keys < tl.load(items.cuts + span + 1) - key_row)


@triton.jit
def store_parts(
    parts: tl.tensor, places: tl.tensor, live: tl.tensor, d_scores: tl.tensor, keys: tl.tensor, scale: tl.tensor
) -> None:
    """The queries' gradients, for `d_scores [keys, places]`."""
    # The second form is faster, but on sm_120 it needs a copy of the keys that shared memory cannot hold.
    if cuda_capability_geq(12, 0):
        tile = (tl.dot(d_scores.T, keys) * scale).to(keys.dtype)
    else:
        tile = (tl.dot(keys.T, d_scores) * scale).to(keys.dtype).T
    targets = parts + places.to(tl.int64)[:, None] * keys.shape[1] + tl.arange(0, keys.shape[1])[None, :]
    tl.store(targets, tile, mask=live[:, None], cache_modifier=".cs")


@triton.jit(do_not_specialize=["first_head", "heads"])
def _add_terms(
    terms: tl.tensor,
    into: ExactSum,
    firsts: tl.tensor,
    items: Items,
    at: Places,
    first_head: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    SHARED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    begin()
    firsts += tl.program_id(0) // (items.keys // ROWS) * 2
    first_key, end = tl.program_id(0) % (items.keys // ROWS) * ROWS, tl.load(firsts + 1)
    first, key, slot = locate(items, at, tl.load(firsts))
    count = tl.load(at.positions + tl.load(items.cuts + end) - 1) + 1 - key
    if first_key >= count:
        return
    keys = first_key + tl.arange(0, ROWS)[:, None]
    elements = keys * WIDTH + tl.arange(0, WIDTH)[None, :]
    total, found = nothing(ROWS, WIDTH), 0
    for head in range(tl.program_id(1), heads if SHARED else tl.program_id(1) + 1):
        for span in range(first, end):
            item = tl.load(items.origins + span) + key // items.keys
            entries = 1
            if items.picks > 0:
                bounds = items.bounds + item * items.heads + first_head + head
                entries = tl.load(bounds + 1) - tl.load(bounds)
            if entries > 0:
                term = terms + (item.to(tl.int64) * heads + head) * (items.keys * WIDTH)
                total, found = include(total, tl.load(term + elements, mask=keys < count, other=0.0)), 1
    if found:
        row = slot.to(tl.int64) + (0 if SHARED else (first_head + program(1)) * slots)
        deposit(into, row * WIDTH + elements, keys < count, total)


@triton.jit(do_not_specialize=["low", "first_head", "count"])
def _add_parts(
    parts: tl.tensor,
    out: tl.tensor,
    picks: tl.tensor,
    items: Items,
    at: Places,
    low: tl.tensor,
    first_head: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    begin()
    UNROLL: tl.constexpr = 8
    row, lanes = low + program(0), tl.program_id(2) * LANES + tl.arange(0, LANES)
    query = row * items.heads + first_head + program(1)
    parts += (program(0) * tl.num_programs(1) + program(1)) * count * SIZE + lanes
    if picks is None:
        count = tl.load(at.positions + row) // items.keys + 1
    total = tl.zeros((LANES,), tl.float32)
    for first in range(0, count, UNROLL):
        for i in tl.static_range(UNROLL):
            used = first + i < count
            if picks is not None:
                used = tl.load(picks + query * count + first + i, mask=used, other=-1) >= 0
            total += tl.load(parts + (first + i) * SIZE, mask=lanes < tl.where(used, SIZE, 0), other=0.0).to(tl.float32)
    tl.store(out + query * SIZE + lanes, total, mask=lanes < SIZE)
