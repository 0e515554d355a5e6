"""Building blocks for the references whose bits do not depend on a row's neighbours or on the thread count.

CPU libraries choose their algorithm from the shape, so each call here has a shape that the row alone decides.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops.formats import Rows, take
from samebits.ops.paging import Paging

ROWS = 16
COLUMNS = 64  # fp32 products with fewer outputs were seen to change with the thread count
_GATHERED_KEYS = 1 << 16


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, 16 rows at a time in fp32, and 32 in half precision."""
    rows, outputs = x.shape[0], weight.shape[0]
    if outputs % COLUMNS:
        whole = outputs - outputs % COLUMNS
        tail = matmul(x, F.pad(weight[whole:], (0, 0, 0, -outputs % COLUMNS)))[:, : outputs - whole]
        return torch.cat([matmul(x, weight[:whole]), tail], 1)
    height = 64 // x.itemsize
    tiles = -(-rows // height)
    padded = x.new_zeros(tiles * height, x.shape[1])
    padded[:rows] = x
    # With the weight on the left, the library does not repack it for each tile.
    products = [torch.mm(weight, tile.T).T for tile in padded.split(height)]
    return products[0][:rows].contiguous() if tiles == 1 else torch.cat(products)[:rows]


def matmul_each(x: Tensor, weights: Tensor) -> Tensor:
    """`matmul` of `x [rows, matrices, K]` by `[matrices, N, K]`."""
    products = list(map(matmul, x.unbind(1), weights.unbind()))
    return products[0][:, None] if len(products) == 1 else torch.stack(products, 1)


def total(x: Tensor, dim: int) -> Tensor:
    """The sum along `dim`, by adding halves, so that the order follows the length alone, on any device."""
    x = x.movedim(dim, 0)
    while len(x) > 1:
        half = len(x) // 2
        folded = x[:half] + x[half : 2 * half]
        if len(x) % 2:
            folded[0] += x[-1]
        x = folded
    return x[0]


def sigmoid(x: Tensor) -> Tensor:
    """`torch.sigmoid` gives other bits in the scalar tail of a vector; `exp` does not."""
    return x.neg().exp_().add_(1).reciprocal_()


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """Over the last dimension, which is contiguous."""
    return (x * x).sum(-1, keepdim=True).div_(x.shape[-1]).add_(eps).rsqrt_()


@dataclass(frozen=True)
class QueryTiles:
    """Tiles of queries that all read the same range of positions."""

    rows: Tensor  # [tiles, tokens]; a short tile repeats its last row
    keys: Tensor  # [positions]
    slots: Tensor  # [tiles, positions], or [1, positions] if shared; one that no row sees points at one that is seen
    positions: Tensor  # [tiles, tokens, 1]
    window: int | None

    def visible(self) -> Tensor:
        """`[tiles, tokens, positions]`."""
        causal = self.keys <= self.positions
        return causal if self.window is None else causal & (self.keys > self.positions - self.window)

    def gather(self, cache: Rows, every: int = 1, dtype: torch.dtype | None = None) -> Tensor:
        """`[tiles, heads, entries, width]`, unpacked to `dtype`, in fp32."""
        slots = self.slots if every == 1 else self.slots[:, ::every] // every
        rows = take(cache, lambda plane: plane.index_select(1, slots.flatten()), dtype).unflatten(1, slots.shape)
        return rows.transpose(0, 1).expand(len(self.rows), -1, -1, -1)


@functools.lru_cache(maxsize=8)
def query_tiles(paging: Paging, tokens: int, step: int, window: int | None) -> list[QueryTiles]:
    """Cover all rows with tiles of `tokens`. A query reads keys up to the next multiple of `step` on every path."""
    starts, positions = paging.starts.tolist(), paging.positions.tolist()
    found = []
    lone: defaultdict[int, list[range]] = defaultdict(list)
    for row, stop in zip(starts, starts[1:], strict=False):  # noqa: RUF007
        while row < stop:
            base = positions[row] // step * step
            run = range(row, min(stop, row + base + step - positions[row]))
            if len(run) <= tokens:
                lone[base].append(run)
            else:
                found.append(_tile(paging, [run], base, tokens, step, window))
            row = run.stop
    for base, runs in lone.items():
        found += [_tile(paging, some, base, tokens, step, window) for some in _batched(runs, base + step)]
    return found


def _batched(runs: list[range], keys: int) -> Iterator[list[range]]:
    size = max(1, _GATHERED_KEYS // keys)
    return (runs[first : first + size] for first in range(0, len(runs), size))


def _tile(paging: Paging, runs: list[range], base: int, tokens: int, step: int, window: int | None) -> QueryTiles:
    first, last = torch.tensor([[run[0], run[-1]] for run in runs]).split(1, 1)
    rows = torch.minimum(first + torch.arange(-(-len(runs[0]) // tokens) * tokens), last).view(-1, tokens)
    keys = torch.arange(0 if window is None else max(0, base - window + 1) // step * step, base + step)
    read = torch.minimum(keys, paging.positions[last])
    if window is not None:
        read = torch.maximum(read, paging.positions[first] - window + 1)
    return QueryTiles(rows, keys, paging.slots(paging.sequences[first], read), paging.positions[rows, None], window)
