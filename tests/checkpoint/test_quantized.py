import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import samebits
from samebits import CheckpointError, Numerics
from samebits.checkpoint.quantized import Quantized
from tests.helpers import assert_same_bits, random_prompts
from tests.saved import edit_json, save

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = 40  # so that grids are ragged


def published_v4(folder):
    """A V4 in its published names and formats, with random codes, and beside it the same values in float32."""
    save(folder / "plain", "tiny-v4")
    save(folder / "packed", "tiny-v4")
    plain, packed = load_file(folder / "plain/model.safetensors"), {}
    for key, tensor in plain.items():
        name = re.sub(r"^model\.", "", key).replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        name, scale = name.replace("attn.norm", "attn.kv_norm"), name.replace(".weight", ".scale")
        packed[name] = tensor.clone()
        if ".experts." in name:
            codes, powers = torch.randint(16, tensor.shape), torch.randint(-6, -3, (len(tensor), tensor.shape[1] // 32))
            packed[name] = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
            plain[key] = FP4[codes] * 2.0 ** powers[:, torch.arange(tensor.shape[1]) // 32]
        elif re.search(r"attn\.w|wq_b|shared_experts", name):
            rows, columns = (torch.arange(size) // BLOCK for size in tensor.shape)
            packed[name], powers = (
                (tensor * 64).to(torch.float8_e4m3fn),
                torch.randint(-7, -5, (rows[-1] + 1, columns[-1] + 1)),
            )
            plain[key] = packed[name].float() * 2.0 ** powers[rows][:, columns]
        else:
            continue
        packed[scale] = (powers + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    save_file({key: tensor.clone() for key, tensor in plain.items()}, folder / "plain/model.safetensors")
    save_file(packed, folder / "packed/model.safetensors")
    edit_json(
        folder / "packed/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [BLOCK] * 2}
    )
    return folder / "packed", folder / "plain"


def test_a_published_v4_loads_as_its_values_with_the_official_numerics(tmp_path, device):
    packed, plain = (samebits.load(folder, device=device) for folder in published_v4(tmp_path))
    assert (packed.numerics, plain.numerics) == (Numerics(kv="fp8", index="mxfp4"), Numerics())
    unrounded, sequences = samebits.load(tmp_path / "packed", device=device, numerics=Numerics()), random_prompts([150])
    assert_same_bits(unrounded.logprobs(sequences)[0], plain.logprobs(sequences)[0])


def test_scales_that_do_not_fit_the_configs_blocks_are_refused(tmp_path):
    packed, _ = published_v4(tmp_path)
    edit_json(packed / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    with pytest.raises(CheckpointError, match=r"scale is F8_E8M0 \[2, 2\], but blocks of \[128, 128\] need"):
        samebits.load(packed)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_e8m0_scales(dtype):
    scales = torch.tensor([[120, 125, 127, 130, 140]], dtype=torch.uint8).view(dtype)
    values = Quantized("e4m3", "scale", (1, 1)).expand(torch.ones(1, 5).to(torch.float8_e4m3fn), scales)
    assert values.tolist() == [[2**-7, 0.25, 1, 8, 8192]]
