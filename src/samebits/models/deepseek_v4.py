"""DeepSeek-V4: windows and compressed entries, hyper-connections, and hashed or scored experts."""

import math
from typing import Any

import torch

from samebits import ops
from samebits.layers.basic import Norm
from samebits.layers.compressed import CompressedAttention, CompressedSpec
from samebits.layers.experts import Experts
from samebits.layers.hyper import HyperNorm
from samebits.layers.latent import Lightning
from samebits.layers.mlp import MoE, Router
from samebits.layers.weights import Packing
from samebits.models.config import Config, expect, positive, read_config, rope_table
from samebits.models.family import Family, Spelling, decoder
from samebits.models.model import Model
from samebits.numerics import Numerics

SPARSE, DENSE = "compressed_sparse_attention", "heavily_compressed_attention"
CONNECTIONS = {"input_layernorm": "attn_hc.", "post_attention_layernorm": "ffn_hc.", "norm": "hc_head.hc_"}


def configure(options: dict[str, Any]) -> Config:
    expect(options, hidden_act=("silu",), topk_method=("noaux_tc",), n_shared_experts=(1,), norm_topk_prob=(True,))
    expect(options, attention_bias=(False,), mlp_bias=(False,), num_key_value_heads=(1,), n_group=(1,))
    for ratio in options.get("compress_ratios") or ():
        expect({"compress_ratios": ratio}, compress_ratios=(0, 4, 128))
    config = read_config("deepseek_v4", options)
    positive(config, "head_dim", "qk_rope_head_dim", "q_lora_rank", "o_groups", "o_lora_rank", "sliding_window")
    positive(config, "index_n_heads", "index_head_dim", "index_topk", "hc_mult", "hc_sinkhorn_iters", "swiglu_limit")
    if min(config.compress_rates.get(kind, 0) for kind in (SPARSE, DENSE)) < 1:
        raise ValueError(f"compress_rates must give a positive rate for {SPARSE} and {DENSE}")
    if config.num_attention_heads * config.head_dim % config.o_groups:
        raise ValueError("o_groups must divide the width of all heads")
    return config


def build(config: Config, dtype: torch.dtype, numerics: Numerics) -> Model:
    hidden, rope, rates = config.hidden_size, config.qk_rope_head_dim, config.compress_rates
    packed = ops.Format("e4m3", math.gcd(64, config.head_dim - rope), "e8m0", plain=rope)
    # An entry turns by the position at which its group starts.
    compress = rope_table(config, "compress")
    tables = [rope_table(config, "main"), compress, *(compress._replace(behind=rates[x] - 1) for x in (SPARSE, DENSE))]

    def norm(name: str) -> HyperNorm:
        scope, leaf = name.rsplit(".", 1)
        settings = config.hc_mult, config.hc_eps, config.hc_sinkhorn_iters
        return HyperNorm(
            f"{scope}.{CONNECTIONS[leaf]}", Norm(name, hidden, config.rms_norm_eps), *settings, leaf == "norm"
        )

    def attention(layer: int, scope: str) -> CompressedAttention:
        kind, sizes = config.layer_types[layer], (config.index_n_heads, config.index_head_dim, config.index_topk)
        spec = CompressedSpec(
            hidden,
            config.num_attention_heads,
            config.head_dim,
            rope,
            config.q_lora_rank,
            config.sliding_window,
            config.o_groups,
            config.o_lora_rank,
            config.rms_norm_eps,
            format=packed if numerics.kv else None,
            ratio=rates[kind] if kind in (SPARSE, DENSE) else 0,
            index=Lightning.rounded(*sizes, numerics, "power of 2", hadamard=True) if kind == SPARSE else None,
            token_rope=1 if kind in (SPARSE, DENSE) else 0,
            entry_rope=2 if kind == SPARSE else 3,
        )
        return CompressedAttention(scope, spec, dtype)

    def mlp(layer: int, scope: str) -> MoE:
        routed, width, hashed = (
            config.n_routed_experts,
            config.moe_intermediate_size,
            config.mlp_layer_types[layer] == "hash_moe",
        )
        routing = ops.Routing(config.num_experts_per_tok, config.scoring_func, True, config.routed_scaling_factor, 1)
        return MoE(
            Router(
                scope, hidden, routed, routing, torch.float32, bias=not hashed, hashed_tokens=config.vocab_size * hashed
            ),
            Experts(scope, hidden, width, routed, width, ops.Gate(limit=config.swiglu_limit), dtype, weigh_first=True),
        )

    return decoder(config, dtype, norm, attention, mlp, tables)


IN_LAYERS = [
    (r"compressor\.indexer\.(scorer\.)?(weights_proj|q_b_proj)", r"indexer.\2"),
    (r"compressor\.indexer\.", "indexer.compressor."),
    (r"compressor\.kv_norm", "compressor.norm"),
    (r"compressor\.gate_proj", "compressor.wgate"),
    ("position_bias", "ape"),
    (r"\.(q_a|q_b|kv|o_a|o_b)_proj", r".w\1"),
    ("q_a_norm", "q_norm"),
    ("self_attn.sinks", "attn.attn_sink"),
    ("self_attn", "attn"),
    (r"(attn|ffn)_hc\.", r"hc_\1_"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    (r"\.mlp\.", ".ffn."),
    ("e_score_correction_bias", "bias"),
    ("gate_proj", "w1"),
    ("down_proj", "w2"),
    ("up_proj", "w3"),
    ("lm_head", "head"),
]

FAMILY = Family(
    ["deepseek_v4"],
    ["DeepseekV4ForCausalLM"],
    configure,
    build,
    spellings=[
        Spelling(
            [*IN_LAYERS, (r"^model\.", ""), ("embed_tokens", "embed"), (r"hc_head\.hc_", "hc_head_")], scales="scale"
        ),  # published
        Spelling([*IN_LAYERS, (r"attn\.kv_norm", "attn.norm")]),  # as transformers saves it
        Spelling(packing=Packing(experts=True)),
    ],
    skipped=lambda config: r"(model\.)?mtp\..*",
    official=Numerics(kv="fp8", index="mxfp4"),
    chat="deepseek_v4",
)
