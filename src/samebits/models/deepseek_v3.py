"""DeepSeek-V3 and Kimi-K2, and with the lightning indexer DeepSeek-V3.2 and GLM-5."""

import math
from typing import Any

import torch

from samebits import ops
from samebits.layers.basic import Norm
from samebits.layers.experts import Experts
from samebits.layers.latent import LatentAttention, LatentSpec, Lightning, Scale
from samebits.layers.mlp import MLP, MoE, Router
from samebits.layers.weights import Packing
from samebits.models.config import Config, expect, positive, read_config
from samebits.models.family import Family, Spelling, decoder
from samebits.models.model import Model
from samebits.numerics import Numerics

INDEXED = ("deepseek_v32", "glm_moe_dsa")


def configure(options: dict[str, Any]) -> Config:
    text = options.get("text_config", options)
    kind = text["model_type"] if text.get("model_type") in INDEXED else "deepseek_v3"
    expect(text, hidden_act=("silu",), scoring_func=("sigmoid",), topk_method=("noaux_tc",), moe_layer_freq=(1,))
    expect(text, attention_bias=(False,), mlp_bias=(False,), sliding_window=())
    # `head_dim` means something else in each release, and some versions of transformers let it replace the RoPE width.
    apart = ("head_dim", "qk_head_dim", "layer_types", "rope_interleave")
    config = read_config(kind, {key: value for key, value in text.items() if key not in apart})
    if config.q_lora_rank is None:
        raise ValueError("MLA without q_lora_rank is not supported")
    positive(config, "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    positive(config, "moe_intermediate_size")
    expect(text, qk_head_dim=(config.qk_nope_head_dim + config.qk_rope_head_dim,))
    expect(config.rope_parameters, partial_rotary_factor=(1,))
    layers = range(config.num_hidden_layers)
    config.rope_interleave = text.get("rope_interleave") is not False
    config.dense_layers = [layer < (config.first_k_dense_replace or 0) for layer in layers]
    if text.get("mlp_layer_types"):
        config.dense_layers = [each == "dense" for each in text["mlp_layer_types"]]
    config.indexed_layers = [False] * len(layers)
    if kind in INDEXED:
        positive(config, "index_n_heads", "index_head_dim", "index_topk")
        config.indexed_layers = _indexed_layers(text, layers)
        given = text.get("indexer_rope_interleave")
        config.indexer_rope_interleave = kind == "glm_moe_dsa" if given is None else given
    if {len(config.dense_layers), len(config.indexed_layers)} != {len(layers)}:
        raise ValueError(f"mlp_layer_types and indexer_types must have an entry for each of the {len(layers)} layers")
    return config


def _indexed_layers(options: dict[str, Any], layers: range) -> list[bool]:
    """IndexShare: which layers have an indexer of their own."""
    period, offset = max(options.get("index_topk_freq") or 1, 1), options.get("index_skip_topk_offset", 2)
    by_rule = ["full" if max(layer - offset + 1, 0) % period == 0 else "shared" for layer in layers]
    kinds = options.get("indexer_types") or options.get("index_topk_pattern") or by_rule
    for kind in kinds:
        expect({"indexer_types": kind}, indexer_types=("full", "shared", "F", "S"))
    if kinds[0] not in ("full", "F"):
        raise ValueError("the first layer must have an indexer of its own")
    return [kind in ("full", "F") for kind in kinds]


def _softmax_scale(config: Config) -> float:
    """YaRN sharpens the whole logit here, not only its rotated part."""
    rope, gain = config.rope_parameters, 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        gain += 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])
    return gain**2 * (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5


def build(config: Config, dtype: torch.dtype, numerics: Numerics) -> Model:
    hidden, v32 = config.hidden_size, config.model_type == "deepseek_v32"
    scale: Scale = "power of 2" if v32 else "fp32"
    packed = ops.Format("e4m3", math.gcd(128, config.kv_lora_rank), scale, plain=config.qk_rope_head_dim)

    def norm(name: str) -> Norm:
        return Norm(name, hidden, config.rms_norm_eps)

    def attention(layer: int, scope: str) -> LatentAttention:
        index = None
        if config.indexed_layers[layer]:
            sizes = config.index_n_heads, config.index_head_dim, config.index_topk
            index = Lightning.rounded(*sizes, numerics, scale, hadamard=v32, pairs=config.indexer_rope_interleave)
        spec = LatentSpec(
            hidden,
            config.num_attention_heads,
            config.q_lora_rank,
            config.kv_lora_rank,
            config.qk_nope_head_dim,
            config.qk_rope_head_dim,
            config.v_head_dim,
            eps=numerics.latent_eps or config.rms_norm_eps,
            scale=_softmax_scale(config),
            pairs=config.rope_interleave,
            format=packed if numerics.kv else None,
            index=index,
        )
        return LatentAttention(scope, spec, dtype)

    def mlp(layer: int, scope: str) -> MLP | MoE:
        if config.dense_layers[layer]:
            return MLP(scope, hidden, config.intermediate_size, ops.Gate(), dtype)
        routed, width, shared = config.n_routed_experts, config.moe_intermediate_size, config.n_shared_experts or 0
        weighting = bool(config.norm_topk_prob), config.routed_scaling_factor, shared
        routing = ops.Routing(
            config.num_experts_per_tok, "sigmoid", *weighting, config.n_group or 1, config.topk_group or 1
        )
        experts = Experts(scope, hidden, width, routed, shared * width, ops.Gate(), dtype)
        return MoE(Router(scope, hidden, routed, routing, torch.float32, bias=True), experts)

    return decoder(config, dtype, norm, attention, mlp)


def skipped(config: Config) -> str:
    """The draft layers follow the model's own. Kimi-K2.5 also has a vision tower."""
    count = getattr(config, "num_nextn_predict_layers", None) or 0
    drafts = range(config.num_hidden_layers, config.num_hidden_layers + count)
    layers = "".join(rf"|.*layers\.{layer}\..*" for layer in drafts)
    return rf"(vision_tower|mm_projector)\..*|.*\.rotary_emb\.inv_freq{layers}"


SPELLINGS = [Spelling(), Spelling([("^", "language_model.")]), Spelling(packing=Packing(experts=True))]
FP8 = Numerics(kv="fp8", index="fp8")

FAMILIES = (
    Family(
        ["deepseek_v3", "kimi_k2", "kimi_k25"],
        ["DeepseekV3ForCausalLM", "KimiK25ForConditionalGeneration"],
        configure,
        build,
        SPELLINGS,
        skipped,
    ),
    Family(["deepseek_v32"], ["DeepseekV32ForCausalLM"], configure, build, SPELLINGS, skipped, FP8),
    Family(["glm_moe_dsa"], ["GlmMoeDsaForCausalLM"], configure, build, SPELLINGS, skipped, FP8),
)
