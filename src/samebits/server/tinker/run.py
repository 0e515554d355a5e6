"""One LoRA model of a client, and what its requests do."""

import asyncio
import itertools
import secrets
from collections.abc import Hashable, Sequence
from datetime import UTC, datetime
from typing import Any

from tinker import types
from torch import Tensor

from samebits.models.checks import check_count
from samebits.server.folder import known_as
from samebits.server.tinker import commands, wire
from samebits.server.tinker.checkpoints import SAMPLER, STATE, Checkpoint, Origin, Record, expiry
from samebits.server.tinker.futures import Answer
from samebits.server.tinker.hub import Hub, Session
from samebits.server.tinker.losses import Datum, Loss
from samebits.server.tinker.order import Order
from samebits.server.tinker.shelf import Weights
from samebits.train import LoRA

MAX_RANK, ALPHA = 256, 32.0
Save = types.SaveWeightsRequest | types.SaveWeightsForSamplerRequest


def _kind(request: Any) -> Hashable:
    if not isinstance(request, wire.Batch):
        return id(request)
    return request.loss_fn, request.forward_only, frozenset(wire.config_of(request).items())


class Run:
    """Request 0 makes the model."""

    def __init__(self, hub: Hub, session: Session, name: str) -> None:
        self.name, self.order = name, Order(name, hub.futures, hub.service.unfinished, self._perform, _kind)
        self.origin: Origin | None = None
        self.used = datetime.now(UTC)
        self._hub, self._session, self._call = hub, session, hub.service.backend.call
        self._has_gradients = False

    def close(self) -> None:
        async def drop() -> None:
            self._hub.shelf.drop_all(self._session.id)
            await self._call(commands.drop, self.name)

        self.order.give_up()
        self.order.then(drop)

    async def _perform(self, requests: list[Any]) -> Sequence[Answer]:
        self.used, request = datetime.now(UTC), requests[0]
        if isinstance(request, types.CreateModelRequest | types.LoadWeightsRequest):
            return [await self._start(request)]
        if self.origin is None:
            raise ValueError(f"the model {self.name!r} could not be made")
        if isinstance(request, wire.Batch):
            return await self._forward(requests)
        if isinstance(request, types.OptimStepRequest):
            return [await self._step(request, self.origin)]
        return [request if isinstance(request, Exception) else await self._save(request, self.origin)]

    async def _start(self, request: types.CreateModelRequest | types.LoadWeightsRequest) -> Answer:
        hub = self._hub
        try:
            hub.check_base(request.base_model)
            if request.optimizer_config and request.optimizer_config.type != "adamw":
                raise ValueError(f"the optimizer must be adamw, not {request.optimizer_config.type!r}")
            known = await (self._load(request) if request.type == "load_weights" else self._create(request))
        except Exception:
            self._session.runs.pop(self.name)
            await self._call(commands.drop, self.name)
            raise
        source = hub.service.model.source
        self.origin = Origin(base_model=hub.settings.name, source=source, user_metadata=request.user_metadata, **known)
        return {"type": request.type, "model_id": self.name, "path": getattr(request, "path", None)}

    async def _create(self, request: types.CreateModelRequest) -> dict[str, Any]:
        if (config := request.lora_config) is None:
            raise ValueError("only LoRA models are served: give lora_config")
        if check_count(config.rank, "rank") > MAX_RANK:
            raise ValueError(f"rank must be at most {MAX_RANK}, not {config.rank}")
        targets = ["attention"] * config.train_attn + ["head"] * config.train_unembed
        targets += ["mlp", "shared_experts", "experts"] * config.train_mlp
        seed = secrets.randbits(53) if config.seed is None else config.seed
        await self._call(commands.create, self.name, LoRA(config.rank, ALPHA, targets, seed))
        return {"lora": config.model_copy(update={"seed": seed})}

    async def _load(self, request: types.LoadWeightsRequest) -> dict[str, Any]:
        checkpoint, record = await self._hub.checkpoint(request.path)
        if request.optimizer and checkpoint.kind != STATE:
            raise ValueError(f"{request.path} has no optimizer state; that is in a checkpoint from save_state")
        adam = record.origin.adam
        with known_as(checkpoint.path, checkpoint.folder):
            await self._call(commands.restore, self.name, checkpoint.folder, adam if request.optimizer else None)
        return {"lora": record.origin.lora, "adam": adam}

    async def _forward(self, batches: list[wire.Batch]) -> Sequence[Answer]:
        loss = Loss(batches[0].loss_fn, wire.config_of(batches[0]))
        data = await asyncio.to_thread(wire.read_data, batches, loss)
        if batches[0].forward_only:
            logprobs = await self._call(commands.forward, self.name, data)
        else:
            logprobs = await self._call(commands.forward_backward, self.name, data, loss.function)
            self._has_gradients = True
        return await asyncio.to_thread(_outputs, batches, loss, data, logprobs)

    async def _step(self, request: types.OptimStepRequest, origin: Origin) -> Answer:
        """As in PyTorch, a step without gradients changes nothing."""
        if not isinstance(adam := request.optim_params, types.AdamParams):
            raise ValueError(f"the optimizer is adamw, and these parameters are for {adam.type!r}")
        norm = 0.0
        if self._has_gradients:
            try:
                norm = await self._call(commands.step, self.name, adam)
            except FloatingPointError:
                self._has_gradients = False
                raise
            self._has_gradients, origin.adam = False, adam
        return {"metrics": {"unclipped_grad_l2:mean": norm}}

    async def _save(self, request: Save, origin: Origin) -> Answer:
        state = request.type == "save_weights"
        if request.type == "save_weights_for_sampler" and request.path is None:
            return await self._publish(request)
        if not request.path or getattr(request, "kind", "snapshot") != "snapshot":
            raise ValueError("a checkpoint needs a name, and is a snapshot")
        checkpoint = Checkpoint(self._hub.folder, f"tinker://{self.name}/{STATE if state else SAMPLER}/{request.path}")
        if await asyncio.to_thread(checkpoint.exists) and not getattr(request, "overwrite", False):
            raise ValueError(f"{checkpoint.path} already exists")
        times = {"time": datetime.now(UTC), "expires_at": expiry(request.ttl_seconds)}
        record = Record.model_validate({"origin": origin, "user_metadata": request.user_metadata, **times})
        await self._call(commands.save, self.name, checkpoint.folder, state)
        await asyncio.to_thread(checkpoint.write, record)
        return {"type": request.type, "path": checkpoint.path}

    async def _publish(self, request: types.SaveWeightsForSamplerRequest) -> Answer:
        """A model's inflight samplers share one name, and so all get its latest weights."""
        if (number := request.sampling_session_seq_id) is None:
            raise ValueError("give path or sampling_session_seq_id")
        adapter = f"{self.name}:inflight" if request.kind == "inflight" else self._session.sampler_id(number)
        await self._hub.shelf.freeze(self.name, adapter)
        return {"type": request.type, "sampling_session_id": self._session.add_sampler(number, Weights(adapter))}


def _outputs(batches: list[wire.Batch], loss: Loss, data: list[Datum], logprobs: list[Tensor]) -> list[bytes]:
    """The SDK adds the chunks' metrics. The first has the whole sums, so that the cuts change no bit."""
    metrics = loss.metrics(data, logprobs)
    cuts = itertools.pairwise(itertools.accumulate((len(batch.data) for batch in batches), initial=0))
    return [wire.write_outputs(logprobs[a:b], dict.fromkeys(metrics, 0.0) if a else metrics) for a, b in cuts]
