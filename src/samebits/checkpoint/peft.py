"""PEFT's conventions: the names of an adapter's tensors, and its config."""

import math
import numbers
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from samebits.checkpoint.files import CheckpointError
from samebits.layers.targets import EVERY_EXPERT

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."

# Settings that change what the factors mean. Those that add tensors are refused by their names.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config", "trainable_token_indices"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others may change the base model's weights too


def for_expert(name: str, expert: int) -> str:
    return name.replace(EVERY_EXPERT, str(expert))


def by_expert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With a name for each routed expert."""
    return {
        for_expert(name, expert): matrix
        for name, tensor in tensors.items()
        for expert, matrix in enumerate(tensor if EVERY_EXPERT in name else [tensor])
    }


def check_config(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise CheckpointError(f"{CONFIG}: peft_type is {config.get('peft_type')!r}; only LORA is supported")
    if config.get("target_parameters"):
        raise CheckpointError(
            f"{CONFIG}: LoRA on stacked experts (target_parameters) is not supported; name each expert's"
        )
    if refused := [key for key in _UNSUPPORTED if config.get(key)]:
        raise CheckpointError(f"{CONFIG}: {refused[0]} is not supported")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise CheckpointError(f"{CONFIG}: init_lora_weights={start!r} needs a changed base model; convert it in PEFT")


def alpha_of(config: Mapping[str, Any], module: str, rank: int) -> float:
    """The scale is `alpha / rank`."""
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next(
            (value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), config["lora_alpha"]
        )
    except (re.error, AttributeError, KeyError) as error:
        raise CheckpointError(f"{CONFIG}: lora_alpha is missing or alpha_pattern is not valid: {error}") from error
    if not isinstance(alpha, numbers.Real) or not math.isfinite(alpha):
        raise CheckpointError(f"{CONFIG}: alpha must be a number, not {alpha!r}")
    return float(alpha) * (math.sqrt(rank) if config.get("use_rslora") else 1)


def make_config(
    source: str,
    ranks: Mapping[str, int],
    alphas: Mapping[str, float],
    replaced: Collection[str],
    others: Collection[str],
) -> dict[str, Any]:
    """`ranks` and `alphas` are for the adapted modules, and `others` are the modules that are not adapted."""

    def usual(values: Mapping[str, Any], otherwise: int) -> tuple[Any, dict[str, Any]]:
        common = Counter(values.values()).most_common(1)[0][0] if values else otherwise
        return common, {name: value for name, value in values.items() if value != common}

    (rank, rank_pattern), (alpha, alpha_pattern) = usual(ranks, 1), usual(alphas, 1)
    taken = {ending for name in others for ending in _endings(name)}
    # PEFT finds routed experts, which transformers stacks, only by the shortest ending.
    modules = {next(x for x in _endings(name) if x not in taken or ".experts." in name) for name in ranks}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(modules),
        "modules_to_save": sorted({re.sub(r"(indexer)\..*", r"\1", name) for name in replaced}) or None,
    }


def _endings(name: str) -> list[str]:
    """PEFT matches a module by any of these. The shortest comes first."""
    parts = name.split(".")
    return [".".join(parts[i:]) for i in reversed(range(len(parts)))]
