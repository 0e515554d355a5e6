"""Token-sparse attention and the lightning indexer: 4,096 queries at the end of 32,768 keys, and decode there."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.attention import paging
from benchmarks.result import Result, floor
from benchmarks.timing import copies, gpu_seconds, randn
from samebits import ops
from samebits.ops.formats import Rows, planes

KEYS = 32768
GLM_FP8, V4_FP8 = ops.Format("e4m3", 128, plain=64), ops.Format("e4m3", 64, "e8m0", plain=64)


def _rows(layout: ops.Format | None, *shape: int) -> Rows:
    return randn(*shape) if layout is None else ops.pack(randn(*shape), layout)


def _bytes(rows: Rows) -> int:
    return sum(plane.nbytes for plane in planes(rows))


def _attention(queries: int, sequences: int, rope: int, count: int, layout: ops.Format | None) -> tuple[float, float]:
    """Every query picks at random. Without RoPE channels of its own, as in V4, there is a sink."""

    def attend(q: Tensor, cache: Rows, at: ops.Paging, picks: Tensor) -> Tensor:
        keys = [ops.Keys(cache, at, picks=picks)]
        return ops.token_sparse_attention(q[..., :512], keys, 0.05, q_rope=q[..., 512:] if rope else None, sink=sink)

    rows, sink = queries * sequences, None if rope else torch.randn(64, device="cuda")
    at, cache = paging(queries, KEYS, sequences), _rows(layout, 1, KEYS * sequences, 512 + rope)
    inputs = [
        (
            randn(rows, 64, 512 + rope),
            cache,
            at,
            ops.topk(torch.rand(rows, KEYS, device="cuda"), count, at.positions + 1),
        )
        for _ in range(copies(rows * count * 1024))
    ]
    read = _bytes(cache) * min(1, queries * count / KEYS)
    return gpu_seconds(attend, inputs), floor(rows * 64 * count * (1024 + rope) * 2, read + rows * 64 * 2048)


def attention() -> Iterator[Result]:
    shapes = [("GLM", 64, 2048, GLM_FP8, 2.5e-3, 2.03e-3, 5.08e-3), ("V4", 0, 640, V4_FP8, 0.89e-3, 0.69e-3, 1.78e-3)]
    for name, rope, count, layout, target, flash_mla, sglang in shapes:
        quoted = {"FlashMLA": flash_mla, "SGLang Triton": sglang}
        yield Result(f"{name} attention, 4,096 queries", *_attention(4096, 1, rope, count, None), target, quoted=quoted)
        yield Result(f"{name} attention, 4,096 queries, FP8 KV", *_attention(4096, 1, rope, count, layout))
        for batch in (1, 64):
            yield Result(f"{name} attention, decode, batch {batch}", *_attention(1, batch, rope, count, None))
            yield Result(f"{name} attention, decode, batch {batch}, FP8 KV", *_attention(1, batch, rope, count, layout))


def _scores(queries: int, sequences: int, heads: int, layout: ops.Format | None) -> tuple[float, float]:
    rows, at = queries * sequences, paging(queries, KEYS, sequences)
    inputs = [
        (
            _rows(layout, rows, heads, 128),
            torch.randn(rows, heads, device="cuda"),
            _rows(layout, 1, KEYS * sequences, 128),
            at,
        )
        for _ in range(copies((KEYS * sequences + rows * heads) * 128 + rows * KEYS * 4))
    ]
    flops = rows * (KEYS - queries / 2) * heads * 256 / (2 if layout else 1)
    return gpu_seconds(ops.token_scores, inputs), floor(flops, _bytes(inputs[0][2]))


def indexer() -> Iterator[Result]:
    fp8, mxfp4 = ops.Format("e4m3", 128), ops.Format("e2m1", 32, "e8m0")
    for heads, name, layout, target, peer, seconds in [
        (64, "FP8", fp8, 2.3e-3, "DeepGEMM", 2.08e-3),
        (32, "FP8", fp8, 1.2e-3, "DeepGEMM", 1.08e-3),
        (64, "bf16", None, 3.8e-3, "cuDNN", 4.16e-3),
        (32, "bf16", None, 2.0e-3, "cuDNN", 2.15e-3),
    ]:
        work = f"lightning, {heads} heads, 4,096 queries, {name}"
        yield Result(work, *_scores(4096, 1, heads, layout), target, quoted={peer: seconds})
    yield Result("lightning, 64 heads, 4,096 queries, MXFP4", *_scores(4096, 1, 64, mxfp4))
    yield Result("lightning, 32 heads, decode, batch 64, FP8", *_scores(1, 64, 32, fp8))
