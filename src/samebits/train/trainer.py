"""`samebits.Trainer`."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from samebits.checkpoint.adapters import write_adapter
from samebits.checkpoint.peft import by_expert
from samebits.models import Model
from samebits.models.adapter import Part, part_of
from samebits.models.checks import batch_tokens, check_amount
from samebits.models.holding import answered_for, collected
from samebits.models.model import DEFAULT
from samebits.train import losses
from samebits.train.example import Example
from samebits.train.lora import LoRA
from samebits.train.losses import IndexerLoss
from samebits.train.optimizer import AdamW, squares
from samebits.train.pending import Normalize, Pending, Result
from samebits.train.state import State, starting_adapter

P = ParamSpec("P")
R = TypeVar("R")
_LARGEST = 1e19  # a gradient's square must fit in fp32
_KEPT_BYTES, _KEPT_WIDTHS = 2 << 30, 32  # of activations, and how many times the hidden size a layer keeps for a row


class Step(NamedTuple):
    loss: float  # NaN if the gradients came from `model.logprobs` alone
    grad_norm: float  # before clipping
    lr: float
    indexer_loss: float | None
    version: int  # that new requests sample from


def _in_turn(method: Callable[Concatenate["Trainer", P], R]) -> Callable[Concatenate["Trainer", P], R]:
    @functools.wraps(method)
    def call(trainer: "Trainer", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with trainer.model.mesh.turn(), torch.inference_mode(False):
            return method(trainer, *args, **kwargs)

    return call


class Trainer:
    """Trains the model's adapter `name` with AdamW. How examples are ordered and batched changes no bit.

    `lr` is a number, or a function of the number of steps taken, such as a `Schedule`. `max_grad_norm=None` turns
    clipping off. A step's loss is the sum of weight times token loss, over the count of non-zero weights, or with
    `normalize="sum"` over 1. `micro_batch_tokens` bounds the rows in flight (8,192 on a GPU, 1,024 on CPU).
    `recompute` keeps only each layer's input between the forward and the backward pass. By default it is on, except
    on a single CPU rank where a micro-batch's activations would take under about 2 GiB.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: Model,
        lora: LoRA | None = None,
        *,
        lr: float | Callable[[int], float] = 1e-4,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        normalize: Normalize = "mean",
        micro_batch_tokens: int | None = None,
        recompute: bool | None = None,
        indexer_loss: IndexerLoss | None = None,
        name: str = DEFAULT,
    ) -> None:
        if model.dtype == torch.float16:
            raise ValueError("float16 has too little range for gradients; load the model with dtype='bfloat16'")
        if model.mesh.tensor.size > 1:
            raise ValueError("tp cuts a gradient's sum, so it is for generation only; train with cp, ep and pp")
        for what, value, kind in [("lora", lora, LoRA), ("indexer_loss", indexer_loss, IndexerLoss)]:
            if value is not None and not isinstance(value, kind):
                raise ValueError(f"{what} must be a samebits.{kind.__name__}, not {value!r}")
        if indexer_loss and not model.whole.own_weights():
            raise ValueError("indexer_loss was given, but this model has no indexer")
        self.model, self.name, self.indexer_loss, self.recompute = model, name, indexer_loss, recompute
        self.lr = lr if callable(lr) else check_amount(lr, "lr")
        self.max_grad_norm = None if max_grad_norm is None else check_amount(max_grad_norm, "max_grad_norm", zero=False)
        self.normalize, self.optimizer = _check_normalize(normalize), AdamW(betas, eps, weight_decay)
        self.micro_batch_tokens = batch_tokens(micro_batch_tokens, model.device, "micro_batch_tokens")
        self._pending: Pending | None = None
        with model.mesh.turn():
            settings = lora, self.optimizer, self.max_grad_norm, indexer_loss, name
            model.mesh.check_same(lambda: settings, "LoRA and settings for a Trainer")
            self.adapter = starting_adapter(model, name, lora, indexer_loss is not None)
            self._state = State(model, self.adapter)
            model.attach(name, self.adapter)

    @property
    def steps(self) -> int:
        return self._state.steps

    @_in_turn
    def weights(self) -> dict[str, Tensor]:
        """A copy of the fp32 weights on the CPU, by their names in PEFT."""
        return by_expert(collected(self.model, self.adapter.weights))

    @_in_turn
    def forward_backward(
        self,
        examples: Iterable[Example],
        loss: str | losses.Function = "cross_entropy",
        *,
        normalize: Normalize | None = None,
    ) -> Result:
        """Add these examples' gradients to the step's. If this raises, the step's are as they were.

        `loss` is `cross_entropy`, `importance_sampling`, `ppo` or `grpo`; a `PolicyLoss`; or a function that takes
        `(logprobs, example)` and returns a loss for each token.
        """
        self._check_attached()
        self._state.check_whole()
        if isinstance(examples, Example):
            raise ValueError("forward_backward takes a list of examples: wrap a single one in a list")
        settings = self.model.publish(self.adapter), _check_normalize(normalize or self.normalize), self.indexer_loss
        pending = self._pending or Pending(self.model, self.adapter, *settings)
        pending.check(*settings)
        size = batch_tokens(self.micro_batch_tokens, self.model.device, "micro_batch_tokens")
        examples = list(examples)
        recompute = not _fit(self.model, examples, size) if self.recompute is None else self.recompute
        result = pending.add(examples, losses.named(loss), size, recompute)
        self._pending = pending if result.logprobs else self._pending
        return result

    @_in_turn
    def gradients(self) -> dict[str, Tensor]:
        """The step's gradients so far, by name: fp32, on the CPU, normalised and not clipped."""
        return by_expert(collected(self.model, self.own_gradients()))

    @_in_turn
    def own_gradients(self) -> dict[str, Tensor]:
        """The same for `adapter.weights`, which are this rank's, on their device. Routed experts are stacked."""
        return self._named(self._gradients())

    def _named(self, flat: Mapping[Part, Tensor]) -> dict[str, Tensor]:
        return {name: x for part in flat for name, x in self.adapter.views(part, flat[part]).items()}

    def _gradients(self) -> dict[Part, Tensor]:
        """A `.grad`, which `model.logprobs(...).backward()` leaves, is added as it is."""
        found, weights = self._pending.gradients() if self._pending else {}, self.adapter.weights
        own = {part_of(name) for name, weight in weights.items() if name in found or weight.grad is not None}
        parts = set[Part]().union(*self.model.mesh.host.objects(own))
        flat = {part: torch.zeros_like(x) for part, x in self.adapter.flat.items() if part in parts}
        views = self._named(flat)
        for source in found, {name: weight.grad for name, weight in weights.items() if weight.grad is not None}:
            if source:
                torch._foreach_add_([views[name] for name in source], list(source.values()))
        return flat

    def zero_grad(self) -> None:
        """Drop the step's gradients."""
        self._pending = None
        self.adapter.zero_grad()

    @_in_turn
    def step(self, lr: float | None = None) -> Step:
        """Update the weights, and publish them as a new version.

        If the loss or a gradient is not finite, this raises `FloatingPointError`, drops the step's gradients and
        leaves the weights and the optimizer as they were.
        """
        self._check_attached()
        self._state.check_whole()
        rate = check_amount(lr if lr is not None else self.lr(self.steps) if callable(self.lr) else self.lr, "lr")
        self.model.mesh.check_same(lambda: (rate, self.optimizer, self.max_grad_norm), "learning rate and optimizer")
        gradients = self._gradients()
        if not gradients:
            raise RuntimeError("there are no gradients to step with; call forward_backward first")
        loss, indexer_loss = self._pending.losses() if self._pending else (math.nan, None)
        named, ranks = answered_for(self.model, self._named(gradients)), self.model.mesh.host
        length = math.sqrt(math.fsum(chain(*ranks.objects(squares(named)))))
        gain = min(1.0, self.max_grad_norm / length) if self.max_grad_norm and length else 1.0
        finite = length * gain < _LARGEST and (self._pending is None or math.isfinite(loss))
        self.zero_grad()
        if not finite:
            broken = [name for name, each in named.items() if not each.isfinite().all()]
            where = next((f", as in {name}" for name in chain(*ranks.objects(broken[:1]))), "")
            raise FloatingPointError(
                f"the step is refused, as it is not finite: loss {loss}, gradient norm {length}{where}. "
                "The weights and the optimizer are as they were"
            )
        with self.adapter.lock:
            self._state.update(gradients, self.optimizer, rate, gain)
            return Step(loss, length, rate, indexer_loss, self.model.publish(self.adapter).number)

    @_in_turn
    def save(self, folder: str | Path, *, overwrite: bool = False, notes: Mapping[str, Any] | None = None) -> None:
        """Write the adapter in PEFT's format, and the optimizer's state. `notes`, for JSON, come back from `load`.

        A folder that holds a save which this trainer neither saved nor loaded needs `overwrite`.
        """
        self._state.save(Path(folder).expanduser(), self.optimizer, overwrite, dict(notes or {}))

    @_in_turn
    def save_adapter(self, folder: str | Path) -> None:
        """Write the adapter alone, in place of any that is there."""
        self._state.check_whole()
        weights, place = collected(self.model, self.adapter.weights, everywhere=False), Path(folder).expanduser()
        self.model.mesh.first(lambda: write_adapter(place, self.model, weights, self.adapter.alphas, {}))

    @_in_turn
    def load(self, folder: str | Path) -> dict[str, Any]:
        """Go on from a save of a trainer with the same LoRA and `Numerics`. The step's gradients are dropped."""
        self._check_attached()
        with self.adapter.lock:
            notes = self._state.load(Path(folder).expanduser(), self.optimizer)
            self.model.publish(self.adapter)
        self.zero_grad()
        return notes

    def _check_attached(self) -> None:
        if self.model.adapters.get(self.name) is not self.adapter:
            raise RuntimeError(f"the model's adapter {self.name!r} is no longer this trainer's; give each its own name")


def _fit(model: Model, examples: list[Example], size: int) -> bool:
    """Whether all of a micro-batch's activations are worth keeping."""
    if model.device.type != "cpu" or not model.mesh.world.alone:
        return False
    lengths = [len(each.token_ids) for each in examples if isinstance(each, Example)]
    rows = max([min(size, sum(lengths)), *lengths])
    return rows * len(model.blocks) * _KEPT_WIDTHS * model.embed.weight[0].nbytes <= _KEPT_BYTES


def _check_normalize(normalize: Normalize) -> Normalize:
    if normalize not in ("mean", "sum"):
        raise ValueError(f"normalize must be 'mean' or 'sum', not {normalize!r}")
    return normalize
