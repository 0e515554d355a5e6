"""What a family's file provides, and the wiring that families share."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from samebits.layers.basic import Embedding, RopeTable, Rotary
from samebits.layers.block import AnyAttention, AnyNorm, Block
from samebits.layers.head import Head
from samebits.layers.mlp import MLP, MoE
from samebits.layers.weights import Packing
from samebits.models.config import Config, rope_table
from samebits.models.model import Model
from samebits.numerics import Numerics

_NUMBER = re.compile(r"(?<=\.)(\d+)(?=\.)")


@dataclass(frozen=True)
class Spelling:
    """One way in which checkpoints name a family's tensors: substitutions, in order, on our names."""

    renames: Sequence[tuple[str, str]] = ()
    packing: Packing = Packing()  # noqa: RUF009
    scales: str = "weight_scale_inv"  # in place of `weight`, for an FP8 matrix's scales

    def __call__(self, name: str) -> str:
        """The numbers of layers and experts are set aside, as there are tens of thousands of names and few kinds."""
        pieces = _NUMBER.split(name)
        return self._template("0".join(pieces[::2])).format(*pieces[1::2])

    @functools.cached_property
    def _template(self) -> Callable[[str], str]:
        @functools.cache
        def template(name: str) -> str:
            for pattern, replacement in self.renames:
                name = re.sub(pattern, replacement, name)
            return _NUMBER.sub("{}", name)

        return template


@dataclass(frozen=True)
class Family:
    model_types: Sequence[str]
    architectures: Sequence[str]
    configure: Callable[[dict[str, Any]], Config]  # from config.json
    build: Callable[[Config, torch.dtype, Numerics], Model]  # on the default device; `Model.allocate` completes it
    spellings: Sequence[Spelling] = (Spelling(),)  # the last is how transformers holds the text model in memory
    skipped: Callable[[Config], str] = lambda config: r".*\.rotary_emb\.inv_freq"  # matches tensors left unread
    official: Numerics = Numerics()  # noqa: RUF009  # what its quantized checkpoints were made for
    chat: str | None = None  # the encoder in `samebits.chat`, if checkpoints have no chat template


def decoder(
    config: Config,
    dtype: torch.dtype,
    norm: Callable[[str], AnyNorm],
    attention: Callable[[int, str], AnyAttention],
    mlp: Callable[[int, str], MLP | MoE],
    ropes: Sequence[RopeTable] = (),
) -> Model:
    """Pre-norm layers between an embedding and a head. The callables are given a layer's index and a module's name."""

    def block(layer: int) -> Block:
        scope = f"model.layers.{layer}"
        first, second = norm(f"{scope}.input_layernorm"), norm(f"{scope}.post_attention_layernorm")
        return Block(scope, first, attention(layer, f"{scope}.self_attn"), second, mlp(layer, f"{scope}.mlp"))

    ropes = ropes or [rope_table(config)]
    embed = Embedding("model.embed_tokens", config.vocab_size, config.hidden_size, dtype)
    head = Head("lm_head", embed, config.tie_word_embeddings)
    blocks = list(map(block, range(config.num_hidden_layers)))
    return Model(embed, Rotary(ropes), blocks, norm("model.norm"), head, max(rope.length for rope in ropes))
