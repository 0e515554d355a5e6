"""oneDNN's product on x86, and copies of weights in its own layout, which a decode step reads in half the time."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PATIENCE = 8  # reads of a weight before a copy is worth its time
KEPT_BYTES = 1 << 30  # for all the copies in a process
DTYPES: list[torch.dtype] = []  # that this processor multiplies
if torch._C._has_mkldnn and "AVX" in torch.backends.cpu.get_cpu_capability():
    DTYPES = [torch.float32, torch.bfloat16] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else [torch.float32]


@dataclass
class _Copy:
    version: list[tuple[int, int]]
    others: Sequence[Tensor]  # held, so that no new tensor takes the address of one
    calls: int = 0
    packed: Tensor | None = None


_copies: dict[tuple[Any, ...], _Copy] = {}
_sizes: dict[tuple[Any, ...], int] = {}


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` may be packed. In fp32 it adds zero as MKL does, which turns a sum that underflows to -0 into 0."""
    bias = _zeros(weight.shape[0]) if x.dtype == torch.float32 else None
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def _zeros(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.float32, device="cpu")


def pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 32)


def kept(sources: Sequence[Tensor], how: Hashable, size: int, make: Callable[[], Tensor]) -> Tensor | None:
    """`pack(make())`, of `size` bytes, once it has been wanted a few times with `sources` unchanged, if there is room.

    `how` tells apart what is made of the same sources. The copy goes with the tensor of which the first is a view.
    """
    first = sources[0]
    owner = first if first._base is None else first._base
    # Nothing counts the changes to an inference tensor, or those that a fused optimizer makes.
    if any(map(Tensor.is_inference, sources)) or owner.requires_grad or first.requires_grad:
        return None
    key = id(owner), first.data_ptr(), first.shape, first.stride(), how
    version = [(source.data_ptr(), source._version) for source in sources]
    if (copy := _copies.get(key)) is None:
        weakref.finalize(owner, _forget, key)
    if copy is None or copy.version != version:
        _sizes.pop(key, None)
        copy = _copies[key] = _Copy(version, sources[1:])
    copy.calls += 1
    if copy.calls == PATIENCE and sum(_sizes.values(), size) <= KEPT_BYTES:
        copy.packed, _sizes[key] = pack(make()), size
    return copy.packed


def _forget(key: tuple[Any, ...]) -> None:
    _copies.pop(key, None)
    _sizes.pop(key, None)
