"""Being right: the distance from transformers."""

import pytest
import torch

import samebits
from samebits.check.oracle import distances, load_oracle, oracle_scores
from tests.helpers import random_prompts
from tests.saved import edit_json, save

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 64}
CASES = {
    "llama": ("tiny-llama", {}),
    "llama-biases": ("tiny-llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "llama3-rope": ("tiny-llama", {"rope_parameters": LLAMA3 | SCALED, "head_dim": 24, "num_key_value_heads": 1}),
    "linear-rope": ("tiny-llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "qwen2-window": ("tiny-qwen2", {}),
    "qwen3": ("tiny-qwen3", {"save_options": {"max_shard_size": "100KB"}}),
    "qwen3-yarn": ("tiny-qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SCALED}),
    "qwen3-moe": ("tiny-qwen3-moe", {}),
    "qwen3-moe-mixed": ("tiny-qwen3-moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "qwen3-moe-window": ("tiny-qwen3-moe", {"use_sliding_window": True, "sliding_window": 9}),
    "qwen3-moe-stacked": ("tiny-qwen3-moe", {"save_options": {"save_original_format": False}}),
    "v3": ("tiny-v3", {}),
    "v3-halves": ("tiny-v3", {"rope_interleave": False, "n_shared_experts": 2, "norm_topk_prob": False}),
    "v32": ("tiny-v32", {}),
    "glm": ("tiny-glm", {}),
    "glm-large-eps": ("tiny-glm", {"rms_norm_eps": 0.01, "save_options": {"save_original_format": False}}),
    "v4": ("tiny-v4", {}),
    "v4-in-memory": ("tiny-v4", {"sliding_window": 8, "hc_mult": 2, "save_options": {"save_original_format": False}}),
    "m3-text": ("tiny-m3", {}),
    "m3-vision": ("tiny-m3", {"vision": True}),
    "m3-vision-in-memory": ("tiny-m3", {"vision": True, "save_options": {"save_original_format": False}}),
    "m3-wide-shared": ("tiny-m3", {"vision": True, "shared_intermediate_size": 72, "index_local_blocks": 2}),
    "m3-odd": ("tiny-m3", {"shared_intermediate_size": 20, "index_block_size": 6, "index_local_blocks": 0}),
}


def largest_gap(model, oracle, lengths=(533, 17)):
    sequences = random_prompts(lengths, model.vocab_size)
    scores = model.logprobs(sequences)
    return max(
        float((ours - oracle_scores(oracle, ids)).abs().max()) for ours, ids in zip(scores, sequences, strict=True)
    )


@pytest.mark.parametrize("case", CASES)
def test_float32_is_within_1e_4_of_transformers(tmp_path, case):
    name, changes = CASES[case]
    oracle = save(tmp_path, name, **changes)
    assert largest_gap(samebits.load(tmp_path, device="cpu"), oracle) < 1e-4


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tiny-m3", {"index_topk_blocks": 4}),
        ("tiny-m3", {"index_local_blocks": 0}),
        ("tiny-m3", {"swiglu_limit": 7.0}),
        ("tiny-glm", {"indexer_rope_interleave": False}),
        ("tiny-v32", {"indexer_rope_interleave": True}),
        ("tiny-v32", {"topk_group": 4}),
        ("tiny-v4", {"index_topk": 25}),
        ("tiny-v4", {"hc_sinkhorn_iters": 1}),
    ],
)
def test_the_comparison_notices_other_maths(tmp_path, name, change):
    oracle = save(tmp_path, name)
    edit_json(tmp_path / "config.json", **change)
    assert largest_gap(samebits.load(tmp_path, device="cpu"), oracle) > 1e-2


def test_smollm_is_within_1e_4_of_transformers(smollm):
    model = samebits.load(smollm, device="cpu", dtype=torch.float32)
    text = "The Danube rises in the Black Forest and flows east through ten countries to the Black Sea. " * 6
    ids = model.tokenizer.encode(text)
    assert (model.logprobs([ids])[0] - oracle_scores(load_oracle(smollm, model, torch.float32), ids)).abs().max() < 1e-4


@pytest.mark.parametrize("name", ["tiny-qwen3", "tiny-m3", "tiny-glm", "tiny-v4"])
def test_bfloat16_is_no_further_from_float32_than_transformers_is(device, name):
    ours, theirs, _ = distances(name, samebits.load(name, device=device), random_prompts([400] * 8), 2)
    # The mean is ruled by the few tokens at which rounding flips a choice of block or expert.
    assert 0 < ours.median <= theirs.median
