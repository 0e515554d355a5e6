"""MiniMax-M3's indexer scores: how well each block of keys matches a query."""

import math

import torch
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import require, with_kernel
from samebits.ops.formats import Format, Rows, unpack
from samebits.ops.paging import Paging
from samebits.ops.tiles import index_products, query_tiles


def block_scores(q: Rows, k: Rows, paging: Paging, block: int, local: int) -> tuple[Tensor, Tensor]:
    """The largest `q . k` over the visible keys of each block, for `q [rows, heads, width]` and `k [1, slots, width]`.

    The `local` blocks that end with the query's own score infinity. Returns fp32 scores `[rows, heads, blocks]` and
    int32 `[rows]`, the number of blocks that each row sees: `topk`'s arguments. Scores past those are undefined.
    They only select, and are not differentiable: `block_loss` trains the indexer.
    """
    check_index(q, k, paging)
    require(block > 0 and local >= 0, "block must be positive, and local not negative")
    return _block_scores(paging.positions, q, k, paging, block, local)


def check_index(q: Rows, k: Rows, paging: Paging) -> None:
    require(len(q.shape) == 3 and len(q) == len(paging.positions), "q must be [rows, heads, width]")
    require(k.shape[::2] == (1, q.shape[2]) and k.dtype == q.dtype, "k must be [1, slots, width]")
    formats = {getattr(operand, "format", None) for operand in (q, k)}
    require(formats in ({None}, {Format("e4m3")}), "q and k must both be unpacked, or both FP8 without scales")


@with_kernel("index.block_scores")
@torch.no_grad()
def _block_scores(positions: Tensor, q: Rows, k: Rows, paging: Paging, block: int, local: int) -> tuple[Tensor, Tensor]:
    heads, blocks = q.shape[1], -(-paging.longest // block)
    wide = unpack(q, torch.float32)
    scores = torch.empty(len(q), heads, blocks, dtype=torch.float32)
    for tiles in query_tiles(paging, heads, math.lcm(block, fixed.COLUMNS), None):
        for first, products in index_products(wide[tiles.rows], tiles.gather(k)[0], tiles.step):
            if first + products.shape[3] == len(tiles.keys):
                products[..., -tiles.step :].masked_fill_(~tiles.visible(-tiles.step)[:, :, None], -math.inf)
            best = products.unflatten(3, (-1, block)).amax(4)[..., : blocks - first // block]
            scores.narrow(2, first // block, best.shape[3])[tiles.rows] = best
    lengths = positions // block + 1
    return scores.masked_fill_(torch.arange(blocks) >= lengths[:, None, None] - local, math.inf), lengths
