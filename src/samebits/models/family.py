"""What a family's file provides, and the wiring that families share."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samebits.layers.attention import Attention, AttentionSpec
from samebits.layers.basic import Embedding, Norm, Rotary
from samebits.layers.block import Block
from samebits.layers.weights import Packing
from samebits.models.model import Model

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


@dataclass(frozen=True)
class Spelling:
    """One way in which checkpoints name a family's tensors: substitutions, in order, on our names."""

    renames: Sequence[tuple[str, str]] = ()
    packing: Packing = Packing()  # noqa: RUF009

    def __call__(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name


@dataclass(frozen=True)
class Family:
    model_types: Sequence[str]
    architectures: Sequence[str]
    configure: Callable[[dict[str, Any]], Config]  # from config.json
    build: Callable[[Config, torch.dtype], Model]  # on the default device, with unfilled weights
    spellings: Sequence[Spelling] = (Spelling(),)  # the last is how transformers holds the text model in memory
    skipped: str = r".*\.rotary_emb\.inv_freq"  # tensors that are left unread on purpose


def expect(options: Mapping[str, Any], **allowed: Sequence[Any]) -> None:
    """Refuse an option that would change the maths. One that is absent or null is fine."""
    for key, values in allowed.items():
        if options.get(key) is not None and options[key] not in values:
            known = f"; only {' or '.join(map(repr, values))} is" if values else ""
            raise ValueError(f"{key}={options[key]!r} is not supported{known}")


def read_config(model_type: str, options: dict[str, Any]) -> Config:
    """transformers supplies the defaults, and reads older spellings of the RoPE settings."""
    from transformers import CONFIG_MAPPING

    expect(options, **_UNSUPPORTED)
    config = CONFIG_MAPPING[model_type].from_dict({**options, "model_type": model_type})
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings")
    for key in (*sizes, "num_attention_heads", "num_key_value_heads"):
        if getattr(config, key) < 1:
            raise ValueError(f"{key} must be positive")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    return config


def head_width(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rotated_width(config: Config) -> int:
    return int(head_width(config) * (config.rope_parameters.get("partial_rotary_factor") or 1))


def _rotary(config: Config) -> tuple[Rotary, int]:
    """RoPE, and the longest sequence that it is meant for."""
    rope, length = config.rope_parameters, config.max_position_embeddings
    # The other kinds follow a sequence's current length, so decode and scoring would not agree.
    expect(rope, rope_type=("default", "linear", "llama3", "yarn"))
    with torch.device("cpu"):
        if rope["rope_type"] == "default":
            width = rotated_width(config)
            table = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width), 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            table = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    if rope["rope_type"] == "yarn":
        length = max(length, int((rope.get("factor") or 1) * rope["original_max_position_embeddings"]))
    return Rotary(*table), length


def decoder(
    config: Config,
    dtype: torch.dtype,
    norm: Callable[[str, int], Norm],
    attention: Callable[[int], AttentionSpec],
    mlp: Callable[[int, str], nn.Module],
) -> Model:
    """Pre-norm layers between an embedding and a head. `attention` and `mlp` are given the layer's index."""

    def wide_norm(name: str) -> Norm:
        return norm(name, config.hidden_size)

    def block(layer: int) -> Block:
        scope = f"model.layers.{layer}"
        return Block(
            scope, wide_norm, Attention(f"{scope}.self_attn", attention(layer), dtype), mlp(layer, f"{scope}.mlp")
        )

    embed = Embedding("model.embed_tokens", config.vocab_size, config.hidden_size, dtype)
    head = embed if config.tie_word_embeddings else Embedding("lm_head", config.vocab_size, config.hidden_size, dtype)
    rotary, length = _rotary(config)
    return Model(
        embed, rotary, list(map(block, range(config.num_hidden_layers))), wide_norm("model.norm"), head, length
    )
