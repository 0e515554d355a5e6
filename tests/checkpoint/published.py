"""Tiny checkpoints in the published names and formats, each beside its values in float32, decoded apart from ours."""

import json
import re

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.saved import edit_json, save

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.tensor(
    [sign * ((c & 7) / 8 + (c > 7)) * 2.0 ** (max(c >> 3, 1) - 7) for sign in (1.0, -1.0) for c in range(128)]
)
FP8[127::128] = torch.nan
MARKERS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
PROJECTION = r"(_proj|_mqa|\.wk|\.w[123]|\.wq_[ab]|\.wo_[ab]|attn\.wkv)\.weight"


def spread(scales, shape, block):
    return scales[torch.arange(shape[0]) // block[0]][:, torch.arange(shape[1]) // block[1]]


def powers(shape, block, size):
    grid = [-(-n // step) for n, step in zip(shape, block, strict=True)]
    return torch.randint(-1, 1, grid) + round(np.log2(shape[1] ** -0.5 / size))


def fp8(shape, block=(128, 128), scale="weight_scale_inv", dtype=torch.float32):
    codes, exponents = (torch.randn(shape) * 64).to(torch.float8_e4m3fn), powers(shape, block, 64)
    factors = 2.0**exponents * (1 + torch.rand(exponents.shape) * (dtype == torch.float32))
    scales = factors if dtype == torch.float32 else (exponents + 127).byte().view(dtype)
    return {"weight": codes, scale: scales}, FP8[codes.view(torch.uint8).long()] * spread(factors, shape, block)


def mxfp4(shape, names=("weight", "scale"), dtypes=(torch.int8, torch.float8_e8m0fnu)):
    codes, exponents = torch.randint(16, shape), powers(shape, (1, 32), 3)
    stored = (codes[:, ::2] + 16 * codes[:, 1::2]).byte().view(dtypes[0]), (exponents + 127).byte().view(dtypes[1])
    return dict(zip(names, stored, strict=True)), FP4[codes] * spread(2.0**exponents, shape, (1, 32))


def int4(shape):
    codes, exponents = torch.randint(16, shape), powers(shape, (1, 32), 5)
    scales = (2.0**exponents * (1 + torch.rand(exponents.shape))).bfloat16()
    words = (codes.view(len(codes), -1, 8) << 4 * torch.arange(8)).sum(2).int()
    stored = {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor(shape, dtype=torch.int32)}
    return stored, (codes - 8) * spread(scales.float(), shape, (1, 32))


def trellis_values(trellis, codebook):
    """The inner matrix `[K, N]`."""
    bits = np.unpackbits(trellis.numpy().view("<u4").astype(">u4").view(np.uint8), axis=2)
    i = np.arange(256)
    windows = ((i + 1) * trellis.shape[2] // 16)[:, None] + np.arange(-16, 0)
    states = bits[:, :, windows].astype(np.uint32) @ (1 << np.arange(15, -1, -1)).astype(np.uint32)
    p = states * np.uint32(MARKERS.get(codebook, 89226354)) + np.uint32(64248484 * (codebook == "3inst"))
    p = np.ascontiguousarray(p)[..., None]
    if codebook == "mul1":
        values = (1024 + p.view(np.uint8).sum(-1)) * (887 / 131072) - 10.3828125
    else:
        values = (p & 0x8FFF8FFF ^ 0x3B603B60).view(np.float16).sum(-1, dtype=np.float64)
    tiles = np.empty((*trellis.shape[:2], 16, 16), np.float16)
    tiles[:, :, (i & 1) + (i >> 2 & 6) + (i << 2 & 8), (i >> 5) + (i << 1 & 8)] = values
    return torch.from_numpy(tiles).transpose(1, 2).flatten(2).flatten(0, 1).double()


def exl3(shape, bits, codebook, old=False):
    n, k = (-(-size // 128) * 128 for size in shape)
    stored = {"trellis": torch.randint(-(2**15), 2**15, (k // 16, n // 16, int(16 * bits)), dtype=torch.int16)}
    if codebook in MARKERS:
        stored[codebook] = torch.tensor(MARKERS[codebook]).int()
    suh, svh = (torch.randn(k) * shape[1] ** -0.5).half(), torch.randn(n).half()
    if old:
        suh, svh = (1 - 2.0 * (each < 0) for each in (suh, svh))
        for name, signs in ("su", suh), ("sv", svh):
            stored[name] = ((signs < 0).view(-1, 16) << torch.arange(16)).sum(1).short()
    else:
        stored |= {"suh": suh, "svh": svh}
    h = torch.tensor([[(-1) ** (a & b).bit_count() for a in range(128)] for b in range(128)]).double() / 128**0.5
    left, right = (torch.block_diag(*[h] * (size // 128)) for size in (k, n))
    values = suh[:, None] * (left @ trellis_values(stored["trellis"], codebook) @ right) * svh
    return stored, values.T[: shape[0], : shape[1]].float()


def _v4(name, shape):
    if ".experts." in name:
        return mxfp4(shape)
    return None if "weights_proj" in name else fp8(shape, scale="scale", dtype=torch.float8_e8m0fnu)


def _v4_name(name):
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    return name.replace("attn.norm", "attn.kv_norm")


def _llama(name, shape):
    """The first layer's q, k and v share a launch, and the second's gate and up do not."""
    if "1.self_attn.v_proj" in name:
        return exl3(shape, 2, "3inst", old=True)
    if "1.mlp.up_proj" in name:
        return exl3(shape, 2.5, "mul1")
    return exl3(shape, 6 if "head" in name else 3, "mcg" if "layers.0" in name else "3inst")


def _compressed(kind, form):
    weights = {"num_bits": 4, "type": kind, "strategy": "group", "group_size": 32, "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_MLA = {
    "hidden_size": 128,
    "q_lora_rank": 160,
    "kv_lora_rank": 128,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
}
_EXL3 = {"quant_method": "exl3", "bits": 3.0, "head_bits": 6}
# For each: the built-in model and changes to it, the quantization_config, and how to store a projection.
KINDS = {
    "v4": (
        "tiny-v4",
        {"hidden_size": 128, "num_hidden_layers": 2, "compress_ratios": [128, 4], "n_routed_experts": 4},
        {**_BLOCKS, "scale_fmt": "ue8m0"},
        _v4,
    ),
    # Heads have 40 rows of kv_b_proj, kv_a_proj has 144, and the shared expert is cut inside a block.
    "glm": (
        "tiny-glm",
        {
            **_MLA,
            "moe_intermediate_size": 96,
            "n_shared_experts": 2,
            "num_hidden_layers": 2,
            "indexer_types": ["full"] * 2,
        },
        _BLOCKS,
        lambda name, shape: None if "weights_proj" in name else fp8(shape),
    ),
    "m3": (
        "tiny-m3",
        {"vision": True, "num_local_experts": 4, "intermediate_size": 64, "shared_intermediate_size": 96},
        {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
        lambda name, shape: fp8(shape, (1, 32), dtype=torch.uint8) if "language_model" in name else None,
    ),
    "k2.5": (
        "tiny-v3",
        _MLA,
        _compressed("int", "pack-quantized"),
        lambda name, shape: int4(shape) if ".experts." in name else None,
    ),
    "kimi-mxfp4": (
        "tiny-qwen3-moe",
        {"num_experts": 4, "hidden_size": 128, "num_hidden_layers": 1},
        _compressed("float", "mxfp4-pack-quantized"),
        lambda name, shape: mxfp4(shape, ("weight_packed", "weight_scale"), [torch.uint8] * 2),
    ),
    "llama-exl3": (
        "tiny-llama",
        {"attention_bias": True, "intermediate_size": 160, "vocab_size": 520, "tie_word_embeddings": False},
        _EXL3,
        _llama,
    ),
    "glm-exl3": (
        "tiny-glm",
        {
            **_MLA,
            "moe_intermediate_size": 128,
            "n_shared_experts": 2,
            "num_hidden_layers": 2,
            "indexer_types": ["full", "shared"],
        },
        _EXL3,
        lambda name, shape: exl3(shape, 3 if re.search(r"shared|\.3\.", name) else 2, "mul1"),
    ),
}


def publish(folder, kind):
    """Returns the quantized folder and the plain one."""
    base, changes, settings, encode = KINDS[kind]
    torch.manual_seed(0)
    save(folder / "plain", base, **changes)
    plain, packed = {name: each.clone() for name, each in load_file(folder / "plain/model.safetensors").items()}, {}
    for key, tensor in plain.items():
        name = _v4_name(key) if kind == "v4" else f"language_model.{key}" if kind == "k2.5" else key
        name = re.sub(r"(layers\.0)\.block_sparse_moe", r"\1.mlp", name)  # transformers 5.17 misnames M3's dense layer
        chosen = re.search(PROJECTION, name) or ("exl3" in kind and name == "lm_head.weight")
        if encoded := chosen and encode(name, tuple(tensor.shape)):
            packed |= {name.removesuffix("weight") + leaf: each for leaf, each in encoded[0].items()}
            plain[key] = encoded[1].contiguous()
        elif kind == "llama-exl3" and name.endswith("k_proj.bias"):
            packed[name] = torch.nn.functional.pad(tensor, (0, 96), value=9.0)
        else:
            packed[name] = tensor
    (folder / "packed").mkdir()
    save_file(plain, folder / "plain/model.safetensors", {"format": "pt"})
    save_file(packed, folder / "packed/model.safetensors")
    options = json.loads((folder / "plain/config.json").read_text())
    (path := folder / "packed/config.json").write_text("{}")
    if kind == "k2.5":
        text = {**options, "model_type": "kimi_k2", "quantization_config": settings}
        edit_json(path, model_type="kimi_k25", dtype="float32", text_config=text)
    else:
        edit_json(path, **options, quantization_config=settings)
    return folder / "packed", folder / "plain"
