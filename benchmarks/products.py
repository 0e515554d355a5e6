"""Linear layers and experts, in bf16."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.result import Result, floor
from benchmarks.timing import copies, gpu_seconds, randn
from samebits import ops

LINEAR_TARGETS = {
    (4096, 4096): {1: 14e-6, 256: 18.6e-6, 8192: 375e-6},
    (1536, 6144): {1: 10.5e-6, 256: 14e-6, 8192: 210e-6},
    (5120, 3584): {7: None, 100: None, 1500: None},  # not tuned on
}


def linear() -> Iterator[Result]:
    for (n, k), targets in LINEAR_TARGETS.items():
        for m, target in targets.items():
            inputs = [(randn(m, k), randn(n, k, scale=0.02)) for _ in range(copies(2 * k * (m + n)))]
            least, peers = floor(2 * m * n * k, 2 * (m * k + n * k + m * n)), {"cuBLAS": gpu_seconds(F.linear, inputs)}
            yield Result(f"linear {n} x {k}, rows: {m:,}", gpu_seconds(ops.linear, inputs), least, target, peers)


def _grouped_mm(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, _: ops.Gate) -> Tensor:
    chosen, order = ids.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(down), device="cuda"), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, 1)
    outputs = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)[order.argsort()]
    return (weights.to(x.dtype)[:, None] @ outputs.view(*ids.shape, -1))[:, 0]


def experts() -> Iterator[Result]:
    """Hidden 4096, width 2048, 256 experts, top 6, evenly routed."""
    matrices, size = (randn(256, 4096, 4096, scale=0.02), randn(256, 4096, 2048, scale=0.02)), 3 * 4096 * 2048
    for rows, target, vllm in [(1, 108e-6, 108e-6), (32, None, 2168e-6), (8192, 6000e-6, 7177e-6)]:
        ids = torch.rand(rows, 256, device="cuda").topk(6).indices.int()
        inputs = [(randn(rows, 4096), ids, torch.rand(rows, 6, device="cuda"), *matrices, ops.Gate())]
        least = floor(2 * size * ids.numel(), 2 * size * len(ids.unique()))
        ours, peers = gpu_seconds(ops.experts, inputs), {"torch grouped_mm": gpu_seconds(_grouped_mm, inputs)}
        yield Result(f"256 experts, rows: {rows:,}", ours, least, target or 1.05 * least, peers, {"vLLM 0.36": vllm})
