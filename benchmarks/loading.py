"""`samebits.load` from shards in the page cache, beside a plain safetensors read to the device."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

import samebits
from benchmarks.result import Result
from benchmarks.timing import wall_seconds
from samebits.checkpoint.drawing import random_matrix
from samebits.checkpoint.quantization import quantizable
from samebits.checkpoint.writing import Convention, Shards, write_json
from samebits.layers.weights import Packing

# Experts of DeepSeek-V4-Flash's size. Each format has as many as make about 1.2 GB.
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "head_dim": 128,
    "num_hidden_layers": 2,
    "vocab_size": 4096,
}
EXPERTS = {"bf16": 10, "fp8": 20, "mxfp4": 40}


def _write(folder: Path, to: str, device: torch.device) -> int:
    convention, shards = Convention(to, "weight_scale_inv", False), Shards(folder, 5 * 10**8)
    write_json(folder / "config.json", convention.config({**CONFIG, "num_experts": EXPERTS[to]}, []))
    generator = torch.Generator(device).manual_seed(0)
    for name, slot in samebits.load(folder, device="meta").slots(Packing()).items():
        if convention.blocks and quantizable(name):
            shards.add(convention.tensors(name, random_matrix(slot.shape, convention.blocks, generator)))
        else:
            shards.add({name: torch.randn(slot.shape, dtype=torch.bfloat16, device=device, generator=generator)})
    shards.finish()
    return shards.nbytes


def _plain(folder: Path, device: torch.device) -> None:
    held = [load_file(shard, str(device)) for shard in sorted(folder.glob("*.safetensors"))]
    torch.cuda.synchronize()
    del held


def _ours(folder: Path, device: torch.device, activations: str | None) -> None:
    samebits.load(folder, device=device, numerics=samebits.Numerics(activations=activations))
    torch.cuda.synchronize()


def loading() -> Iterator[Result]:
    device = torch.device("cuda", torch.cuda.current_device())
    for to in EXPERTS:
        with tempfile.TemporaryDirectory() as scratch:
            size = _write(folder := Path(scratch), to, device) / 1e9
            ours = wall_seconds(partial(_ours, folder, device, None if to == "bf16" else "fp8"), 1)
            plain = wall_seconds(partial(_plain, folder, device), 1)
        peers = {f"safetensors at {size / plain:.1f} GB/s": plain}
        yield Result(f"load {size:.1f} GB of {to}, at {size / ours:.1f} GB/s", ours, peers=peers)
