"""How much of dense attention an indexer's selection keeps, computed in float64 apart from the indexer's loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import samebits
from samebits import ops
from samebits.layers.attention import Mixer
from samebits.layers.batch import Batch, State
from samebits.layers.compressed import Joint
from samebits.layers.latent import Absorbed

Choice = tuple[Tensor, ...] | None  # the arguments of `_kept`, from a layer that has an indexer


@torch.no_grad()
def kept_share(model: samebits.Model, sequences: Sequence[Sequence[int]]) -> tuple[float, float]:
    """The share that is kept, and that which the best choice of as many would keep.

    Both are means over layers and over the queries that have to drop something. Forward hooks see each attention's
    queries and keys. LoRA on `kv_b_proj` is not accounted for.
    """
    shares: list[Tensor] = []

    def watch(module: Mixer | Absorbed | Joint, inputs: tuple[Any, ...], _: object) -> None:
        if found := _READERS[type(module)](module, *inputs):
            shares.append(_kept(*found))

    hooks = [op.register_forward_hook(watch) for op in model.ops if type(op) in _READERS]
    try:
        for sequence in sequences:  # alone and whole, so that a row's index is its position
            model.logprobs([sequence], chunk_tokens=len(sequence))
    finally:
        for hook in hooks:
            hook.remove()
    kept, best = torch.cat(shares).mean(0).tolist()
    return kept, best


def _kept(mass: Tensor, picks: Tensor, forced: Tensor | int = 0) -> Tensor:
    """`mass [..., choices]` is the attention on each thing that can be picked. Returns `[queries, 2]`."""
    best = (mass + forced).topk(picks.shape[-1]).indices
    drops = (mass > 0).sum(-1) > picks.shape[-1]
    both = torch.stack([mass[drops].gather(1, each[drops].long()).sum(1) for each in (picks, best)], 1)
    return both / mass[drops].sum(1, keepdim=True)


def _logits(q: Tensor, state: State, batch: Batch, scale: float) -> Tensor:
    """`[rows, KV heads, heads of each, entries]`, with -inf for entries that a row cannot see yet."""
    keys = ops.unpack(batch.cache[state])[:, : len(q) // state.every].double()
    logits = torch.einsum("rghw,gew->rghe", q.double().unflatten(1, (len(keys), -1)), keys) * scale
    ends = (torch.arange(keys.shape[1], device=q.device) + 1) * state.every - 1
    return logits.masked_fill(ends > batch.positions[:, None, None, None], -torch.inf)


def _blocks(module: Mixer, batch: Batch, q: Tensor, index_q: Tensor | None = None) -> Choice:
    if module.indexer is None:
        return None
    mass, index = _logits(q, module.k, batch, q.shape[2] ** -0.5).softmax(3).mean(2), module.indexer.index
    mass = torch.stack([each.sum(2) for each in mass.split(index.block, 2)], 2)
    behind = batch.positions[:, None, None] // index.block - torch.arange(mass.shape[2], device=q.device)
    return mass, module.indexer(index_q, batch), (behind >= 0) & (behind < index.local)


def _tokens(module: Absorbed, q: Tensor, q_rope: Tensor, picks: Tensor | None, indexed: Any, batch: Batch) -> Choice:
    if indexed is None or picks is None:
        return None
    q = torch.cat([torch.einsum("rhn,hln->rhl", q.double(), module.to_latent.double()), q_rope], 2)
    return _logits(q, module.kv, batch, module.spec.scale).softmax(3).mean((1, 2)), picks


def _entries(module: Joint, q: Tensor, indexed: Any, rope: object, batch: Batch) -> Choice:
    """The window and the sink are in each head's softmax, but not in the share, as they are never dropped."""
    if indexed is None or module.entries is None:
        return None
    far, near = (_logits(q, state, batch, q.shape[2] ** -0.5)[:, 0] for state in (module.entries, module.recent))
    behind = batch.positions[:, None, None] - batch.positions
    near, sinks = near.masked_fill(behind >= module.spec.window, -torch.inf), module.sinks.expand(len(q), -1)
    mass = torch.cat([far, near, sinks[..., None]], 2).softmax(2).mean(1)[:, : far.shape[2]]
    return mass, indexed.indexer(indexed.q, indexed.weights, batch)


_READERS: dict[type, Any] = {Mixer: _blocks, Absorbed: _tokens, Joint: _entries}
