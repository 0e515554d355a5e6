"""The lightning indexer of DeepSeek-V3.2, GLM-5 and DeepSeek-V4."""

from collections.abc import Iterator

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, runs_kernels, with_kernel
from samebits.ops.formats import Rows, planes, unpack
from samebits.ops.paging import Paging
from samebits.ops.select import topk
from samebits.ops.tiles import index_products, query_tiles


def token_scores(
    q: Rows, weights: Tensor, k: Rows, paging: Paging, every: int = 1, rows: range | None = None
) -> tuple[Tensor, Tensor]:
    """The sum over heads of `weight * relu(q . k)`, in fp32, for each query and each entry that it sees.

    `q` is `[rows, heads, width]`, `weights` fp32 `[rows, heads]`, and `k` is `[1, slots, width]` in `q`'s format, with
    an entry for each `every` positions. For `rows`, by default all, returns scores `[rows, entries]` and int32
    `[rows]`, the number of entries that each sees. Scores past those are undefined.

    The result is not differentiable: `lightning_loss` is what trains the indexer.
    """
    require(len(q.shape) == 3 and len(q) == len(paging.positions), "q must be [rows, heads, width]")
    require((weights.shape, weights.dtype) == (q.shape[:2], torch.float32), "weights must be fp32 [rows, heads]")
    require(k.shape[::2] == (1, q.shape[2]) and k.dtype == q.dtype, "k must be [1, slots, width], in q's dtype")
    require(getattr(q, "format", None) == getattr(k, "format", None), "q and k must have one format")
    require(paging.page_size % every == 0, "a page must hold whole entries")
    with torch.no_grad():
        return _token_scores(weights, q, k, paging, every, range(len(q)) if rows is None else rows)


def select_tokens(q: Rows, weights: Tensor, k: Rows, paging: Paging, count: int, every: int = 1) -> Tensor:
    """`topk` of `token_scores`, as int32 `[rows, count]`, holding at most 1 GiB of scores (32 MiB on CPU)."""
    picks = [topk(scores, count, seen) for scores, seen in _chunks(q, weights, k, paging, every)]
    return picks[0] if len(picks) == 1 else torch.cat(picks)


def _chunks(q: Rows, weights: Tensor, k: Rows, paging: Paging, every: int) -> Iterator[tuple[Tensor, Tensor]]:
    held = 1 << 27 if runs_kernels(planes(q)[0].device) else 1 << 22  # two chunks overlap in time
    step = max(1, held // max(1, paging.longest // every))
    for first in range(0, max(1, len(q)), step):
        yield token_scores(q, weights, k, paging, every, range(first, min(first + step, len(q))))


@with_kernel("lightning.token_scores")
def _token_scores(weights: Tensor, q: Rows, k: Rows, paging: Paging, every: int, rows: range) -> tuple[Tensor, Tensor]:
    paging, heads = paging.rows(rows), q.shape[1]
    queries, weights = unpack(q, torch.float32)[rows.start : rows.stop], weights[rows.start : rows.stop]
    scores = torch.empty(len(rows), max(1, paging.longest // every), dtype=torch.float32)
    for tiles in query_tiles(paging, heads, fixed.COLUMNS * every, None):
        keys, factors = tiles.gather(k, every, torch.float32)[0], weights[tiles.rows][..., None]
        for first, products in index_products(queries[tiles.rows], keys, fixed.COLUMNS):
            total = fixed.total(products.relu_().mul_(factors), 2)[..., : scores.shape[1] - first]
            scores.narrow(1, first, total.shape[2])[tiles.rows] = total
    return scores, (paging.positions + 1) // every
