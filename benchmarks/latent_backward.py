"""Token-sparse attention's backward pass, from the output's gradient to tensors, and the lightning indexer's loss."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.result import Result, floor
from benchmarks.timing import backward_seconds, eager_seconds, randn
from samebits import ops
from samebits.ops.lightning_loss import lightning_loss


class Kind(NamedTuple):
    rope: int
    every: int
    window: int | None
    picks: int | None


GLM, V4 = Kind(64, 1, None, 2048), Kind(0, 4, 128, 512)
KINDS = {"GLM": GLM, "V4 ratio 4": V4, "V4 ratio 128": Kind(0, 128, 128, None)}
# name: queries, context, sequences
SHAPES = {
    "4,096 of 32,768": (4096, 32768, 1),
    "first 4,096": (4096, 4096, 1),
    "8,192 of 131,072": (8192, 131072, 1),
    "500 x 16": (16, 16, 500),
}


def _keys(kind: Kind, queries: int, context: int, sequences: int) -> list[ops.Keys]:
    """Every query picks at random. A window's cache holds only the pages that it reads."""
    pages = -(-context // 128)

    def keys(held: int, every: int, window: int | None) -> ops.Keys:
        table = [[0] * (pages - held) + row for row in torch.randperm(sequences * held).view(-1, held).tolist()]
        at = ops.Paging.build([range(context - queries, context)] * sequences, table, 128, "cuda")
        return ops.Keys(randn(1, sequences * held * 128 // every, 512 + kind.rope).requires_grad_(), at, every, window)

    last = keys(pages, kind.every, None)
    if kind.picks:
        scores = torch.rand(queries * sequences, context // kind.every, device="cuda")
        last = last._replace(picks=ops.topk(scores, kind.picks, (last.paging.positions + 1) // kind.every))
    return [keys(min(pages, queries // 128 + 1), 1, kind.window), last] if kind.window else [last]


def _attend(kind: Kind, keys: list[ops.Keys]) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, Tensor]:
    """q, q_rope, the sink, the output and its log-sum-exp."""
    rows = len(keys[0].paging.positions)
    q, q_rope = randn(rows, 64, 512).requires_grad_(), randn(rows, 64, 64).requires_grad_() if kind.rope else None
    sink = torch.randn(64, device="cuda", requires_grad=True) if kind.window else None
    return q, q_rope, sink, *ops.token_sparse_attention(q, keys, 0.04, q_rope=q_rope, sink=sink, return_lse=True)


def _attention(work: str, kind: Kind, shape: tuple[int, int, int]) -> Result:
    keys = _keys(kind, *shape)
    *inputs, out, _ = _attend(kind, keys)
    pairs = sum(int(((each.paging.positions + 1) // each.every).clamp(max=each.most).sum()) for each in keys)
    leaves = [each for each in (*inputs, *(each.cache for each in keys)) if isinstance(each, Tensor)]
    return Result(work, backward_seconds(out, leaves), floor(pairs * 128 * (2560 + 3 * kind.rope), 4 * out.nbytes))


def attention() -> Iterator[Result]:
    """64 heads. The targets' V4 has an entry for each token, four times as many as the model."""
    for name, kind, target, exact, inexact in [
        ("GLM", GLM, 13e-3, 40.2e-3, 15.3e-3),
        ("V4", V4._replace(every=1), 3.6e-3, 11.7e-3, 4.02e-3),
    ]:
        result = _attention(f"{name} backward, 4,096 of 32,768", kind, (4096, 32768, 1))
        result.target, result.quoted = target, {"cuDNN, deterministic": exact, "cuDNN, inexact": inexact}
        yield result
    for name, kind in KINDS.items():
        for label, shape in list(SHAPES.items())[kind == GLM :]:
            yield _attention(f"{name} backward, {label}", kind, shape)
    for context in 13107, 131072:
        yield _attention(f"dense MLA backward, 512 of {context:,}", GLM._replace(picks=None), (512, context, 1))


def _loss(kind: Kind, heads: int, shape: tuple[int, int, int]) -> float:
    keys = _keys(kind, *shape)
    q, q_rope, _, _, lse = _attend(kind, keys)
    leaves = randn(len(q), heads, 128), randn(len(q), heads).float(), randn(*keys[-1].cache.shape[:2], 128)
    index_q, weights, cache = (each.requires_grad_() for each in leaves)
    operands = index_q, weights, keys[-1]._replace(cache=cache), q, keys[-1], 0.04, lse
    return eager_seconds(lambda: torch.autograd.grad(lightning_loss(*operands, q_rope=q_rope).sum(), leaves))


def loss() -> Iterator[Result]:
    """Forward and backward together."""
    for name, kind, heads in ("GLM", GLM, 32), ("V4", V4, 64):
        for label in "4,096 of 32,768", "first 4,096":
            yield Result(f"{name} indexer loss, {label}", _loss(kind, heads, SHAPES[label]))
    yield Result("GLM indexer loss, dense, first 4,096", _loss(GLM._replace(picks=None), 32, SHAPES["first 4,096"]))
