"""A trainer's weights and optimizer, and their files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from samebits.checkpoint import peft
from samebits.checkpoint.adapters import adapter_writers, read_tensors, tensor_writer
from samebits.checkpoint.atomic import write_files
from samebits.checkpoint.files import CheckpointError
from samebits.layers.targets import of_indexer
from samebits.models import Model
from samebits.models.adapter import Adapter, factor_names
from samebits.train.lora import LoRA
from samebits.train.optimizer import Moments

STATE = "training_state.safetensors"
FILES = (peft.CONFIG, peft.WEIGHTS, STATE)


def starting_adapter(model: Model, name: str, lora: LoRA | None, indexer: bool) -> Adapter:
    """It goes on from an adapter that was loaded, and without `lora` from one that was trained too."""
    held = model.adapters.get(name)
    if held is None or (lora is not None and held.trainable):
        tensors, alphas = (lora or LoRA()).start(model)
        if not indexer and any(map(of_indexer, tensors)):
            raise ValueError("LoRA on the indexer learns only from its own loss; give indexer_loss=IndexerLoss()")
    else:
        tensors, alphas = dict(held.weights), held.alphas
        ranks = {tensors[factor_names(module)[0]].shape[-2] for module in alphas}
        if lora is not None and (ranks - {lora.rank} or alphas != dict.fromkeys(lora.choose(model), lora.alpha)):
            raise ValueError(
                f"the model's adapter {name!r} is not of {lora}; "
                "leave LoRA out to go on from it, or give the trainer another name"
            )
    if indexer and not any(map(of_indexer, tensors)):
        tensors |= model.own_weights()
    if not tensors:
        raise ValueError("there is nothing to train: LoRA's targets match nothing in this model")
    return Adapter(tensors, alphas, model.device, trainable=True)


class State:
    def __init__(self, model: Model, adapter: Adapter) -> None:
        self.model, self.adapter, self.steps = model, adapter, 0
        self.moments = {part: Moments(torch.zeros_like(x), torch.zeros_like(x)) for part, x in adapter.flat.items()}
        self._folders: set[Path] = set()  # that hold this very run

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{kind}/{name}": view
            for part, moments in self.moments.items()
            for kind, flat in [
                ("weight", self.adapter.flat[part]),
                ("first", moments.first),
                ("second", moments.second),
            ]
            for name, view in self.adapter.views(part, flat).items()
        }

    def save(self, folder: Path, overwrite: bool, notes: Mapping[str, Any]) -> None:
        """The state's file has the weights too, so it is whole by itself, whichever other file a crash leaves old."""
        if not overwrite and folder.resolve() not in self._folders and any((folder / x).exists() for x in FILES):
            raise FileExistsError(f"{folder} holds another adapter; give overwrite=True to replace it")
        counts = {"steps": self.steps, "updates": {part: moments.steps for part, moments in self.moments.items()}}
        state = tensor_writer(self._tensors(), self.model.numerics, alphas=self.adapter.alphas, notes=notes, **counts)
        write_files(folder, {**adapter_writers(self.model, self.adapter), STATE: state})
        self._folders.add(folder.resolve())

    def load(self, folder: Path) -> dict[str, Any]:
        if not (folder / STATE).is_file():
            hint = "; to start from its adapter, give adapter= to samebits.load" * (folder / peft.WEIGHTS).exists()
            raise CheckpointError(f"{folder} has no {STATE}{hint}")
        (saved, notes), own = read_tensors(folder / STATE), self._tensors()
        if notes.get("numerics") != self.model.numerics:
            raise CheckpointError(f"{folder} was trained under {notes.get('numerics')}, not {self.model.numerics}")
        for name in sorted(saved.keys() | own.keys(), reverse=True):
            there, here = (list(side[name].shape) if name in side else "absent" for side in (saved, own))
            if there != here:
                raise CheckpointError(
                    f"{folder} holds another kind of adapter: {name} is {there} there and {here} here"
                )
            if not saved[name].isfinite().all():
                raise CheckpointError(f"{name} in {folder / STATE} is not finite")
        if notes["alphas"] != self.adapter.alphas:
            raise CheckpointError(f"{folder} was trained with another LoRA alpha")
        for name, view in own.items():
            view.copy_(saved[name])
        self.steps = notes["steps"]
        for part, moments in self.moments.items():
            moments.steps = notes["updates"][part]
        self._folders.add(folder.resolve())
        return notes["notes"]
