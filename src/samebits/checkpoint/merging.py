"""An adapter's changes, added to the weights themselves."""

import re
from pathlib import Path

import torch
from torch import Tensor

from samebits.checkpoint.adapters import fit, read_adapter
from samebits.checkpoint.files import CheckpointError
from samebits.layers.targets import EVERY_EXPERT
from samebits.models import Model
from samebits.models.adapter import factor_names

HEAD = "lm_head.weight"
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


class Merger:
    """It takes one projection at a time, by its name in transformers. With no adapter, it changes none."""

    def __init__(self, adapter: str | Path | None, outline: Model) -> None:
        saved = None if adapter is None else read_adapter(adapter)
        tensors, self.alphas = ({}, {}) if saved is None else fit(saved, outline)
        self.tensors = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
        self.heads = (
            [x for name, x in saved.tensors.items() if name.endswith("lm_head.base_layer.weight")] if saved else []
        )

    def changes(self, name: str) -> bool:
        return name in self.tensors or (name.endswith(".weight") and self._module(name) in self.alphas)

    def _module(self, name: str) -> str:
        return _EXPERT.sub(EVERY_EXPERT, name.removesuffix(".weight"))

    def merged(self, name: str, values: Tensor) -> Tensor:
        """From fp32 values, for a weight that it `changes`."""
        if name in self.tensors:
            return self.tensors[name].to(values)
        if name == HEAD and not all(head.equal(values.to(head)) for head in self.heads):
            raise CheckpointError("the adapter's lm_head.base_layer.weight is not this model's head")
        module, expert = self._module(name), _EXPERT.search(name)
        a, b = (self.tensors[factor][int(expert[0]) if expert else ...] for factor in factor_names(module))
        a, b = (factor.to(values.device, torch.float64) for factor in (a, b))  # which no setting of torch rounds
        return values + (b * (self.alphas[module] / len(a)) @ a).float()
