"""The experts of a mixture, routed and shared."""

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits import ops
from samebits.layers.batch import Batch
from samebits.layers.targets import EVERY_EXPERT, Kind, Pair, Target, Trained, side_by_side
from samebits.layers.versions import Arranged
from samebits.layers.weights import Op, Packing, Slot, frozen
from samebits.ops.gradients import repeat
from samebits.ops.lora import Factors


class Experts(Op):
    """The routed experts, then the shared one, cut to their width and padded with zeros: one launch runs all."""

    def __init__(
        self,
        scope: str,
        hidden: int,
        width: int,
        routed: int,
        shared_width: int,
        gate: ops.Gate,
        dtype: torch.dtype,
        weigh_first: bool = False,
    ) -> None:
        super().__init__(f"{scope}.experts")
        self.weigh_first = weigh_first
        self.scope, self.routed, self.shared_width, self.gate = scope, routed, shared_width, gate
        self.shared = -(-shared_width // width)
        self.gate_up = frozen(routed + self.shared, 2 * width, hidden, dtype=dtype)
        self.down = frozen(routed + self.shared, hidden, width, dtype=dtype)
        self.gate_up[routed:], self.down[routed:] = 0, 0

    def slots(self, packing: Packing) -> dict[str, Slot]:
        if packing.experts:
            views = {"gate_up_proj": self.gate_up[: self.routed], "down_proj": self.down[: self.routed]}
        else:
            views = {
                f"{expert}.{name}_proj.weight": view
                for expert in range(self.routed)
                for name, view in zip(
                    ("gate", "up", "down"), (*self.gate_up[expert].chunk(2), self.down[expert]), strict=True
                )
            }
        slots = {f"{self.name}.{name}": Slot.whole(view) for name, view in views.items()}
        return slots | {
            f"{self.scope}.shared_experts.{name}.weight": slot for name, slot in self._shared(packing).items()
        }

    def _shared(self, packing: Packing) -> dict[str, Slot]:
        if not self.shared:
            return {}
        (hidden, width), total = self.down.shape[1:], self.shared_width
        pieces = [(self.routed + first // width, first, min(width, total - first)) for first in range(0, total, width)]

        def rows(half: int, offset: int) -> list[tuple[Tensor, slice]]:
            return [(self.gate_up[e, half * width :][:n], slice(offset + at, offset + at + n)) for e, at, n in pieces]

        down = Slot((hidden, total), [(self.down[e, :, :n], (..., slice(at, at + n))) for e, at, n in pieces])
        if packing.gate_up:
            return {"gate_up_proj": Slot((2 * total, hidden), rows(0, 0) + rows(1, total)), "down_proj": down}
        return {
            "gate_proj": Slot((total, hidden), rows(0, 0)),
            "up_proj": Slot((total, hidden), rows(1, 0)),
            "down_proj": down,
        }

    def targets(self) -> dict[str, Target]:
        hidden, width = self.down.shape[1:]
        owners: list[tuple[Kind, str, tuple[int, ...], int]] = [
            ("experts", f"{self.name}.{EVERY_EXPERT}", (self.routed,), width),
            ("shared_experts", f"{self.scope}.shared_experts", (), self.shared_width),
        ]
        return {
            f"{scope}.{name}_proj": Target(kind, (*stack, *((hidden, inner) if name == "down" else (inner, hidden))))
            for kind, scope, stack, inner in owners
            for name in ("gate", "up", "down")
            if inner
        }

    def arrange(self, trained: Trained) -> Arranged:
        arranged = {}
        for key, names, weight in [("gate_up", ("gate", "up"), self.gate_up), ("down", ("down",), self.down)]:
            heights = [weight.shape[1] // len(names)] * len(names)
            routed = side_by_side([trained.pairs.get(f"{self.name}.{EVERY_EXPERT}.{x}_proj") for x in names], heights)
            shared = side_by_side([self._pieces(trained, name) for name in names], heights)
            if stacks := [each for each in (routed, shared) if each]:
                rank, spare = max(a.shape[1] for a, _ in stacks), 0 if shared else self.shared
                a = torch.cat([F.pad(a, (0, 0, 0, rank - a.shape[1], 0, spare)) for a, _ in stacks])
                b = torch.cat([F.pad(b, (0, rank - b.shape[2], 0, 0, 0, spare)) for _, b in stacks])
                arranged[f"{self.name}.{key}"] = Factors.padded(a, b, 0 if routed else self.routed)
        return arranged

    def _pieces(self, trained: Trained, name: str) -> Pair | None:
        """A pair of the shared expert, cut as its weights are."""
        pair = trained.pairs.get(f"{self.scope}.shared_experts.{name}_proj")
        if pair is None:
            return None
        whole, inner = (pair.b, pair.a.T) if name == "down" else pair
        cut = F.pad(inner, (0, 0, 0, -len(inner) % self.down.shape[2])).unflatten(0, (self.shared, -1))
        return Pair(cut.mT, repeat(whole, self.shared)) if name == "down" else Pair(repeat(whole, self.shared), cut)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        lora = batch.versions.lora(f"{self.name}.gate_up"), batch.versions.lora(f"{self.name}.down")
        return ops.experts(
            x,
            ids,
            weights,
            self.gate_up,
            self.down,
            self.gate,
            weigh_first=self.weigh_first,
            lora=lora,
            unread=batch.recomputing,
        )
