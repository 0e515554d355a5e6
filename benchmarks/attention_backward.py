"""Attention's backward pass, from the output's gradient to dQ, dK and dV as tensors, and M3's indexer loss."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.attention import independent_picks
from benchmarks.result import Result, floor
from benchmarks.timing import backward_seconds, eager_seconds, randn
from samebits import ops
from samebits.ops.block_loss import block_loss

# name: queries, context, sequences
SHAPES = {"8,192 tokens": (8192, 8192, 1), "8,192 of 131,072": (8192, 131072, 1), "500 x 16 tokens": (16, 16, 500)}


def _operands(heads: int, kv_heads: int, queries: int, context: int, sequences: int) -> tuple[list[Tensor], ops.Paging]:
    pages = torch.randperm(sequences * -(-context // 128)).view(sequences, -1)
    at = ops.Paging.build([range(context - queries, context)] * sequences, pages.tolist(), 128, "cuda")
    tensors = randn(queries * sequences, heads, 128), *(randn(kv_heads, pages.numel() * 128, 128) for _ in "kv")
    return [tensor.requires_grad_() for tensor in tensors], at


def _picks(at: ops.Paging) -> Tensor:
    return independent_picks(replace(at, longest=max(at.longest, 2048)))


def dense() -> Iterator[Result]:
    """32 query heads and 8 KV heads of 128."""
    for name, shape in SHAPES.items():
        inputs, at = _operands(32, 8, *shape)
        least = floor(int((at.positions + 1).sum()) * 32 * 128 * 10, 4 * inputs[0].nbytes)
        result = Result(f"dense backward, {name}", backward_seconds(ops.attention(*inputs, at), inputs), least)
        if shape == (8192, 8192, 1):
            q, k, v = inputs
            out = F.scaled_dot_product_attention(
                q.transpose(0, 1)[None], k[None], v[None], is_causal=True, enable_gqa=True
            )
            result.target, result.peers = 4.0e-3, {"SDPA, inexact": backward_seconds(out, inputs)}
        yield result


def sparse() -> Iterator[Result]:
    """M3's shape, with independent picks."""
    for name, shape in SHAPES.items():
        inputs, at = _operands(64, 4, *shape)
        picks = _picks(at)
        out, lse = ops.block_sparse_attention(*inputs, picks, at, 128, return_lse=True)
        keys = int((at.positions[:, None, None] + 1 - picks * 128).clamp(max=128)[picks >= 0].sum())
        result = Result(
            f"M3 backward, {name}", backward_seconds(out, inputs), floor(keys * 16 * 128 * 10, 4 * out.nbytes)
        )
        if shape == (8192, 8192, 1):
            result.target, result.quoted = 5.7e-3, {"fla 0.6.2, inexact": 11.4e-3}
        yield result
        yield Result(f"M3 indexer loss and backward, {name}", _loss(*inputs[:2], lse, picks, at))


def _loss(q: Tensor, k: Tensor, lse: Tensor, picks: Tensor, at: ops.Paging) -> float:
    index = randn(len(q), 4, 128).requires_grad_(), randn(1, *k.shape[1:]).requires_grad_()
    return eager_seconds(lambda: torch.autograd.grad(block_loss(*index, q, k, lse, picks, at, 128).sum(), index))
