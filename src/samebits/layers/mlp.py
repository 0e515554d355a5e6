"""The gated MLP, and the mixture of them."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from samebits import ops
from samebits.layers.basic import Linear
from samebits.layers.weights import Op, Packing, Slot, frozen
from samebits.ops import limits


class MLP(nn.Module):
    def __init__(
        self, scope: str, hidden: int, width: int, gate: ops.Gate, dtype: torch.dtype, bias: bool = False
    ) -> None:
        super().__init__()
        self.gate_up = Linear(scope, hidden, {"gate_proj": width, "up_proj": width}, dtype, bias, gate)
        self.down = Linear(scope, width, {"down_proj": hidden}, dtype, bias)

    def forward(self, x: Tensor, token_ids: Tensor) -> Tensor:
        return self.down(self.gate_up(x))


class Router(Op):
    """With `hashed_tokens`, a table gives each of that many token ids its experts, and the scores only weigh them."""

    def __init__(
        self,
        scope: str,
        hidden: int,
        experts: int,
        routing: ops.Routing,
        dtype: torch.dtype,
        bias: bool,
        hashed_tokens: int = 0,
    ) -> None:
        super().__init__(f"{scope}.gate")
        routing.check(experts)
        self.routing = routing
        self.weight = frozen(experts, hidden, dtype=dtype)
        self.e_score_correction_bias = frozen(experts, dtype=torch.float32) if bias else None
        self.tid2eid = frozen(hashed_tokens, routing.top_k, dtype=torch.int32) if hashed_tokens else None

    def check_gpu(self) -> None:
        limits.check_row(self.weight.shape[1])

    def slots(self, packing: Packing) -> dict[str, Slot]:
        slots = super().slots(packing)
        if self.tid2eid is not None:
            slots[f"{self.name}.tid2eid"] = replace(Slot.whole(self.tid2eid), below=len(self.weight))
        return slots

    def forward(self, x: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        given = None if self.tid2eid is None else self.tid2eid.index_select(0, token_ids)
        return ops.route(x, self.weight, self.e_score_correction_bias, self.routing, given)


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

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return ops.experts(x, ids, weights, self.gate_up, self.down, self.gate, weigh_first=self.weigh_first)


class MoE(nn.Module):
    def __init__(self, router: Router, experts: Experts) -> None:
        super().__init__()
        self.router, self.experts = router, experts

    def forward(self, x: Tensor, token_ids: Tensor) -> Tensor:
        return self.experts(x, *self.router(x, token_ids))
