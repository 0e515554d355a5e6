"""The real configs and tensor lists, on the meta device."""

import itertools
import json
import re
import shutil
from dataclasses import replace

import pytest
import torch

import samebits
from samebits import CheckpointError, Numerics
from samebits.checkpoint.building import configure
from samebits.checkpoint.builtin import BUILTIN
from samebits.checkpoint.files import Stored
from samebits.checkpoint.quantization import quantizable, read_quantization
from samebits.checkpoint.tensors import match
from samebits.layers.weights import Packing
from samebits.models.config import rope_table


def listed_tensors(path):
    """Names hold ranges such as {0..59} and {2..74..4}."""
    rows = [line.split("\t") for line in path.read_text().splitlines() if not line.startswith("#")][1:]
    for pattern, dtype, shape in rows:
        pieces = re.split(r"\{(.*?)\}", pattern)
        bounds = [[*map(int, piece.split("..")), 1] for piece in pieces[1::2]]
        for numbers in itertools.product(*(range(b[0], b[1] + 1, b[2]) for b in bounds)):
            name = "".join(f"{text}{n}" for text, n in zip(pieces[::2], [*numbers, ""], strict=True))
            yield name, Stored(path, tuple(map(int, shape.split(","))), dtype)


def outline(path, **changes):
    options = json.loads(path.read_text()) | changes
    family, config = configure(options)
    with torch.device("meta"):
        return family.build(config, torch.bfloat16, Numerics()), family, config, read_quantization(options)


@pytest.mark.parametrize(
    ("name", "listing", "changes", "drafts"),
    [
        ("MiniMax-M3-MXFP8", "MiniMax-M3-MXFP8", {}, ""),
        ("DeepSeek-V4-Flash", "DeepSeek-V4-Flash", {}, "mtp."),
        ("DeepSeek-V3.2", "DeepSeek-V3.2", {}, "model.layers.61."),
        ("GLM-5.2", "GLM-5.1", {"indexer_types": ["full"] * 78}, "model.layers.78."),
    ],
)
def test_every_published_tensor_is_claimed_or_skipped_on_purpose(real_configs, name, listing, changes, drafts):
    model, family, config, quantization = outline(real_configs / f"{name}.json", **changes)
    stored = dict(listed_tensors(real_configs / f"{listing}.tensors.tsv"))
    plan = match(model, family, config, stored, quantization)
    assert plan.spelling is family.spellings[0]
    skipped = [name for name in stored if re.fullmatch(family.skipped(config), name)]
    assert all(name.startswith(drafts or ("vision_tower", "multi_modal", "patch_merge")) for name in skipped)
    assert len(stored) == sum(len(layout.names) for layout in plan.layouts.values()) + len(skipped)

    # Only norms, routers and the matrices that are applied a head at a time take more room than on disk.
    model.allocate({name: layout.storage for name, layout in plan.layouts.items()})
    on_disk = sum(stored[name].nbytes for layout in plan.layouts.values() for name in layout.names.values())
    assert on_disk * 0.999 < sum(weight.nbytes for weight in model.parameters()) < on_disk * 1.015
    for op in model.ops:
        op.check_gpu()
    quantized = {name for name, layout in plan.layouts.items() if layout.storage}
    assert quantized == set(filter(quantizable, plan.layouts) if quantization.method else ())


def test_glm_5_2_has_the_published_indexers_by_list_and_by_rule(real_configs):
    for changes in {}, {"indexer_types": None}:
        model, *_ = outline(real_configs / "GLM-5.2-FP8.json", **changes)
        assert [i for i, block in enumerate(model.blocks) if block.attention.indexer] == [0, 1, 2, *range(6, 78, 4)]
        # The config's head_dim of 192 must not be taken for the RoPE width.
        assert model.slots(Packing())["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"].shape == (576, 6144)


DSA = Numerics(kv="fp8", index="fp8", activations="fp8")
V4 = Numerics(kv="fp8", index="mxfp4", activations="fp8")
OFFICIAL = {
    "DeepSeek-V3.2": DSA,
    "GLM-5.2-FP8": DSA,
    "DeepSeek-V4-Flash": V4,
    "DeepSeek-V4-Flash-0731": V4,
    "DeepSeek-V4-Pro": V4,
    "Kimi-K2-Instruct": Numerics(activations="fp8"),
    "MiniMax-M3-MXFP8": Numerics(activations="fp8"),
}


@pytest.mark.parametrize("name", [*OFFICIAL, "GLM-5.2", "Kimi-K2.5", "MiniMax-M3"])
def test_every_published_config_builds_with_its_own_numerics(real_configs, tmp_path, name):
    shutil.copy(real_configs / f"{name}.json", tmp_path / "config.json")
    assert samebits.load(tmp_path, device="meta").numerics == OFFICIAL.get(name, Numerics())


def test_the_slice_of_v4_flash_is_its_first_four_layers(real_configs):
    whole, family, config, quantization = outline(real_configs / "DeepSeek-V4-Flash.json")
    plan = match(
        whole, family, config, dict(listed_tensors(real_configs / "DeepSeek-V4-Flash.tensors.tsv")), quantization
    )
    whole.allocate({name: quantization.with_inputs(layout.storage) for name, layout in plan.layouts.items()})
    part = samebits.load("slice-v4-flash", device="meta")
    assert part.numerics == V4 and part.max_length == whole.max_length
    for ours, theirs in zip(part.blocks, whole.blocks[:4], strict=True):
        assert [(x.shape, x.dtype) for x in ours.parameters()] == [(x.shape, x.dtype) for x in theirs.parameters()]
        assert ours.mlp.router.routing == theirs.mlp.router.routing and ours.mlp.experts.gate == theirs.mlp.experts.gate
        assert replace(ours.attention.spec, format=None, index=None) == replace(theirs.attention.spec, index=None)
    assert torch.equal(
        *(rope_table(each, "compress").frequencies for each in (config, configure(BUILTIN[part.source])[1]))
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_output_gate", True),
        ("use_gemma_norm", False),
        ("scoring_func", "softmax"),
        ("rotary_dim", 32),
        ("index_topk_freq", 4),
        ("sparse_score_type", "mean"),
        ("sparse_init_block", 1),
        ("sparse_disable_index_value", [0] * 60),
    ],
)
def test_an_option_of_m3_that_changes_the_maths_is_refused(real_configs, key, value):
    options = json.loads((real_configs / "MiniMax-M3.json").read_text())
    text = options["text_config"]
    (text["sparse_attention_config"] if key.startswith("sparse") else text)[key] = value
    with pytest.raises(CheckpointError, match=key):
        configure(options)
