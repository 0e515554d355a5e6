"""The references' products by weights, which may have to be widened or decoded, and of which copies are kept."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from samebits.ops import onednn
from samebits.ops.products import joined, packed_matmul, plain_matmul

Decode = Callable[[slice], Tensor]

_LARGE = 1 << 18  # elements, from which a product of few rows spends its time on reading the weight
_DECODED = 1 << 20  # weights at a time, which then stay in the processor's cache
_COPIED_ROWS = 4096  # about as many in each copy, which keeps its trial small


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in `x`'s dtype, which may be the wider."""
    outputs, dtype = weight.shape[0], x.dtype
    if weight.dtype != dtype or _lacking(dtype):
        return decoded_matmul(x, outputs, weight.__getitem__, [weight])
    if (size := weight.numel()) >= _LARGE and weight.is_contiguous():  # a backward pass leaves the room to decode
        copy = partial(onednn.kept, [weight], None, size * dtype.itemsize, lambda: weight)
        if (y := packed_matmul(x, outputs, outputs, copy)) is not None:
            return y
    return plain_matmul(x, weight)


def matmul_each(x: Tensor, weights: Tensor) -> Tensor:
    """`matmul` of `x [rows, matrices, K]` by `[matrices, N, K]`."""
    if x.shape[1] == 1:
        return matmul(x.squeeze(1), weights.squeeze(0)).unsqueeze(1)
    return torch.stack(list(map(matmul, x.unbind(1), weights.unbind())), 1)


def decoded_matmul(x: Tensor, outputs: int, decode: Decode, sources: Sequence[Tensor], how: Hashable = None) -> Tensor:
    """`matmul` by a weight whose rows `decode` gives, from any multiple of 128 on. `sources` and `how` decide those."""
    if _lacking(x.dtype):
        return decoded_matmul(x.float(), outputs, decode, sources, how).to(x.dtype)
    if not outputs:
        return x.new_empty(len(x), 0)
    depth, columns = x.shape[1], []
    step = min(max(1, _DECODED // (128 * max(1, depth))) * 128, _COPIED_ROWS)
    stride = _COPIED_ROWS // step * step
    for first in range(0, outputs, stride):
        count = min(stride, outputs - first)
        pieces = [slice(at, min(at + step, outputs)) for at in range(first, first + count, step)]
        whole, size = partial(_whole, decode, pieces, x.dtype), count * depth * x.itemsize
        y = packed_matmul(x, count, step, partial(onednn.kept, sources, (how, x.dtype, first), size, whole))
        columns += [plain_matmul(x, decode(rows).to(x.dtype)) for rows in pieces] if y is None else [y]
    return joined(columns, 1)


def _whole(decode: Decode, pieces: Sequence[slice], dtype: torch.dtype) -> Tensor:
    return joined([decode(rows).to(dtype) for rows in pieces], 0)


def _lacking(dtype: torch.dtype) -> bool:
    """Whether this x86 processor has no products in `dtype`. PyTorch emulates those at a sixth of fp32's speed."""
    return dtype.itemsize == 2 and bool(onednn.DTYPES) and dtype not in onednn.DTYPES
