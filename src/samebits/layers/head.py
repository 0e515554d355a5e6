"""The model's head."""

import torch
from torch import Tensor

from samebits import ops
from samebits.layers.basic import Embedding
from samebits.layers.storage import Storages, new_weight
from samebits.layers.targets import Target, Trained
from samebits.layers.versions import Arranged, RowVersions
from samebits.layers.weights import META, Packing, Product, Slot
from samebits.ops.coded import Weight
from samebits.ops.lora import Factors


class Head(Product):
    """If it is tied to the embedding, LoRA still changes the head alone."""

    def __init__(self, name: str, embed: Embedding, tied: bool) -> None:
        super().__init__(name)
        self.tied = tied
        self.weight: Weight = embed.weight.detach()
        self.hold(embed.weight)
        self.allocate({}, META)

    def allocate(self, storages: Storages, device: torch.device) -> None:
        if not self.tied:
            (tokens, width), storage = self.weight.shape, storages.get(f"{self.name}.weight")
            self.weight = new_weight(storage, (), [tokens], width, self.weight.dtype, device)
            self.hold(self.weight)

    def slots(self, packing: Packing) -> dict[str, Slot]:
        return {} if self.tied else {f"{self.name}.weight": Slot.whole(self.weight)}

    def targets(self) -> dict[str, Target]:
        return {self.name: Target("head", tuple(self.weight.shape))}

    def arrange(self, trained: Trained) -> Arranged:
        pair = trained.pairs[self.name]
        return {self.name: Factors.padded(pair.a[None], pair.b[None])}

    def logits(self, x: Tensor, versions: RowVersions) -> Tensor:
        return ops.linear(x, self.weight, fp32=True, lora=versions.lora(self.name))

    def logprobs(self, x: Tensor, versions: RowVersions, targets: Tensor, heat: Tensor) -> Tensor:
        """Of `targets [rows, 1]`."""
        return ops.linear_logprobs(x, self.weight, targets, heat, lora=versions.lora(self.name)).squeeze(1)
