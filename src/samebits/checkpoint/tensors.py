"""Matching a checkpoint's tensors to a model's slots, and reading them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import safe_open

from samebits.checkpoint.files import CheckpointError, Stored
from samebits.layers.weights import Slot
from samebits.models import Family, Model
from samebits.models.family import Spelling

_FLOATS = ("BF16", "F16", "F32", "F64")


def spelled(model: Model, spelling: Spelling) -> dict[str, Slot]:
    return {spelling(name): slot for name, slot in model.slots(spelling.packing).items()}


def match(model: Model, family: Family, stored: Mapping[str, Stored]) -> Spelling:
    """The checkpoint's spelling, if it has exactly the tensors that the model needs."""
    spelling = min(family.spellings, key=lambda each: len(spelled(model, each).keys() ^ stored.keys()))
    slots = spelled(model, spelling)
    _refuse("missing tensor", (name for name in slots if name not in stored))
    _refuse(
        "quantized weights are not supported: tensor",
        (f"{name} is {stored[name].dtype}" for name in slots if stored[name].dtype not in _FLOATS),
    )
    _refuse(
        "wrong shape: tensor",
        (
            f"{name} is {list(stored[name].shape)}, but the config needs {list(slot.shape)}"
            for name, slot in slots.items()
            if stored[name].shape != slot.shape
        ),
    )
    unused = (name for name in stored if name not in slots and not re.fullmatch(family.skipped, name))
    _refuse("the config has no place for tensor", unused)
    return spelling


def _refuse(problem: str, cases: Iterable[str]) -> None:
    if found := list(cases):
        raise CheckpointError(f"{problem} {found[0]}" + (f" (and {len(found) - 1} more)" if found[1:] else ""))


def read(slots: Mapping[str, Slot], stored: Mapping[str, Stored]) -> None:
    """One shard is mapped at a time."""
    by_shard: defaultdict[Path, list[str]] = defaultdict(list)
    for name in slots:
        by_shard[stored[name].shard].append(name)
    for shard, names in by_shard.items():
        with safe_open(shard, "pt") as file:
            for name in names:
                slots[name].fill(file.get_tensor(name))
