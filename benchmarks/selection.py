"""Exact top-k of normally distributed fp32 scores. torch.topk is timed without lengths and without sorting."""

from collections.abc import Iterator

import torch

from benchmarks.result import Result, floor
from benchmarks.timing import copies, gpu_seconds
from samebits import ops


def _topk(rows: int, width: int, k: int, causal: bool = False, target: float | None = None, **quoted: float) -> Result:
    """With `causal`, the rows are the last of a sequence of `width`, and each sees one score more."""
    lengths = torch.arange(width - rows + 1, width + 1, dtype=torch.int32, device="cuda") if causal else None
    inputs = [(torch.randn(rows, width, device="cuda"), k, lengths) for _ in range(copies(rows * width * 4))]
    read = rows * width if lengths is None else int(lengths[lengths > k].sum())
    work = f"top {k:,} of {width:,}, {rows:,} {'causal ' * causal}row{'s' * (rows > 1)}"
    peers = {"torch.topk": gpu_seconds(lambda scores, k, _: scores.topk(k, sorted=False), inputs)}
    return Result(work, gpu_seconds(ops.topk, inputs), floor(moved=4 * (read + rows * k)), target, peers, quoted)


def sampling() -> Iterator[Result]:
    """A vocabulary of 200,064. The logits' spread of 5 leaves hundreds of tokens within top-p."""
    for rows in (1, 64):
        logits, one = torch.randn(rows, 200064, device="cuda") * 5, torch.ones(rows, device="cuda")
        for name, top_k, top_p in [("unfiltered", 0, 1), ("top-k 50", 50, 1), ("top-p 0.95", 0, 0.95)]:
            filters = None if name == "unfiltered" else ops.Filters(one.int() * top_k, one * top_p, one * 0)
            seconds = gpu_seconds(ops.sample, [(logits, one, one.long(), one.int(), filters)])
            yield Result(f"sampling, {name}, rows: {rows}", seconds)


def topk() -> Iterator[Result]:
    yield _topk(4096, 32768, 512, target=280e-6, FlashInfer=286e-6)
    yield _topk(4096, 32768, 2048, target=370e-6, DeepSelect=739e-6)
    for rows, width, k, peer in [(32, 131072, 512, 23.8e-6), (32, 131072, 2048, 46.5e-6), (128, 16384, 16, 10.7e-6)]:
        yield _topk(rows, width, k, target=peer, DeepSelect=peer)
    for rows, width in [(1, 8192), (1, 131072), (8192, 8192)]:
        yield _topk(rows, width, 2048, causal=True)
    for rows, width, k in [(8192, 2048, 512), (2048, 131072, 2048), (32768, 512, 16)]:
        yield _topk(rows, width, k)
