"""How a module says which of its matrices LoRA can adapt, and lays their factors out for its op."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from samebits.ops.lora import padded

Kind = Literal["attention", "mlp", "shared_experts", "experts", "head", "indexer"]
EVERY_EXPERT = "*"  # in a name, for the routed experts' matrices as one stack


class Target(NamedTuple):
    kind: Kind
    shape: tuple[int, ...]  # [outputs, inputs], after the number of experts if there are several
    held: range | None = None  # the experts that this rank has


class Pair(NamedTuple):
    """`b @ a` is the change to a target."""

    a: Tensor
    b: Tensor


class Trained(NamedTuple):
    """One module's part of an adapter, in fp32, by the names in transformers."""

    pairs: Mapping[str, Pair]
    own: Mapping[str, Tensor]  # weights that replace the indexer's


def of_indexer(name: str) -> bool:
    return "indexer." in name


def side_by_side(pairs: Sequence[Pair | None], heights: Sequence[int]) -> Pair | None:
    """For matrices of these heights that are stacked into one: `b` is block-diagonal."""
    present = [pair for pair in pairs if pair]
    if not present:
        return None
    if len(pairs) == 1:
        return present[0]
    a, blocks, before = torch.cat([pair.a for pair in present], -2), [], 0
    for pair, height in zip(pairs, heights, strict=True):
        b = pair.b if pair else a.new_zeros(*a.shape[:-2], height, 0)
        blocks.append(padded(b, before, a.shape[-2] - before - b.shape[-1]))
        before += b.shape[-1]
    return Pair(a, torch.cat(blocks, -2))
