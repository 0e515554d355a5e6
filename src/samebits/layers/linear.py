"""Linear layers, and the model's head."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from samebits import ops
from samebits.layers.basic import Embedding
from samebits.layers.batch import Batch
from samebits.layers.targets import Kind, Target, Trained, of_indexer, side_by_side
from samebits.layers.versions import Arranged, RowVersions
from samebits.layers.weights import Op, Packing, Slot, frozen
from samebits.ops.formats import Rows
from samebits.ops.lora import Factors
from samebits.ops.matmul import slot_linear


class Linear(Op):
    """The projections `outputs` (name: width) of one input, as a single matrix.

    An indexer's come last, and pass no gradient to the input. For rows whose version has trained them, they are
    computed again apart, so that they share no factors with the others.
    """

    def __init__(
        self,
        scope: str,
        inputs: int,
        outputs: Mapping[str, int],
        dtype: torch.dtype,
        bias: bool = False,
        gate: ops.Gate | None = None,
        fp32: bool = False,
        kind: Kind = "attention",
    ) -> None:
        super().__init__(f"{scope}.{'+'.join(outputs)}")
        self.scope, self.gate, self.fp32, self.kind = scope, gate, fp32, kind
        self.outputs = {f"{scope}.{name}": width for name, width in outputs.items()}
        self.weight = frozen(sum(outputs.values()), inputs, dtype=dtype)
        self.bias = frozen(len(self.weight), dtype=dtype) if bias else None
        self.key, self.indexed = next(iter(self.outputs)), list(filter(of_indexer, self.outputs))
        self.detached = sum(self.outputs[name] for name in self.indexed)

    def slots(self, packing: Packing) -> dict[str, Slot]:
        outputs = {f"{self.scope}.gate_up_proj": len(self.weight)} if self.gate and packing.gate_up else self.outputs
        return {
            f"{name}.{kind}": Slot.whole(rows)
            for kind, tensor in self.named_parameters()
            for name, rows in zip(outputs, tensor.split(list(outputs.values())), strict=True)
        }

    def targets(self) -> dict[str, Target]:
        return {
            name: Target("indexer" if of_indexer(name) else self.kind, (width, self.weight.shape[1]))
            for name, width in self.outputs.items()
        }

    def own_weights(self) -> dict[str, Tensor]:
        matrices = zip(self.outputs, self.weight.split(list(self.outputs.values())), strict=True)
        return {f"{name}.weight": matrix for name, matrix in matrices if of_indexer(name)}

    def arrange(self, trained: Trained) -> Arranged:
        def factors(names: Sequence[str], indexer: bool) -> Factors | None:
            pairs = [trained.pairs.get(name) if of_indexer(name) == indexer else None for name in names]
            pair = side_by_side(pairs, [self.outputs[name] for name in names])
            return pair and Factors.padded(pair.a[None], pair.b[None])

        found = {self.key: factors(list(self.outputs), False)}
        if self.indexed:
            found[self.indexed[0]] = factors(self.indexed, True)
        if trained.own:
            matrix = torch.cat([trained.own[f"{name}.weight"] for name in self.indexed])
            found[f"{self.indexed[0]}.weight"] = Factors(matrix[None], None)
        return {key: each for key, each in found.items() if each}

    def forward(self, x: Tensor, batch: Batch, unread: bool = False) -> Tensor:
        lora = batch.versions.lora(self.key)
        y = ops.linear(
            x, self.weight, self.bias, gate=self.gate, fp32=self.fp32, lora=lora, detached=self.detached, unread=unread
        )
        if self.indexed and (lora := batch.versions.lora(self.indexed[0])):
            y = _amended(y, ops.linear(x.detach(), self.weight[-self.detached :], fp32=self.fp32, lora=lora), lora)
        if self.indexed and (lora := batch.versions.lora(f"{self.indexed[0]}.weight")):
            y = _amended(y, slot_linear(x, lora, self.fp32), lora)
        return y

    def apart(self, x: Rows, batch: Batch) -> list[Tensor]:
        return list(self(x, batch).split(list(self.outputs.values()), 1))


def _amended(y: Tensor, last: Tensor, lora: ops.Lora) -> Tensor:
    kept, replaced = y.split([y.shape[1] - last.shape[1], last.shape[1]], 1)
    return torch.cat([kept, torch.where(lora.covered[:, None], last, replaced.detach())], 1)


class Head(Op):
    """If it is tied to the embedding, LoRA still changes the head alone."""

    def __init__(self, name: str, embed: Embedding, tied: bool) -> None:
        super().__init__(name)
        self.tied, self.weight = tied, embed.weight if tied else frozen(*embed.weight.shape, dtype=embed.weight.dtype)

    def slots(self, packing: Packing) -> dict[str, Slot]:
        return {} if self.tied else super().slots(packing)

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
