"""The experts of a mixture, routed and shared."""

from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from samebits import ops
from samebits.layers.batch import Batch
from samebits.layers.storage import Storage, Storages, first_rounding, new_weight, projections
from samebits.layers.targets import EVERY_EXPERT, Kind, Pair, Target, Trained, side_by_side
from samebits.layers.versions import Arranged
from samebits.layers.weights import META, Packing, Product, Slot
from samebits.ops.coded import Weight
from samebits.ops.gradients import repeat
from samebits.ops.lora import Factors, padded
from samebits.parallel import Group
from samebits.parallel.dispatch import Dispatch, Seats
from samebits.parallel.split import share


class Experts(Product):
    """The routed experts, then the shared one, cut to their width and padded with zeros: one launch for each format.

    A rank has the routed experts `held`, and the shared one.
    """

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
        self.scope, self.count, self.shared_width, self.gate = scope, routed, shared_width, gate
        self.group, self.held = Group(), range(routed)
        self.shared = -(-shared_width // width)
        self.hidden, self.width, self.dtype = hidden, width, dtype
        self.allocate({}, META)

    @property
    def routed(self) -> int:
        return len(self.held)

    def shard(self, group: Group) -> None:
        if group.size > self.count:
            raise ValueError(f"ep is {group.size}, and this model has only {self.count} routed experts")
        self.group, self.held = group, share(self.count, group.size, group.index)

    def allocate(self, storages: Storages, device: torch.device) -> None:
        if not self.group.alone:
            self._seats = Seats.of(self.group, self.count, self.shared, device)
        scopes = [*(f"{self.name}.{i}" for i in self.held), *[f"{self.scope}.shared_experts"] * self.shared]

        def stacks(names: tuple[str, ...], height: int, depth: int) -> list[Weight]:
            def storage(scope: str) -> Storage:
                first, *others = {storages.get(f"{scope}.{name}_proj.weight") for name in names}
                if others:
                    raise ValueError(f"gate_proj and up_proj of {scope} must be stored in one format")
                return first

            counts = [(each, len(list(members))) for each, members in groupby(scopes, storage)]
            return [new_weight(each, [n], [height] * len(names), depth, self.dtype, device) for each, n in counts]

        self.gate_up = stacks(("gate", "up"), self.width, self.hidden)
        self.down = stacks(("down",), self.hidden, self.width)
        for last in self.gate_up[-1], self.down[-1]:
            if isinstance(last, Tensor):
                last[len(last) - self.shared :] = 0
        self.rounding = first_rounding(self.gate_up)
        self.hold(*self.gate_up, *self.down)

    def slots(self, packing: Packing) -> dict[str, Slot]:
        gate_ups, downs = ([x[i] for x in stacks for i in range(len(x))] for stacks in (self.gate_up, self.down))
        matrices = [(*projections(x, [self.width] * 2), y) for x, y in zip(gate_ups, downs, strict=True)]
        if packing.experts:
            slots = {
                f"{self.name}.{name}_proj": Slot.some(stacks[0][: self.routed], self.held, self.count)
                for name, stacks in [("gate_up", self.gate_up), ("down", self.down)]
            }
        else:
            slots = {
                f"{self.name}.{expert}.{name}_proj.weight": Slot.whole(view)
                for expert, views in zip(self.held, matrices, strict=False)
                for name, view in zip(("gate", "up", "down"), views, strict=True)
            }
        shared = self._shared(packing, matrices[self.routed :]) if self.shared else {}
        return slots | {f"{self.scope}.shared_experts.{name}.weight": slot for name, slot in shared.items()}

    def _shared(self, packing: Packing, pieces: list[tuple[Weight, ...]]) -> dict[str, Slot]:
        hidden, width, total = self.hidden, self.width, self.shared_width

        def parts(which: int, offset: int = 0) -> list[tuple[Weight, tuple[slice, slice]]]:
            cuts = [slice(offset + at, offset + min(at + width, total)) for at in range(0, total, width)]
            return [
                (piece[which], (slice(None), cut) if which == 2 else (cut, slice(None)))
                for piece, cut in zip(pieces, cuts, strict=True)
            ]

        down = Slot((hidden, total), parts(2))
        if packing.gate_up:
            return {"gate_up_proj": Slot((2 * total, hidden), parts(0) + parts(1, total)), "down_proj": down}
        return {
            "gate_proj": Slot((total, hidden), parts(0)),
            "up_proj": Slot((total, hidden), parts(1)),
            "down_proj": down,
        }

    def targets(self) -> dict[str, Target]:
        hidden, width = self.hidden, self.width
        owners: list[tuple[Kind, str, tuple[int, ...], int]] = [
            ("experts", f"{self.name}.{EVERY_EXPERT}", (self.count,), width),
            ("shared_experts", f"{self.scope}.shared_experts", (), self.shared_width),
        ]
        return {
            f"{scope}.{name}_proj": Target(
                kind, (*stack, *((hidden, inner) if name == "down" else (inner, hidden))), self.held if stack else None
            )
            for kind, scope, stack, inner in owners
            for name in ("gate", "up", "down")
            if inner
        }

    def arrange(self, trained: Trained) -> Arranged:
        arranged = {}
        for key, names, height in [("gate_up", ("gate", "up"), self.width), ("down", ("down",), self.hidden)]:
            heights = [height] * len(names)
            routed = side_by_side([trained.pairs.get(f"{self.name}.{EVERY_EXPERT}.{x}_proj") for x in names], heights)
            shared = side_by_side([self._pieces(trained, name) for name in names], heights)
            if stacks := [each for each in (routed, shared) if each]:
                rank, spare = max(a.shape[1] for a, _ in stacks), 0 if shared else self.shared
                a = torch.cat([padded(a, 0, 0, 0, rank - a.shape[1], 0, spare) for a, _ in stacks])
                b = torch.cat([padded(b, 0, rank - b.shape[2], 0, 0, 0, spare) for _, b in stacks])
                arranged[f"{self.name}.{key}"] = Factors.padded(a, b, 0 if routed else self.routed)
        return arranged

    def _pieces(self, trained: Trained, name: str) -> Pair | None:
        """A pair of the shared expert, cut as its weights are."""
        pair = trained.pairs.get(f"{self.scope}.shared_experts.{name}_proj")
        if pair is None:
            return None
        whole, inner = (pair.b, pair.a.T) if name == "down" else pair
        cut = padded(inner, 0, 0, 0, -len(inner) % self.width).unflatten(0, (self.shared, -1))
        copies = whole[None] if self.shared == 1 else repeat(whole, self.shared)
        return Pair(cut.mT, copies) if name == "down" else Pair(copies, cut)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, batch: Batch, rounded: ops.Rounded | None) -> Tensor:
        versions, route = batch.versions, None
        if not self.group.alone:
            route = Dispatch(self.group, ids, self._seats, versions.slots, versions.spans, batch.room)
            versions = replace(versions, slots=route.slots, spans=route.spans)
        lora = versions.lora(f"{self.name}.gate_up"), versions.lora(f"{self.name}.down")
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
            rounded=rounded,
            route=route,
        )
