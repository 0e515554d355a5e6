"""Matching a checkpoint's tensors to a model's slots, and reading them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open
from torch import Tensor

from samebits.checkpoint.files import CheckpointError, Stored
from samebits.checkpoint.quantized import Quantized, recognise
from samebits.layers.weights import Slot
from samebits.models import Family, Model
from samebits.models.config import Config
from samebits.models.family import Spelling

_FLOATS, _INTEGERS = ("BF16", "F16", "F32", "F64"), ("I32", "I64")


class Plan(NamedTuple):
    spelling: Spelling
    quantized: dict[str, Quantized]


def _spelled(model: Model, spelling: Spelling) -> dict[str, Slot]:
    return {spelling(name): slot for name, slot in model.slots(spelling.packing).items()}


def match(model: Model, family: Family, config: Config, stored: Mapping[str, Stored], block: tuple[int, int]) -> Plan:
    """How to read the checkpoint, if it has exactly the tensors that the model needs."""
    candidates = ((each, _spelled(model, each)) for each in family.spellings)
    spelling, slots = min(candidates, key=lambda each: len(each[1].keys() ^ stored.keys()))
    _refuse("missing tensor", (name for name in slots if name not in stored))
    quantized = {name: how for name, slot in slots.items() if (how := recognise(name, slot.shape, stored, block))}
    _refuse(
        "wrong dtype: tensor",
        (
            f"{name} is {stored[name].dtype}"
            for name, slot in slots.items()
            if name not in quantized and stored[name].dtype not in (_INTEGERS if slot.below else _FLOATS)
        ),
    )
    shapes = {name: slot.shape for name, slot in slots.items()}
    shapes |= {name: (shapes[name][0], shapes[name][1] // 2) for name, how in quantized.items() if how.codes == "e2m1"}
    _refuse(
        "wrong shape: tensor",
        (
            f"{name} is {list(stored[name].shape)}, but the config needs {list(shape)}"
            for name, shape in shapes.items()
            if stored[name].shape != shape
        ),
    )
    claimed, skipped = {*slots, *(how.scale for how in quantized.values())}, re.compile(family.skipped(config))
    _refuse("the config has no place for tensor", (x for x in stored if x not in claimed and not skipped.fullmatch(x)))
    return Plan(spelling, quantized)


def _refuse(problem: str, cases: Iterable[str]) -> None:
    if found := list(cases):
        raise CheckpointError(f"{problem} {found[0]}" + (f" (and {len(found) - 1} more)" if found[1:] else ""))


def read(model: Model, plan: Plan, stored: Mapping[str, Stored]) -> None:
    """One shard is mapped at a time. Quantized matrices are expanded on the model's device."""
    slots = _spelled(model, plan.spelling)
    by_shard: defaultdict[Path, list[str]] = defaultdict(list)
    for name in slots:
        by_shard[stored[name].shard].append(name)
    for shard, names in by_shard.items():
        with safe_open(shard, "pt") as file:
            for name in names:
                tensor, slot = file.get_tensor(name), slots[name]
                if how := plan.quantized.get(name):
                    scales = file.get_tensor(how.scale) if stored[how.scale].shard == shard else _one(how.scale, stored)
                    tensor = how.expand(tensor.to(model.device), scales.to(model.device))
                if slot.below and not 0 <= tensor.min() <= tensor.max() < slot.below:
                    raise CheckpointError(f"tensor {name} has values outside 0 to {slot.below - 1}")
                slot.fill(tensor)


def _one(name: str, stored: Mapping[str, Stored]) -> Tensor:
    with safe_open(stored[name].shard, "pt") as file:
        return file.get_tensor(name)
