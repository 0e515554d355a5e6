"""The real configs and tensor lists, on the meta device."""

import itertools
import json
import re

import pytest
import torch

from samebits import CheckpointError
from samebits.checkpoint.files import Stored
from samebits.checkpoint.loader import configure
from samebits.checkpoint.tensors import match


def listed_tensors(path):
    """Names hold ranges such as {0..59} and {2..74..4}."""
    rows = [line.split("\t") for line in path.read_text().splitlines() if not line.startswith("#")][1:]
    for pattern, dtype, shape in rows:
        pieces = re.split(r"\{(.*?)\}", pattern)
        bounds = [[*map(int, piece.split("..")), 1] for piece in pieces[1::2]]
        for numbers in itertools.product(*(range(b[0], b[1] + 1, b[2]) for b in bounds)):
            name = "".join(f"{text}{n}" for text, n in zip(pieces[::2], [*numbers, ""], strict=True))
            yield name, Stored(path, tuple(map(int, shape.split(","))), dtype)


def test_every_tensor_of_m3_is_claimed_or_skipped(real_configs):
    family, config = configure(json.loads((real_configs / "MiniMax-M3.json").read_text()))
    with torch.device("meta"):
        model = family.build(config, torch.bfloat16)
    # The bf16 checkpoint has the MXFP8 one's tensors, less the scales.
    stored = {
        name: Stored(tensor.shard, tensor.shape, tensor.dtype.replace("F8_E4M3", "BF16"))
        for name, tensor in listed_tensors(real_configs / "MiniMax-M3-MXFP8.tensors.tsv")
        if not name.endswith("scale_inv")
    }
    assert match(model, family, stored) is family.spellings[0]
    assert (model.max_length, len(model.rotary.frequencies)) == (1048576, 32)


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
