"""The forward passes of dense, windowed and block-sparse attention. Each fills `lse` if it is given one."""

from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops import fixed
from samebits.ops.backend import with_kernel
from samebits.ops.formats import Rows, take
from samebits.ops.paging import Paging

_KEY_STEP = 64
_GATHERED_ELEMENTS = 1 << 22


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp.

    Rows and channels are padded to whole vectors, as the library's bits for a remainder follow its address.
    The kernel is named, since `scaled_dot_product_attention` lets a global setting choose another.
    """
    rows, width = queries.shape[2:]
    padding = (0, -width % 16, 0, -rows % fixed.ROWS)
    if padding[1]:
        keys, values = F.pad(keys, padding[:2]), F.pad(values, padding[:2])
    mask = torch.zeros((), dtype=torch.float32).where(visible, -torch.inf)
    mask = mask if mask.shape[2] == 1 else F.pad(mask, (0, 0, *padding[2:]))
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, lse = flash(F.pad(queries, padding), keys, values, attn_mask=mask, scale=width**-0.5)
    return out[:, :, :rows, :width], lse[:, :, :rows]


@with_kernel("dense.attention")
def dense_forward(q: Tensor, k: Rows, v: Rows, paging: Paging, window: int | None, lse: Tensor | None) -> Tensor:
    group = q.shape[1] // len(k)
    tokens = max(1, fixed.ROWS // group)
    grouped = q.float().unflatten(1, (len(k), group))
    out = torch.empty_like(grouped)
    for tiles in fixed.query_tiles(paging, tokens, _KEY_STEP, window):
        queries = grouped[tiles.rows].transpose(1, 2).flatten(2, 3)
        visible = tiles.visible().repeat_interleave(group, 1)[:, None]
        mixed, log_sums = _attend(queries, tiles.gather(k), tiles.gather(v), visible)
        out[tiles.rows] = mixed.unflatten(2, (tokens, group)).transpose(1, 2)
        if lse is not None:
            lse[tiles.rows] = log_sums.unflatten(2, (tokens, group)).transpose(1, 2).flatten(2)
    return out.flatten(1, 2).to(q.dtype)


@with_kernel("block_sparse.attention")
def block_sparse_forward(
    q: Tensor, k: Rows, v: Rows, picks: Tensor, paging: Paging, block: int, lse: Tensor | None
) -> Tensor:
    heads = torch.arange(len(k))[:, None]
    out = torch.empty_like(q)
    step = max(1, _GATHERED_ELEMENTS // (len(k) * picks.shape[2] * block * q.shape[2]))
    for first in range(0, len(q), step):
        rows = slice(first, first + step)
        keys = (picks[rows, :, :, None] * block + torch.arange(block)).flatten(2)
        visible = (keys >= 0) & (keys <= paging.positions[rows, None, None])
        slots = paging.slots(paging.sequences[rows, None, None], keys.where(visible, keys[:, :, :1]))
        queries = q[rows].float().unflatten(1, (len(k), -1))
        keys, values = (take(cache, itemgetter((heads, slots))) for cache in (k, v))
        mixed, log_sums = _attend(queries, keys, values, visible[:, :, None])
        out[rows] = mixed.flatten(1, 2)
        if lse is not None:
            lse[rows] = log_sums.flatten(1)
    return out
