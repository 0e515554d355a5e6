"""MiniMax-M3's text model: block-sparse attention behind an indexer, and sigmoid-routed experts."""

from typing import Any

import torch

from samebits import ops
from samebits.layers.attention import Attention, AttentionSpec, Index
from samebits.layers.basic import Norm
from samebits.layers.experts import Experts
from samebits.layers.mlp import MLP, MoE, Router
from samebits.layers.weights import Packing
from samebits.models.config import Config, expect, positive, read_config, rope_table
from samebits.models.family import Family, Spelling, decoder
from samebits.models.model import Model
from samebits.numerics import Numerics

SPARSE = ("minimax_m3_sparse", "indexed_attention")  # transformers renamed the layer type


def configure(options: dict[str, Any]) -> Config:
    text = options.get("text_config", options)
    # A re-saved config says silu, though the activation is still SwiGLU-OAI.
    expect(text, hidden_act=("swigluoai", "silu"), scoring_func=("sigmoid",), use_routing_bias=(True,))
    expect(text, use_gemma_norm=(True,), use_qk_norm=(True,), qk_norm_type=("per_head",), n_shared_experts=(1,))
    expect(text, attention_bias=(False,), mlp_bias=(False,), sliding_window=(), norm_topk_prob=(True,), n_group=(1,))
    sparse = text.get("sparse_attention_config") or {}
    expect(sparse, use_sparse_attention=(True,), sparse_score_type=("max",), sparse_init_block=(0,))
    expect(sparse, sparse_disable_index_value=(sparse.get("sparse_attention_freq"),))
    expect({**text, **sparse}, index_topk_freq=(1,))

    config = read_config("minimax_m3_vl_text", {key: value for key, value in text.items() if key != "layer_types"})
    config.layer_types = text.get("layer_types") or config.layer_types
    config.tie_word_embeddings = config.tie_word_embeddings or bool(options.get("tie_word_embeddings"))
    if sparse:
        # transformers ignores rotary_dim, so it means nothing in the configs that transformers writes.
        expect(text, rotary_dim=(2 * len(rope_table(config).frequencies),))
    for key, kinds in [("layer_types", ("full_attention", *SPARSE)), ("mlp_layer_types", ("dense", "sparse"))]:
        if len(getattr(config, key)) != config.num_hidden_layers:
            raise ValueError(f"{key} must have an entry for each of the {config.num_hidden_layers} layers")
        for kind in getattr(config, key):
            expect({key: kind}, **{key: kinds})
    if set(config.layer_types) & set(SPARSE):
        positive(config, "index_head_dim", "index_block_size", "index_topk_blocks")
        expect(vars(config), index_n_heads=(config.num_key_value_heads,))
    return config


def build(config: Config, dtype: torch.dtype, numerics: Numerics) -> Model:
    hidden, gate = config.hidden_size, ops.Gate(config.swiglu_alpha, config.swiglu_limit, shift=1.0)
    sizes = config.index_head_dim, config.index_block_size, config.index_topk_blocks, config.index_local_blocks
    index = Index(*sizes, ops.Format("e4m3") if numerics.index else None)  # normed heads need no scale
    if numerics.index == "mxfp4":
        raise ValueError("MiniMax-M3's index operands can be fp8, but not mxfp4")

    def norm(name: str, width: int = hidden) -> Norm:
        return Norm(name, width, config.rms_norm_eps, offset=1.0)

    def attention(layer: int, scope: str) -> Attention:
        heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        sparse = index if config.layer_types[layer] in SPARSE else None
        return Attention(
            scope, AttentionSpec(hidden, *heads, head_norm=norm, index=sparse, fp8=bool(numerics.kv)), dtype
        )

    def mlp(layer: int, scope: str) -> MLP | MoE:
        if config.mlp_layer_types[layer] == "dense":
            return MLP(scope, hidden, config.dense_intermediate_size, gate, dtype)
        routed = config.num_local_experts
        experts = Experts(scope, hidden, config.intermediate_size, routed, config.shared_intermediate_size, gate, dtype)
        routing = ops.Routing(config.num_experts_per_tok, "sigmoid", True, config.routed_scaling_factor, experts.shared)
        return MoE(Router(scope, hidden, routed, routing, torch.float32, bias=True), experts)

    return decoder(config, dtype, norm, attention, mlp)


PUBLISHED = [
    (r"^", "language_model."),
    (r"indexer\.", "index_"),
    (r"mlp\.(gate\.|experts|shared)", r"block_sparse_moe.\1"),
    (r"gate\.e_score", "e_score"),
    (r"(experts\.\d+)\.gate_proj", r"\1.w1"),
    (r"(experts\.\d+)\.down_proj", r"\1.w2"),
    (r"(experts\.\d+)\.up_proj", r"\1.w3"),
]
IN_MEMORY = Packing(experts=True, gate_up=True)

FAMILY = Family(
    ["minimax_m3_vl", "minimax_m3_vl_text"],
    ["MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3SparseForCausalLM", "MiniMaxM3VLForCausalLM"],
    configure,
    build,
    spellings=[
        Spelling(PUBLISHED),
        Spelling([*PUBLISHED, (r"\.mlp\.", ".block_sparse_moe.")]),  # dense layers as transformers 5.17 saves them
        Spelling([(r"^model\.", "model.language_model.")], IN_MEMORY),
        Spelling(packing=IN_MEMORY),
    ],
    skipped=lambda config: r"(model\.)?(vision_tower|multi_modal_projector|patch_merge_mlp)\..*|(.*\.)?mtp\..*",
)
