"""Log-probs of whole sequences."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from samebits.layers.versions import RowVersions, Version
from samebits.models.adapter import Adapter, Gradients, part_of
from samebits.models.pack import Pack, Scored, packs
from samebits.models.tape import Tape
from samebits.ops.backend import exact_settings

if TYPE_CHECKING:
    from samebits.models.model import Model


@torch.no_grad()
def score(model: "Model", sequences: Sequence[Scored], size: int, version: Version | None) -> list[Tensor]:
    scores = [torch.empty(0, dtype=torch.float32, device="cpu") for _ in sequences]
    versions = RowVersions(model.rack.layout, [version] if version else ())
    with exact_settings(model.device):
        for members in packs(sequences, size):
            pack = Pack(
                [sequences[i] for i in members], size, model.states, versions, model.numerics.span, model.device
            )
            for i, own in zip(members, _through(model, pack).cpu().split(pack.lengths), strict=True):
                scores[i] = own.clone()
    return scores


def _through(model: "Model", pack: Pack) -> Tensor:
    """Goes layer by layer, so that only one layer's keys exist at a time."""
    streams = [model.enter(chunk.batch) for chunk in pack.chunks]
    for block in model.blocks:
        cache = pack.cache(block.states)
        for i, chunk in enumerate(pack.chunks):
            streams[i] = block(streams[i], replace(chunk.batch, cache=cache))
    ends = zip(map(model.leave, streams), pack.chunks, strict=True)
    return torch.cat([model.head.logprobs(x, chunk.batch.versions, chunk.targets, chunk.heat) for x, chunk in ends])


def differentiable_score(model: "Model", sequences: Sequence[Scored], size: int, adapter: Adapter) -> list[Tensor]:
    names = [name for name, weight in adapter.weights.items() if part_of(name) == "model" and weight.requires_grad]
    return list(_Score.apply(model, sequences, size, adapter, names, *(adapter.weights[name] for name in names)))


class _Score(torch.autograd.Function):
    """Nothing is kept but the tokens, so scores that are never differentiated cost no more."""

    @staticmethod
    def forward(
        ctx: Any, model: "Model", sequences: Sequence[Scored], size: int, adapter: Adapter, names: list[str], *_: Tensor
    ) -> tuple[Tensor, ...]:
        version = model.publish(adapter)
        ctx.saved, ctx.stamp = (model, sequences, size, adapter, names), (version.number, model.changes())
        ctx.set_materialize_grads(False)
        return tuple(score(model, sequences, size, version))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        model, sequences, size, adapter, names = ctx.saved
        version = model.publish(adapter)
        if (version.number, model.changes()) != ctx.stamp:
            raise RuntimeError("the weights have changed since these log-probs were computed; compute them again")
        used = [
            (sequence, gradient) for sequence, gradient in zip(sequences, upstream, strict=True) if gradient is not None
        ]
        with exact_settings(model.device):
            gradients = Gradients(version, ["model"], model.rack)
            for members in packs([sequence for sequence, _ in used], size):
                tape = Tape(model, [used[i][0] for i in members], size, gradients)
                tape.backward(torch.cat([used[i][1] for i in members]).to(model.device))
            found = adapter.gradients(model.ops, gradients.values({"model": 1.0}))
        return (None,) * 5 + tuple(map(found.get, names))
