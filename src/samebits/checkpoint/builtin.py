"""Models with seeded random weights, which need no download.

A *tiny* model has every feature of its family. A *slice* has the real widths, with few layers and experts.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

_TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_M3 = {
    "model_type": "minimax_m3_vl_text",
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
}

BUILTIN: dict[str, dict[str, Any]] = {
    "tiny-llama": {**_TINY, "model_type": "llama", "tie_word_embeddings": True},
    "tiny-qwen2": {
        **_TINY,
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 1,
    },
    "tiny-qwen3": {**_TINY, "model_type": "qwen3"},
    "tiny-qwen3-moe": {
        **_TINY,
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "tiny-m3": {
        **_TINY,
        **_M3,
        "num_hidden_layers": 3,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1, 1]},
        "moe_layer_freq": [0, 1, 1],
        "rotary_dim": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "shared_intermediate_size": 32,
        "dense_intermediate_size": 96,
        "swiglu_limit": 2.0,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 16,
        "index_topk_blocks": 3,
    },
    "slice-qwen3": {
        "model_type": "qwen3",
        "num_hidden_layers": 4,
        "num_key_value_heads": 8,
        "intermediate_size": 12288,
    },
    "slice-m3": {
        **_M3,
        "num_hidden_layers": 4,
        "num_local_experts": 32,
        "sparse_attention_config": {"sparse_attention_freq": [1, 1, 1, 1]},
    },
}


def random_tensor(model: str, name: str, shape: tuple[int, ...], norm_offset: float, device: torch.device) -> Tensor:
    """The tensor `name` of a built-in model, in bf16. A slice is drawn on its device, as a CPU would take minutes."""
    generator = torch.Generator("cpu" if model.startswith("tiny") else device).manual_seed(zlib.crc32(name.encode()))
    values = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
    if "norm" in name:
        return values.normal_(1 - norm_offset, 0.2, generator=generator)
    return values.normal_(0, shape[-1] ** -0.5 if len(shape) > 1 else 0.02, generator=generator)
