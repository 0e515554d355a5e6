"""Attention and its indexer. M3's shape is 64 query heads, 4 KV heads of 128, and the top 16 blocks of 128."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.result import Result, floor
from benchmarks.timing import copies, gpu_seconds, randn
from samebits import ops
from samebits.ops.formats import Rows


def paging(queries: int, context: int, sequences: int = 1) -> ops.Paging:
    """The last `queries` of each sequence, in shuffled pages."""
    pages = torch.randperm(sequences * context // 128).view(sequences, -1).tolist()
    return ops.Paging.build([range(context - queries, context)] * sequences, pages, 128, "cuda")


def independent_picks(at: ops.Paging) -> Tensor:
    """The local block and 15 at random: the worst case, as neighbours share nothing."""
    seen = at.positions // 128 + 1
    scores = torch.rand(len(seen), 4, at.longest // 128, device="cuda")
    return ops.topk(scores.scatter_(2, (seen.long() - 1)[:, None, None].expand(-1, 4, 1), 2.0), 16, seen)


def _sparse(queries: int, context: int, sequences: int) -> tuple[float, float]:
    inputs = []
    for _ in range(copies(min(queries * 16 * 128, context) * sequences * 2048)):
        at, slots = paging(queries, context, sequences), context * sequences
        q, k, v = randn(queries * sequences, 64, 128), randn(4, slots, 128), randn(4, slots, 128)
        inputs.append((q, k, v, independent_picks(at), at, 128))
    blocks = int((inputs[0][3] >= 0).sum())
    least = floor(blocks * 16 * 128 * 128 * 4, min(blocks * 128, 4 * slots) * 512 + 2 * q.nbytes)
    return gpu_seconds(ops.block_sparse_attention, inputs), least


def _indexer(queries: int, context: int, sequences: int, fp8: bool = False) -> tuple[float, float]:
    def operand(*shape: int) -> Rows:
        return ops.pack(randn(*shape), ops.Format("e4m3")) if fp8 else randn(*shape)

    def select(q: Rows, k: Rows, at: ops.Paging) -> Tensor:
        scores, seen = ops.block_scores(q, k, at, 128, 1)
        return ops.topk(scores, 16, seen)

    inputs = [
        (
            operand(queries * sequences, 4, 128),
            operand(1, context * sequences, 128),
            paging(queries, context, sequences),
        )
        for _ in range(copies((context + 4 * queries) * sequences * 256))
    ]
    pairs = sequences * queries * (context - queries / 2)
    return gpu_seconds(select, inputs), floor(pairs * 4 * 128 * (1 if fp8 else 2), context * sequences * 256)


def sparse_prefill() -> Iterator[Result]:
    for context, target, vllm in [(8192, 2.0e-3, 4.08e-3), (65536, 2.5e-3, 5.02e-3)]:
        work = f"M3 attention, 8,192 queries of {context:,}"
        yield Result(work, *_sparse(8192, context, 1), target, quoted={"vLLM 0.36": vllm})
    for context, target, vllm in [(8192, 120e-6, 143e-6), (65536, 1000e-6, 1632e-6)]:
        work = f"M3 indexer, 8,192 queries of {context:,}"
        yield Result(work, *_indexer(8192, context, 1), target, quoted={"vLLM 0.36": vllm})
    work = "M3 indexer, 8,192 queries of 65,536, FP8"
    yield Result(work, *_indexer(8192, 65536, 1, fp8=True), 600e-6, quoted={"FlashInfer 0.7.8": 431e-6})


def sparse_decode() -> Iterator[Result]:
    for batch, attention, indexer in [(1, 7.1e-6, 10.2e-6), (32, 53.9e-6, 178e-6)]:
        work = f"decode at 65,536, batch {batch}"
        yield Result(f"M3 attention, {work}", *_sparse(1, 65536, batch), attention, quoted={"vLLM 0.36": attention})
        yield Result(f"M3 indexer, {work}", *_indexer(1, 65536, batch), indexer, quoted={"FlashInfer 0.7.8": indexer})


def dense() -> Iterator[Result]:
    """32 query heads and 8 KV heads of 128."""

    def sdpa(q: Tensor, k: Tensor, v: Tensor, at: ops.Paging) -> Tensor:
        batch = len(at.table)
        k, v = (cache.unflatten(1, (batch, -1)).transpose(0, 1) for cache in (k, v))
        queries = q.unflatten(0, (batch, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(queries, k, v, is_causal=not at.one_row_each, enable_gqa=True)

    for queries, context, batch, target in [(8192, 8192, 1, 1.05e-3), (1, 4096, 1, None), (1, 4096, 64, None)]:
        slots = context * batch
        inputs = [
            (
                randn(queries * batch, 32, 128),
                randn(8, slots, 128),
                randn(8, slots, 128),
                paging(queries, context, batch),
            )
            for _ in range(copies(slots * 4096))
        ]
        work = (
            f"dense attention, {f'prefill of {context:,}' if queries > 1 else f'decode at {context:,}, batch {batch}'}"
        )
        least = floor(batch * queries * (context - queries / 2) * 32 * 128 * 4, slots * 4096)
        yield Result(work, gpu_seconds(ops.attention, inputs), least, target, {"SDPA": gpu_seconds(sdpa, inputs)})
