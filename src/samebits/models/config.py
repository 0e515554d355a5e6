"""Reading config.json, and refusing what would change the maths."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samebits.layers.basic import RopeTable

Config = Any  # a transformers config of the text model

# Options of related architectures, with the values under which they change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "rope_interleaved": (False,),
    "rope_interleave": (False,),
    "no_rope_layers": (),
    "alibi": (False,),
    "clip_qkv": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "query_pre_attn_scalar": (),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "attention_output_gate": (False,),
}


def expect(options: Mapping[str, Any], **allowed: Sequence[Any]) -> None:
    """Refuse an option that would change the maths. One that is absent or null is fine."""
    for key, values in allowed.items():
        if options.get(key) is not None and options[key] not in values:
            known = f"; only {' or '.join(map(repr, values))} is" if values else ""
            raise ValueError(f"{key}={options[key]!r} is not supported{known}")


def positive(config: Config, *keys: str) -> None:
    for key in keys:
        if not (value := getattr(config, key)) or value < 0:
            raise ValueError(f"{key} must be positive, not {value!r}")


def read_config(model_type: str, options: dict[str, Any]) -> Config:
    """transformers supplies the defaults, and reads older spellings of the RoPE settings."""
    from transformers import CONFIG_MAPPING

    expect(options, **_UNSUPPORTED)
    config = CONFIG_MAPPING[model_type].from_dict({**options, "model_type": model_type})
    positive(config, "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings")
    positive(config, "num_attention_heads", "num_key_value_heads", "rms_norm_eps")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    return config


def head_width(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_table(config: Config, label: str | None = None) -> RopeTable:
    """`label` picks one of several sets of RoPE parameters."""
    rope, length = config.rope_parameters[label] if label else config.rope_parameters, config.max_position_embeddings
    # The other kinds follow a sequence's current length, so decode and scoring would not agree.
    expect(rope, rope_type=("default", "linear", "llama3", "yarn"))
    width = int(head_width(config) * (rope.get("partial_rotary_factor") or 1))
    if width <= 0 or width % 2 or width > head_width(config) or not rope["rope_theta"] > 0:
        raise ValueError(f"RoPE needs a positive rope_theta and an even share of head_dim, and has {width} channels")
    with torch.device("cpu"):
        if rope["rope_type"] == "default":
            table = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width), 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            table = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=label)
    if rope["rope_type"] == "yarn":
        length = max(length, int((rope.get("factor") or 1) * rope["original_max_position_embeddings"]))
    return RopeTable(*table, length)
