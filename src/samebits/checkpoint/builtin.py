"""Models with seeded random weights, which need no download.

A *tiny* model has every feature of its family. A *slice* has the real widths, with few layers and experts.
Those with a `quantization_config` have the formats of the family's published checkpoint.
"""

from pathlib import Path
from typing import Any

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
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
_MLA = {
    **{key: value for key, value in _TINY.items() if key != "head_dim"},
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
}
# With few heads, many scores are exactly 0, and transformers breaks ties in no defined order.
_LIGHTNING = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 24}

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
    "tiny-v3": {**_MLA, "model_type": "deepseek_v3"},
    "tiny-v32": {**_MLA, **_LIGHTNING, "model_type": "deepseek_v32"},
    "tiny-glm": {
        **_MLA,
        **_LIGHTNING,
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 3,
        "indexer_types": ["full", "full", "shared"],
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
    },
    "tiny-v4": {
        **{key: value for key, value in _TINY.items() if key != "intermediate_size"},
        **_LIGHTNING,
        "model_type": "deepseek_v4",
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 48,
        "o_groups": 2,
        "o_lora_rank": 24,
        "sliding_window": 24,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "swiglu_limit": 2.0,
        "rope_parameters": _YARN,
    },
    "slice-v4": {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 4,
        "n_routed_experts": 32,
        "compress_ratios": [4, 128, 4, 128],
        "num_hash_layers": 0,
    },
    "slice-glm": {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 4,
        "n_routed_experts": 32,
        "first_k_dense_replace": 1,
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

_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_V4_FORMATS = {"quantization_config": {**_FP8, "scale_fmt": "ue8m0"}, "expert_dtype": "fp4"}
# The FP8 tensor cores take inputs in groups of 128.
_WIDE = {"hidden_size": 128, "q_lora_rank": 128, "moe_intermediate_size": 128, "n_routed_experts": 4}

BUILTIN |= {
    "tiny-v4-fp4": {
        **BUILTIN["tiny-v4"],
        **_WIDE,
        **_V4_FORMATS,
        "num_hidden_layers": 2,
        "compress_ratios": [128, 4],
        "o_lora_rank": 64,
    },
    "tiny-glm-fp8": {
        **BUILTIN["tiny-glm"],
        **_WIDE,
        "quantization_config": _FP8,
        "num_hidden_layers": 2,
        "indexer_types": ["full", "shared"],
        "intermediate_size": 256,
        "v_head_dim": 32,
    },
    "tiny-m3-mxfp8": {
        **BUILTIN["tiny-m3"],
        **dict.fromkeys(["hidden_size", "intermediate_size", "shared_intermediate_size"], 128),
        "quantization_config": {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
        "num_hidden_layers": 2,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1]},
        "moe_layer_freq": [0, 1],
        "num_attention_heads": 8,
        "num_local_experts": 4,
        "dense_intermediate_size": 256,
    },
    "slice-v4-flash": {
        **_V4_FORMATS,
        "model_type": "deepseek_v4",
        "num_hidden_layers": 4,
        "n_routed_experts": 256,
        "compress_ratios": [0, 0, 4, 128],
        "num_hash_layers": 3,
        "rope_theta": 10000,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    },
}


def is_builtin(source: str | Path) -> bool:
    return str(source) in BUILTIN and not (Path(source) / "config.json").exists()
