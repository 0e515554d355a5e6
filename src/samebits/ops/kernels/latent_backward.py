"""The backward pass of token-sparse attention, a chunk of queries at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops.backend import require
from samebits.ops.entries import Keys
from samebits.ops.exact import ExactSum
from samebits.ops.formats import Packed, Rows
from samebits.ops.kernels import latent_backward_hopper, latent_backward_staged, latent_rows
from samebits.ops.kernels.formats import stored
from samebits.ops.kernels.latent import list_rows
from samebits.ops.kernels.latent_operands import Factors, Queries, fused, queries_of
from samebits.ops.kernels.latent_plan import TILE, Chunk, Costs, Reach, plan
from samebits.ops.kernels.latent_sums import Collector
from samebits.ops.kernels.launch import aligned, cdiv, chip, launch, power_of_2
from samebits.ops.latent import Attended

CHUNK_BYTES = 1_480_000_000  # a span of 2,048 picks of 576 channels, for 64 heads


def plain(rows: Rows) -> Tensor:
    """All the rows in their dtype."""
    if not isinstance(rows, Packed):
        return aligned(rows)
    source, out = stored(rows), rows.codes.new_empty(rows.shape, dtype=rows.dtype)
    count, piece = out.shape[:-1].numel(), min(64, source.group.value)
    sizes = {"PAGE": 32, "ROWS": 32, "PIECE": piece, "TAIL": power_of_2(source.tail.value)}
    launch(latent_rows.unpack, (cdiv(count, 32),), source, out, None, 0, count, **sizes)
    return out


def row_products(a: Tensor, b: Tensor) -> Tensor:
    """The fp32 sum of `a * b` over the last dimension."""
    out, rows = a.new_empty(a.shape[:-1], dtype=torch.float32), 4096 // a.shape[-1]
    launch(
        latent_backward_staged.row_products,
        (cdiv(out.numel(), rows),),
        a,
        b,
        out,
        out.numel(),
        WIDTH=a.shape[-1],
        ROWS=rows,
    )
    return out


class Work(NamedTuple):
    """A chunk's scratch."""

    chunk: Chunk
    lists: tuple[Tensor, Tensor]
    factors: Factors
    partials: Tensor | None


def for_each_chunk(
    stages: Callable[[Work], None],
    queries: Queries,
    keys: Sequence[Keys],
    totals: Sequence[ExactSum | None],
    budget: int,
) -> None:
    """`stages` fills the factors and the partials, from which the caches' gradients are then added to `totals`."""
    require(len(keys[-1].paging.ranges) == len(keys[-1].paging.table), "gradients need a Paging from Paging.build")
    group, planes, width = queries.group.value, 1 + queries.valued.value, keys[0].cache.shape[2]
    chunks, steps = plan(tuple(map(Reach.of, keys)), Costs(2 * planes * group, 2 * width, budget))
    collectors = [total and Collector(each, own, total) for each, own, total in zip(keys, steps, totals, strict=True)]

    def run(chunk: Chunk) -> None:
        rows, length = len(chunk.rows), chunk.window + chunk.places
        held = queries.q.new_empty(planes, rows, length, group)
        factors = Factors(held[0], held[-1], length)
        partials = queries.q.new_empty(rows, chunk.places, width) if chunk.scattered and collectors[-1] else None
        stages(Work(chunk, list_rows(keys, chunk.rows, chunk.window, length), factors, partials))
        if len(keys) == 2 and collectors[0]:
            collectors[0].add(chunk, queries, factors, 0, None)
        if collectors[-1]:
            collectors[-1].add(chunk, queries, factors, chunk.window, partials)

    for chunk in chunks:
        run(chunk)


def pull(queries: Queries, caches: tuple[Tensor, Tensor], work: Work, dq: Tensor, dq_rope: Tensor | None) -> None:
    """The second stage."""
    roomy, alone = chip().shared > 200_000, work.partials is None
    columns = min(queries.width.value, 256, (16384 if roomy and alone else 8192) // queries.group.value)
    launch(
        latent_backward_staged.pull,
        (len(work.chunk.rows) * queries.slices(columns),),
        *(queries, *caches, *work.lists, work.factors, dq, dq_rope, work.partials, work.chunk.rows.start),
        WINDOW=work.chunk.window,
        KEYS=64,
        COLUMNS=columns,
        stages=(5 if alone else 3) if roomy else 2,
    )


def attention(
    d_out: Tensor, saved: Attended, keys: Sequence[Keys], scale: float, totals: Sequence[ExactSum | None]
) -> tuple[Tensor, Tensor | None, Tensor]:
    (q, q_rope, out, lse), d_out = saved, aligned(d_out)
    queries, unpacked = queries_of(q, q_rope, d_out), [plain(each.cache) for each in keys]
    caches = unpacked[0], unpacked[-1]
    gradients = q.new_empty(q.shape), None if q_rope is None else q.new_empty(q_rope.shape)
    means = torch.empty_like(lse) if fused(queries) else row_products(d_out, out)

    def at_once(work: Work) -> None:
        """Scratch holds few queries with long lists, so several programs share each. Scattered picks are not long."""
        (chunk, lists, factors, partials), segment = work, latent_backward_hopper.SEGMENT.value
        count = 1 if chunk.scattered else cdiv(factors.length, segment)
        wholes = [None if x is None else x[chunk.rows.start : chunk.rows.stop] for x in gradients]
        parts = [x if x is None or count == 1 else x.new_empty(count, *x.shape) for x in wholes]
        launch(
            latent_backward_hopper.differentiate,
            (len(chunk.rows), count),
            *(queries, *caches, *lists, factors, *parts, partials, chunk.rows.start, out, lse, means, scale),
            WINDOW=chunk.window,
            SEGMENTED=count > 1,
            warps=8,
        )
        for whole, some in zip(wholes, parts, strict=True):
            if whole is not None and some is not None and count > 1:
                # An empty part adds 0, which must not decide the sign of a zero.
                total = functools.reduce(Tensor.add_, some[1:], some[0].float() + 0.0)
                whole.copy_(total.where(lists[1][:, None, None] > segment, some[0]))

    def in_stages(work: Work) -> None:
        chunk, lists, factors, _ = work
        launch(
            latent_backward_staged.factorize,
            (len(chunk.rows) * cdiv(factors.length, TILE),),
            *(queries, *caches, *lists, lse, means, factors, chunk.rows.start, scale),
            WINDOW=chunk.window,
            KEYS=TILE,
            warps=8,
            stages=3 if chip().shared > 200_000 else 2,
        )
        pull(queries, caches, work, *gradients)

    for_each_chunk(at_once if fused(queries) else in_stages, queries, keys, totals, CHUNK_BYTES)
    return *gradients, means
