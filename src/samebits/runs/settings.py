"""What a run is told."""

import hashlib
import json
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from samebits.checkpoint import peft
from samebits.engine import Sampling
from samebits.models import Model
from samebits.models.checks import check_amount, check_count, check_temperature
from samebits.numerics import Numerics
from samebits.train import IndexerLoss, LoRA, PolicyLoss, Schedule

Decay = Literal["constant", "cosine", "linear"]


@dataclass(frozen=True, kw_only=True)
class Grpo:
    reward: str  # module:function, or file.py:function
    group: int = 8
    max_tokens: int = Sampling.max_tokens
    temperature: float = 1.0
    updates: int = 1  # on one step's rollouts
    loss: PolicyLoss = field(default_factory=PolicyLoss)

    def __post_init__(self) -> None:
        if check_count(self.group, "--group") < 2:
            raise ValueError("--group must be at least 2, as a rollout is compared with the others of its prompt")
        check_count(self.max_tokens, "--max-tokens")
        check_count(self.updates, "--updates")
        check_temperature(self.temperature, "--temperature")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """With the model and the rows, these decide every bit of the result."""

    steps: int | None = None  # by default, one pass
    batch: int = 8
    seed: int = 0
    span: int | None = None
    lr: float = 1e-4
    schedule: Decay = "constant"
    warmup: int = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0  # 0 is off
    lora: LoRA | None = None  # by default the adapter's, or else `LoRA(seed=seed)`
    adapter: str | None = None  # that the model is loaded with
    indexer: IndexerLoss | None = None
    grpo: Grpo | None = None

    def __post_init__(self) -> None:
        check_count(self.batch, "--batch")
        self.rates(1 if self.steps is None else check_count(self.steps, "--steps"))
        check_amount(self.weight_decay, "--weight-decay")
        check_amount(self.max_grad_norm, "--max-grad-norm")
        if self.span is not None:
            Numerics(span=self.span)
        if self.lora and "indexer" in self.lora.targets and not self.indexer:
            raise ValueError("--targets indexer needs --indexer-loss, as an indexer learns only from its own loss")
        if self.grpo and self.indexer and self.indexer.warmup:
            raise ValueError("the indexer's warm-up trains nothing else, so it cannot go with --reward")

    def rates(self, steps: int) -> Schedule:
        return Schedule(self.lr, steps, self.warmup, self.schedule)

    def record(self, steps: int) -> dict[str, Any]:
        """What a resumed run must repeat, by the names of the options. The span is in the model's record."""
        own = asdict(self)
        lora, indexer, grpo = (own.pop(name) or {} for name in ("lora", "indexer", "grpo"))
        own |= {name: lora.get(name) for name in ("rank", "alpha")} | {"targets": sorted(lora.get("targets", ()))}
        own["indexer_loss"] = ("warmup" if indexer["warmup"] else "sparse") if indexer else None
        own |= {"indexer_weight": indexer.get("weight"), "reward": None, **grpo.pop("loss", {}), **grpo}
        own["adapter"] = self.adapter and _adapter_record(self.adapter)
        own["reward"] = own["reward"] and _reward_record(own["reward"])
        del own["span"], own["steps"]
        own |= {} if self.schedule == "constant" else {"steps": steps}  # a decay is stretched over them
        return {f"--{name.replace('_', '-')}": value for name, value in own.items()}


@dataclass(frozen=True, kw_only=True)
class Options:
    """None of these changes a bit of the result."""

    resume: bool = False
    overwrite: bool = False
    save_every: int = 100
    evaluation: Path | None = None
    eval_every: int | None = None  # by default, `save_every`
    max_length: int | None = None
    micro_batch_tokens: int | None = None
    keep_rollouts: bool = False

    def __post_init__(self) -> None:
        for name in ("save_every", "eval_every", "max_length", "micro_batch_tokens"):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), f"--{name.replace('_', '-')}")
        if self.resume and self.overwrite:
            raise ValueError("give --resume or --overwrite, not both")
        if self.eval_every and self.evaluation is None:
            raise ValueError("--eval-every needs --eval")


def model_record(model: Model) -> dict[str, Any]:
    """The model is known by a row of each module and not by its name, so its folder may move."""
    own = {}
    for op in model.ops:
        for weight in list(op.parameters(recurse=False))[:1]:
            own[op.name] = weight[(0,) * (weight.ndim - 1)].cpu().contiguous().view(torch.uint8).numpy().tobytes()
    rows = ChainMap(*model.mesh.each(lambda: own))  # the first rank to have a module has its first expert
    state = hashlib.blake2b(b"".join(rows[name] for name in sorted(rows)), digest_size=8)
    return {
        "--device": model.device.type,
        "--dtype": str(model.dtype).removeprefix("torch."),
        **{f"--{name}": getattr(model.numerics, name) for name in ("kv", "index", "activations", "span")},
        "MODEL": f"weights with digest {state.hexdigest()}",
        "MODEL's config": _digest(model.options),
        "MODEL's stop tokens": sorted(model.stop_tokens),
        "MODEL's chat template": _digest(getattr(model.tokenizer, "chat_template", None)),
    }


def _adapter_record(source: str) -> str:
    """A folder is known by its weights, however its path is spelt."""
    if not (weights := Path(source, peft.WEIGHTS).expanduser()).is_file():
        return source
    with weights.open("rb") as file:
        return f"weights with digest {hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"


def _reward_record(name: str) -> str:
    """The function and its module's own name. Its code may change, so that a run can go on once a fault is mended."""
    source, _, function = name.rpartition(":")
    return f"{Path(source).stem if source.endswith('.py') else source.rpartition('.')[2]}:{function}"


def _digest(value: object) -> str:
    return f"one with digest {hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()}"


def check_same(saved: Mapping[str, Any], now: Mapping[str, Any], folder: Path) -> None:
    for name, value in now.items():
        if saved.get(name) != value:
            was, new = ("unset" if each is None else each for each in (saved.get(name), value))
            raise ValueError(f"cannot resume {folder}, as the result would change: {name} was {was}, and is now {new}")
