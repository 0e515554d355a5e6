"""`python -m benchmarks [GROUP ...]`: ours beside the peers, as a table and as JSON."""

import argparse
import gc
import json
import platform
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import (
    attention,
    attention_backward,
    cpu,
    exactness,
    latent,
    latent_backward,
    loading,
    models,
    products,
    quantized,
    selection,
    speculation,
    training,
    trellis,
    wide,
)
from benchmarks.result import Result

GPU_GROUPS = {
    "sparse-prefill": attention.sparse_prefill,
    "sparse-decode": attention.sparse_decode,
    "dense": attention.dense,
    "dense-backward": attention_backward.dense,
    "sparse-backward": attention_backward.sparse,
    "linear": products.linear,
    "experts": products.experts,
    "packed-linear": quantized.linear,
    "packed-experts": quantized.experts,
    "trellis-linear": trellis.linear,
    "trellis-experts": trellis.experts,
    "dequantize": quantized.dequantize,
    "token-sparse": latent.attention,
    "token-sparse-backward": latent_backward.attention,
    "lightning-loss": latent_backward.loss,
    "lightning": latent.indexer,
    "topk": selection.topk,
    "sampling": selection.sampling,
    "loading": loading.loading,
    **{f"slice-{family}": partial(models.sliced, family) for family in models.SLICES},
    **{f"speculation-{family}": partial(speculation.sliced, family) for family in models.SLICES},
    "speculation-crowded": speculation.crowded,
    **{f"train-{family}": partial(training.sliced, family) for family in training.SLICES},
    **{f"exactness-{family}": partial(exactness.sliced, family) for family in training.SLICES},
    **{f"wide-{family}": partial(wide.sliced, family) for family in wide.MODELS},
}
GROUPS = {
    **GPU_GROUPS,
    "cpu": cpu.generation,
    "untuned-cpu": cpu.untuned,
    "formats-cpu": cpu.formats,
    "sparse-cpu": cpu.sparse,
    "train-cpu": cpu.training,
    "speculation-cpu": speculation.cpu,
}


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def _line(result: Result) -> str:
    bounds = [
        f"{_time(bound):>10}{f'{result.ours / bound:.2f}x' if bound else '':>8}"
        for bound in (result.floor, result.target)
    ]
    peers = result.peers | {f"{name}, quoted": seconds for name, seconds in result.quoted.items()}
    beside = "; ".join(f"{name}: {_time(seconds)}, {seconds / result.ours:.2f}x" for name, seconds in peers.items())
    return f"{result.work:<46}{_time(result.ours):>9}{''.join(bounds)}  {beside}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"from {', '.join(GROUPS)}")
    parser.add_argument("--json", type=Path, default=Path("benchmarks/results/latest.json"))
    arguments, gpu = parser.parse_args(), torch.cuda.is_available()
    groups = arguments.groups or (list(GPU_GROUPS) if gpu else ["cpu"])
    if refused := [name for name in groups if name not in GROUPS or (name in GPU_GROUPS and not gpu)]:
        parser.error(f"{refused[0]} is not a group, or needs a GPU")
    device = torch.cuda.get_device_name() if gpu else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    versions = {name: version(name) for name in ("torch", "transformers", *["triton"] * gpu)}
    print(device, versions)
    print(f"{'':<46}{'ours':>9}{'floor':>10}{'ours/':>8}{'target':>10}{'ours/':>8}  peer: time, peer/ours")
    results = []
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for name in groups:
        gc.collect()
        torch.manual_seed(0)
        for result in GROUPS[name]():
            results.append(result if "H100" in device else replace(result, floor=None, target=None, quoted={}))
            print(_line(results[-1]), flush=True)
            arguments.json.write_text(
                json.dumps({"device": device, **versions, "results": list(map(asdict, results))}, indent=1)
            )


main()
