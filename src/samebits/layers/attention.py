"""Grouped-query attention: dense, windowed, or block-sparse behind an indexer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samebits import ops
from samebits.layers.basic import Linear, Norm
from samebits.layers.batch import Batch, State, Stream, Window
from samebits.layers.weights import Op
from samebits.ops import limits


@dataclass(frozen=True)
class Index:
    """An indexer with one head for each KV head."""

    width: int
    block: int
    picks: int
    local: int

    def __post_init__(self) -> None:
        if min(self.width, self.block, self.picks) < 1 or self.local < 0:
            raise ValueError(f"the indexer's sizes must be positive: {self}")


@dataclass(frozen=True)
class AttentionSpec:
    hidden: int
    heads: int
    kv_heads: int
    width: int
    window: Window = None
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: Callable[[str, int], Norm] | None = None
    index: Index | None = None


class Part(NamedTuple):
    """One of the fused projections."""

    name: str
    heads: int
    width: int
    state: State | None = None
    rotate: bool = True


class Operands(Op):
    """Norms and rotates the projected heads, stores the keys and values, and returns the queries."""

    def __init__(self, scope: str, parts: Sequence[Part], head_norm: Callable[[str, int], Norm] | None) -> None:
        super().__init__(f"{scope} (norm and RoPE)")
        self.parts = parts
        normed = [part for part in parts if part.rotate] if head_norm else []
        self.norms = {part.name: head_norm(f"{scope}.{part.name}_norm", part.width) for part in normed if head_norm}
        self.owned = nn.ModuleList(self.norms.values())
        self.norm_settings = next(((norm.eps, norm.offset) for norm in self.norms.values()), (0.0, 0.0))

    def forward(self, projected: Tensor, stream: Stream, batch: Batch, paging: ops.Paging) -> list[Tensor]:
        heads = [
            ops.Heads(
                count,
                width,
                self.norms[name].weight if name in self.norms else None,
                rotate,
                batch.cache[state] if state else None,
            )
            for name, count, width, state, rotate in self.parts
        ]
        return ops.norm_rope_store(projected, heads, stream.cos, stream.sin, paging, *self.norm_settings)


class Indexer(Op):
    def __init__(self, scope: str, index: Index, dtype: torch.dtype) -> None:
        super().__init__(f"{scope}.indexer")
        self.index, self.k = index, State(1, index.width, dtype)

    def check_gpu(self) -> None:
        limits.check_head(self.index.width)
        limits.check_block(self.index.block)

    def forward(self, q: Tensor, batch: Batch) -> Tensor:
        index = self.index
        scores, seen = ops.block_scores(q, batch.cache[self.k], batch.pagings[None], index.block, index.local)
        return ops.topk(scores, index.picks, seen)


class Mixer(Op):
    def __init__(self, scope: str, spec: AttentionSpec, dtype: torch.dtype) -> None:
        super().__init__(f"{scope} (attention)")
        self.k, self.v = (State(spec.kv_heads, spec.width, dtype, window=spec.window) for _ in "kv")
        self.indexer = Indexer(scope, spec.index, dtype) if spec.index else None

    def check_gpu(self) -> None:
        limits.check_head(self.k.width)

    def forward(self, batch: Batch, q: Tensor, index_q: Tensor | None = None) -> Tensor:
        k, v, paging = batch.cache[self.k], batch.cache[self.v], batch.pagings[self.k.window]
        if self.indexer is None:
            return ops.attention(q, k, v, paging, self.k.window)
        return ops.block_sparse_attention(q, k, v, self.indexer(index_q, batch), paging, self.indexer.index.block)


class Attention(nn.Module):
    def __init__(self, scope: str, spec: AttentionSpec, dtype: torch.dtype) -> None:
        super().__init__()
        self.window = spec.window
        self.mix = Mixer(scope, spec, dtype)
        parts = [
            Part("q", spec.heads, spec.width),
            Part("k", spec.kv_heads, spec.width, self.mix.k),
            Part("v", spec.kv_heads, spec.width, self.mix.v, rotate=False),
        ]
        if (indexer := self.mix.indexer) is not None:
            width = indexer.index.width
            parts += [Part("indexer.q", spec.kv_heads, width), Part("indexer.k", 1, width, indexer.k)]
        self.states = [part.state for part in parts if part.state]
        columns = {f"{part.name}_proj": part.heads * part.width for part in parts}
        self.project = Linear(scope, spec.hidden, columns, dtype, spec.qkv_bias)
        self.operands = Operands(scope, parts, spec.head_norm)
        self.output = Linear(scope, spec.heads * spec.width, {"o_proj": spec.hidden}, dtype, spec.output_bias)

    def keys(self, x: Tensor, stream: Stream, batch: Batch) -> list[Tensor]:
        return self.operands(self.project(x), stream, batch, batch.pagings[self.window])

    def queries(self, queries: Sequence[Tensor], batch: Batch) -> Tensor:
        return self.output(self.mix(batch, *queries).flatten(1))
