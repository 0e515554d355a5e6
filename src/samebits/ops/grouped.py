"""The steps of a mixture of experts.

A *pair* is one slot of one row. Between its two products, pairs are *sorted*: by expert, and then by row.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.ops.activation import Gate, activate
from samebits.ops.backend import with_kernel
from samebits.ops.lora import Factors, Lora, shrink
from samebits.ops.matmul import product


class Plan(NamedTuple):
    ids: Tensor  # int32 [rows, slots]
    order: Tensor | None  # int32 [pairs], sorted; a few rows that need no gradient are not sorted on a GPU
    work: Any = None  # the kernels' own


@with_kernel("moe.plan")
def plan(ids: Tensor, experts: int, needs_order: bool) -> Plan:
    return Plan(ids, ids.flatten().argsort(stable=True).int())


def _runs(x: Tensor, pairs: Plan, lora: Lora | None, spread: bool) -> Iterator[tuple[int, Tensor, Tensor, Lora | None]]:
    """For each expert that has pairs: those, their inputs as `[count, 1, K]`, and their LoRA."""
    assert pairs.order is not None
    counts = pairs.ids.flatten().bincount().tolist()
    ends = torch.tensor(counts).cumsum(0).tolist()
    for expert, (end, count) in enumerate(zip(ends, counts, strict=True)):
        if count:
            own = torch.arange(end - count, end)
            rows = pairs.order[own] // pairs.ids.shape[1]
            factors = {
                slot: Factors(a[expert - first, None], None if b is None else b[expert - first, None])
                for slot, (a, b, first) in (lora.factors.items() if lora else ())
                if expert >= first
            }
            mine = lora._replace(factors=factors, slots=lora.slots[rows]) if lora and factors else None
            yield expert, own, x[rows if spread else own, None], mine


@with_kernel("moe.shrink")
def shrink_pairs(x: Tensor, pairs: Plan, lora: Lora, spread: bool, transposed: bool) -> Tensor:
    """`shrink` for each pair, sorted. `x` is as in `multiply_pairs`."""
    out = x.new_zeros(pairs.ids.numel(), lora.rank)
    for _, own, inputs, mine in _runs(x, pairs, lora, spread):
        if mine:
            out[own] = shrink(inputs, mine, transposed)[:, 0]
    return out


@with_kernel("moe.multiply_pairs")
def multiply_pairs(
    x: Tensor,
    pairs: Plan,
    weight: Tensor,
    lora: Lora | None,
    shrunk: Tensor | None,
    spread: bool,
    transposed: bool,
    gate: Gate | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Each pair's input by its expert's matrix: if `spread`, from rows to sorted pairs, else from those to pairs.

    `weights [rows, slots]` multiply the gated result.
    """
    assert pairs.order is not None
    out = x.new_empty(len(pairs.order), weight.shape[1 + transposed])
    for expert, own, inputs, mine in _runs(x, pairs, lora, spread):
        low = None if shrunk is None else shrunk[own, None]
        y = product(inputs, weight[expert, None], None, None, False, mine, low, transposed)
        out[own if spread else pairs.order[own]] = y[:, 0]
    return out if gate is None else activate(out, gate, None if weights is None else weights.flatten()[pairs.order])


@with_kernel("moe.combine")
def combine(outputs: Tensor, slots: int, weights: Tensor | None) -> Tensor:
    """Each row's pairs, times `weights [rows, slots]`, added in fp32 in slot order."""
    outputs = outputs.unflatten(0, (-1, slots))
    total = torch.zeros_like(outputs[:, 0], dtype=torch.float32)
    for slot in range(slots):
        total += outputs[:, slot] if weights is None else outputs[:, slot] * weights[:, slot, None]
    return total.to(outputs.dtype)
