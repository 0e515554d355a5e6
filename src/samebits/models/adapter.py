"""An adapter's fp32 weights, and their way to a version and back."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from samebits.layers.targets import Pair, Trained, of_indexer
from samebits.layers.versions import Arranged, Rack, Version
from samebits.layers.weights import Op
from samebits.ops.lora import Factors
from samebits.parallel import Group

Part = Literal["model", "indexer"]  # each learns from a loss of its own
PIECE = 1 << 24  # elements at a time, which bounds temporaries


def part_of(name: str) -> Part:
    return "indexer" if of_indexer(name) else "model"


def factor_names(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def tensors_of(arranged: Factors | Tensor) -> list[Tensor]:
    return [arranged] if isinstance(arranged, Tensor) else [each for each in arranged[:2] if each is not None]


def with_tensors(arranged: Factors | Tensor, tensors: Sequence[Tensor]) -> Factors | Tensor:
    if isinstance(arranged, Tensor):
        return tensors[0]
    return Factors(tensors[0], tensors[1] if tensors[1:] else None, arranged.first)


def _backward(outputs: list[Tensor], upstream: list[Tensor]) -> None:
    """Empties the lists. Each call hands over to autograd's thread, which takes longer than one module's work."""
    if outputs:
        torch.autograd.backward(outputs, upstream)
    outputs.clear()
    upstream.clear()


class Adapter(nn.Module):
    """`weights` are views of one buffer for each part. A module in `alphas` changes by `alpha / rank * B @ A`.

    `tensors` are this rank's. `alphas` are those of all `ranks`, and so are the parts, of which some may be empty here.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        alphas: Mapping[str, float],
        device: torch.device,
        trainable: bool,
        ranks: Group | None = None,
    ) -> None:
        super().__init__()
        self.alphas, self.trainable, self.lock = dict(alphas), trainable, threading.RLock()
        self.shapes = {name: tensors[name].shape for name in sorted(tensors)}
        self.flat: dict[Part, Tensor] = {}
        self.weights: dict[str, Tensor] = {}
        parts = (ranks or Group()).objects(set(map(part_of, self.shapes)))
        for part in sorted(set[Part]().union(*parts), reverse=True):
            size = sum(shape.numel() for name, shape in self.shapes.items() if part_of(name) == part)
            self.flat[part] = torch.empty(size, dtype=torch.float32, device=device)
            for name, view in self.views(part, self.flat[part]).items():
                view.copy_(tensors[name].detach())
                self.weights[name] = self._parameters[name.replace(".", "/")] = nn.Parameter(view, trainable)
        self.learnt: set[Part] = set()  # the parts that a trainer has changed
        self._published: tuple[list[int], Version] | None = None

    def views(self, part: Part, flat: Tensor) -> dict[str, Tensor]:
        """A buffer like that part's, by name."""
        shapes = {name: shape for name, shape in self.shapes.items() if part_of(name) == part}
        pieces = flat.split([shape.numel() for shape in shapes.values()])
        return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}

    def _by_op(self, modules: Sequence[Op]) -> Iterator[tuple[Op, list[str], list[str]]]:
        for op in modules:
            adapted = [name for name in op.targets() if name in self.alphas]
            own = [name for name in op.own_weights() if name in self.weights] if "indexer" in self.flat else []
            if adapted or own:
                yield op, adapted, own

    def _arrange(self, op: Op, adapted: list[str], own: list[str], weights: Mapping[str, Tensor]) -> Arranged:
        pairs = {}
        for module in adapted:
            a, b = (weights[name] for name in factor_names(module))
            pairs[module] = Pair(a, b * (self.alphas[module] / b.shape[-1]))
        return op.arrange(Trained(pairs, {name: weights[name] for name in own}))

    @torch.no_grad()
    def arranged(
        self, modules: Sequence[Op], dtype: torch.dtype, device: torch.device
    ) -> tuple[Arranged, dict[str, Tensor]]:
        """What `Rack.publish` takes."""
        tensors, originals = {}, dict[str, Tensor]()
        for op, adapted, own in self._by_op(modules):
            originals |= op.own_weights() if own else {}
            for key, each in self._arrange(op, adapted, own, self.weights).items():
                precision = torch.float32 if isinstance(each, Tensor) else dtype
                tensors[key] = with_tensors(each, [x.to(device, precision, copy=True) for x in tensors_of(each)])
        return tensors, originals

    @torch.inference_mode(False)
    @torch.no_grad()
    def version(self, modules: Sequence[Op], rack: Rack, dtype: torch.dtype) -> Version:
        """The weights as they are now. They are published anew after any change in place."""
        with self.lock:
            changes = [flat._version for flat in self.flat.values()]
            if self.trainable:  # fused optimizers and `.data` get past that counter
                changes += [
                    int(sum(x.sum() for x in flat.view(torch.int32).split(PIECE))) for flat in self.flat.values()
                ]
            if any(rack.ranks.objects(self._published is None or self._published[0] != changes)):
                if not all(rack.ranks.objects(all(bool(flat.isfinite().all()) for flat in self.flat.values()))):
                    raise FloatingPointError("the adapter has weights that are not finite")
                self._published = None  # so that its memory can be used again
                self._published = changes, rack.publish(*self.arranged(modules, dtype, rack.device))
            assert self._published is not None
            return self._published[1]

    def gradients(self, modules: Sequence[Op], found: Mapping[str, Sequence[Tensor]]) -> dict[str, Tensor]:
        """From the gradients of a version's tensors, those of the weights that they were arranged from."""
        leaves = {name: weight.detach().requires_grad_() for name, weight in self.weights.items()}
        outputs, upstream = list[Tensor](), list[Tensor]()
        with torch.enable_grad():
            for op, adapted, own in self._by_op(modules):
                for key, arranged in self._arrange(op, adapted, own, leaves).items():
                    if key in found:
                        outputs += tensors_of(arranged)
                        upstream += found[key]
                if sum(each.numel() for each in outputs) > PIECE:
                    _backward(outputs, upstream)
            _backward(outputs, upstream)
        return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


class Frozen(Adapter):
    """One version of another adapter, without its fp32 weights."""

    def __init__(self, version: Version) -> None:
        super().__init__({}, {}, torch.device("cpu"), trainable=False)
        self._frozen = version

    def version(self, modules: Sequence[Op], rack: Rack, dtype: torch.dtype) -> Version:
        return self._frozen
