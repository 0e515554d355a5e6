"""The references' matrix products. `tiled_matmul` defines their bits, and the rest are its `shortcuts`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.ops import onednn, serial, shortcuts

Product = Callable[[Tensor, Tensor], Tensor]

COLUMNS = 64  # libraries have other code for products with fewer outputs
_TILE_COLUMNS = 1024
_MOST_ROWS = 1024  # in a call, which bounds the trials
_FEW_ROWS = 256  # with more, a packed weight is no faster
# On AMD's processors oneDNN's fp32 product is twice as fast as MKL's, but a call costs more.
_DEEP = 512  # from this depth on, it defines the bits
_MUCH_WORK = 1 << 21  # and from this many terms on, it is tried
# From these sizes on, a trial costs no more than the tiles, and does not wait.
_TRIAL_ROWS, _TRIAL_WORK, _TRIAL_MATRICES = 128, 1 << 22, 32


def plain_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for operands of one dtype, with the bits of `tiled_matmul`."""
    (rows, depth), outputs = x.shape, weight.shape[0]
    if rows > _MOST_ROWS:
        return torch.cat([plain_matmul(some, weight) for some in x.split(_MOST_ROWS)])
    by_rows = _by_rows(weight) if rows else None
    find = _prompt if rows >= _TRIAL_ROWS and rows * outputs * depth >= _TRIAL_WORK else _patient
    shortcut = None if by_rows is None else find(_least(rows), outputs, depth, x.dtype, by_rows)
    return _at_once(*shortcut, x, weight) if shortcut else tiled_matmul(x, weight)


def packed_matmul(x: Tensor, outputs: int, step: int, packed: Callable[[], Tensor | None]) -> Tensor | None:
    """The bits of `tiled_matmul` by each `step` rows of a weight, if `packed` has a copy of it and that gives them."""
    rows, depth = x.shape
    if not 0 < rows <= _FEW_ROWS or x.dtype not in onednn.DTYPES:
        return None
    shortcut = _packed_shortcut(_least(rows), outputs, depth, x.dtype, step)
    return None if not shortcut or (copy := packed()) is None else _at_once(onednn.linear, shortcut.height, x, copy)


def bmm(x: Tensor, weights: Tensor) -> Tensor:
    """`plain_matmul` of each of `x [matrices, rows, K]` by its own of `[matrices, N, K]`, which has the same dtype."""
    (count, rows, depth), outputs = x.shape, weights.shape[1]
    if count == 1:
        return plain_matmul(x[0], weights[0])[None]
    if rows * outputs * depth >= 2 * _MUCH_WORK and x.dtype in onednn.DTYPES:
        return torch.stack(list(map(plain_matmul, x, weights)))
    by_rows, find = _by_rows(weights), _prompt_batched if count >= _TRIAL_MATRICES else _patient_batched
    count = min(count, 2 * torch.get_num_threads() + 1)
    shortcut = None if by_rows is None else find(count, _least(rows), outputs, depth, x.dtype, by_rows)
    return _at_once(*shortcut, x, weights) if shortcut else torch.stack(list(map(plain_matmul, x, weights)))


def tiled_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, in tiles of 16 rows in fp32 and 32 in half precision, each on one thread."""
    rows, outputs, height = x.shape[0], weight.shape[0], 64 // x.itemsize
    if not rows or not outputs:
        return x.new_empty(rows, outputs)
    tiles, columns = _padded(x, rows + -rows % height).split(height), []
    for held in weight.split(_TILE_COLUMNS * torch.get_num_threads()):
        plain = held.is_contiguous() and len(held) % COLUMNS == held.data_ptr() % 64 == 0
        blocks = (held if plain else _padded(held, len(held) + -len(held) % COLUMNS)).split(_TILE_COLUMNS)
        products = serial.each(_library, [(tile, block) for block in blocks for tile in tiles])
        columns += [joined(products[first : first + len(tiles)], 0) for first in range(0, len(products), len(tiles))]
    return joined(columns, 1)[:rows, :outputs].contiguous()


def _library(x: Tensor, weight: Tensor) -> Tensor:
    deep = x.dtype == torch.float32 and x.dtype in onednn.DTYPES and x.shape[1] >= _DEEP
    return onednn.linear(x, weight) if deep else F.linear(x, weight)


def joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _padded(x: Tensor, height: int) -> Tensor:
    """Always a new, contiguous tensor."""
    return torch.constant_pad_nd(x, (0, 0, 0, height - x.shape[-2])).contiguous()


def _by_rows(weight: Tensor) -> bool | None:
    """Whether it is stored by rows or by columns. None for a layout that is never tried."""
    if weight.data_ptr() % 64 or not weight.numel():
        return None
    return True if weight.is_contiguous() else False if weight.mT.is_contiguous() else None


def _least(rows: int) -> int:
    """Few heights, so few trials."""
    return 1 << (rows - 1).bit_length() if rows < 8 else rows + -rows % (8 if rows < 64 else 16 if rows < 256 else 32)


class _Shortcut(NamedTuple):
    call: Product
    height: int  # to which the rows are padded


def _first(
    calls: Sequence[Product], least: int, *operands: Any, matrices: int = 1, step: int | None = None
) -> _Shortcut | None:
    def tiled(x: Tensor, weight: Tensor) -> Tensor:
        return joined([tiled_matmul(x, part) for part in weight.split(step or len(weight))], 1)

    for height in least, *(more for more in (2, 4, 8, 16) if more > least):
        draw = partial(shortcuts.cancelling, matrices * height, *operands)
        for call in calls:
            if shortcuts.agree(partial(shortcuts.by_distinct_rows, tiled), call, draw):
                return _Shortcut(call, height)
    return None


def _shortcut(least: int, outputs: int, depth: int, dtype: torch.dtype, by_rows: bool) -> _Shortcut | None:
    much = dtype == torch.float32 and dtype in onednn.DTYPES and least * outputs * depth >= _MUCH_WORK
    return _first([onednn.linear, _library] if much else [_library], least, outputs, depth, dtype, by_rows)


@shortcuts.tried
def _packed_shortcut(least: int, outputs: int, depth: int, dtype: torch.dtype, step: int) -> _Shortcut | None:
    calls = [lambda x, weight: onednn.linear(x, onednn.pack(weight))]
    return _first(calls, least, outputs, depth, dtype, True, step=step)


def _batched_shortcut(
    count: int, least: int, outputs: int, depth: int, dtype: torch.dtype, by_rows: bool
) -> _Shortcut | None:
    def call(x: Tensor, weight: Tensor) -> Tensor:
        weights = weight.repeat(count, 1, 1) if by_rows else weight.T.repeat(count, 1, 1).mT
        return _batched(x.view(count, -1, depth), weights)

    found = _first([call], least, outputs, depth, dtype, by_rows, matrices=count)
    return found and found._replace(call=_batched)


_patient, _prompt = shortcuts.tried(_shortcut), shortcuts.tried(_shortcut, patience=0)
_patient_batched, _prompt_batched = shortcuts.tried(_batched_shortcut), shortcuts.tried(_batched_shortcut, patience=0)


def _batched(x: Tensor, weights: Tensor) -> Tensor:
    return torch.bmm(x, weights.mT)


def _at_once(call: Product, height: int, x: Tensor, weight: Tensor) -> Tensor:
    if height == (rows := x.shape[-2]) and x.is_contiguous() and x.data_ptr() % 64 == 0:
        return call(x, weight)
    return call(_padded(x, height), weight).narrow(-2, 0, rows)
