"""Trellis-coded linear layers and experts."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.result import Result, floor
from benchmarks.timing import copies, gpu_seconds, randn
from samebits import ops
from samebits.ops.trellis_codes import Codebook

# (N, K, bits, codebook): {rows: (target, exllamav3 1.6.5)}
LINEARS: dict[tuple[int, int, float, Codebook], dict[int, tuple[float, float] | None]] = {
    (14336, 4096, 2, "mul1"): {1: (20e-6, 30e-6), 16: (20e-6, 40e-6), 256: None, 8192: None},
    (5120, 13824, 3.5, "mul1"): {3: None, 100: None},  # not tuned on
    (6144, 2560, 6, "3inst"): {7: None, 1500: None},  # nor this
}
# (rows, whether they share their experts): (target, exllamav3 1.6.5)
ROUTES = {
    (1, False): (35e-6, 53e-6),
    (6, False): (115e-6, 230e-6),
    (6, True): (45e-6, 128e-6),
    (3, False): None,  # not tuned on
    (40, False): None,
}


def _bits(*shape: int, dtype: torch.dtype = torch.int16) -> Tensor:
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype, device="cuda")


def random_weight(shape: tuple[int, ...], bits: float, codebook: Codebook, parts: int = 1) -> ops.Trellis:
    weight = ops.Trellis.zeros(shape, bits, codebook, torch.bfloat16, "cuda", [shape[-2] // parts] * parts)
    weight.suh.normal_(0, shape[-1] ** -0.5)
    weight.svh.normal_()
    return replace(weight, codes=_bits(*weight.codes.shape, dtype=torch.int32))


def _result(work: str, ours: float, least: float, known: tuple[float, float] | None, peers: dict[str, float]) -> Result:
    return Result(work, ours, least, known and known[0], peers, {"exllamav3 1.6.5": known[1]} if known else {})


def linear() -> Iterator[Result]:
    for (n, k, bits, codebook), cases in LINEARS.items():
        weights = [random_weight((n, k), bits, codebook) for _ in range(copies(n * k * bits / 8))]
        plain = [randn(n, k, scale=0.02) for _ in range(copies(2 * n * k))]
        for m, known in cases.items():
            x, least = randn(m, k), floor(2 * m * n * k, weights[0].nbytes + 2 * m * (k + n))
            peers = {"cuBLAS, bf16": gpu_seconds(F.linear, [(x, each) for each in plain])}
            ours = gpu_seconds(ops.linear, [(x, each) for each in weights])
            yield _result(f"EXL3 {n} x {k}, {bits} bits, {codebook}, rows: {m:,}", ours, least, known, peers)


def routed(rows: int, shared: bool, count: int = 896, slots: int = 16) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Inputs that go through all the experts in turn, so that none is in L2."""
    chosen = torch.randperm(count, device="cuda").int().view(-1, slots)
    step = 1 if shared else rows
    ids = [
        chosen[first : first + step].expand(rows, -1).contiguous() for first in range(0, len(chosen) - step + 1, step)
    ]
    return [(randn(rows, 3584), each, torch.rand(rows, slots, device="cuda")) for each in ids]


def b12x_experts(table: ops.trellis_moe.Table, count: int = 896) -> ops.TrellisExperts:
    trellises = _bits(count, 224, 24, 32), _bits(count, 224, 24, 32), _bits(count, 24, 224, 32)
    signs = ops.coupling_signs(torch.arange(count) % 8, range(384), 3072)
    scales = randn(count, 3, 384), [randn(3584, scale=0.02)], randn(3584, scale=0.05)
    return ops.TrellisExperts.prepare(trellises, *scales, signs, table=table)


def experts() -> Iterator[Result]:
    """Hidden 3584, width 384, 896 experts, top 16, 2 bits. exllamav3 cannot read b12x's codebook, and ran its own."""
    stacks = random_weight((896, 768, 3584), 2, "mul1", 2), random_weight((896, 3584, 384), 2, "mul1")
    kinds = {
        "EXL3": (ops.experts, *stacks, ops.Gate()),
        "b12x, full table": (ops.trellis_experts, b12x_experts("full"), ops.Situ()),
        "b12x, compact table": (ops.trellis_experts, b12x_experts("compact"), ops.Situ()),
    }
    for (rows, shared), known in ROUTES.items():
        inputs, size = routed(rows, shared), 3 * 3584 * 384
        least = floor(2 * size * rows * 16, size / 4 * 16 * (1 if shared else rows))
        for name, (op, *rest) in kinds.items():
            work = f"2-bit experts, {name}, rows: {rows}{', on the same experts' * shared}"
            yield _result(work, gpu_seconds(op, [(*each, *rest) for each in inputs]), least, known, {})
