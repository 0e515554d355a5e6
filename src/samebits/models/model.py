"""A decoder-only language model."""

import math
import numbers
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from samebits import ops
from samebits.layers.basic import Embedding, Rotary
from samebits.layers.batch import Batch, State, Stream, page_size
from samebits.layers.block import AnyNorm, Block
from samebits.layers.weights import Op, Packing, Slot
from samebits.numerics import Numerics
from samebits.ops.backend import exact_settings
from samebits.ops.paging import upload

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-6, 1e6
_SEQUENCES_IN_PACK = 512  # each takes at least a page


class Model(nn.Module):
    """What `samebits.load` returns."""

    def __init__(
        self, embed: Embedding, rotary: Rotary, blocks: Sequence[Block], norm: AnyNorm, head: Embedding, max_length: int
    ) -> None:
        super().__init__()
        self.embed, self.rotary, self.norm, self.head = embed, rotary, norm, head
        self.blocks = list(blocks)
        self.layers = nn.ModuleList(blocks)
        self.max_length = max_length
        self.vocab_size, self.device, self.dtype = len(embed.weight), embed.weight.device, embed.weight.dtype
        self.states: list[State] = [state for block in blocks for state in block.states]
        self.tokenizer: Any = None
        self.stop_tokens: frozenset[int] = frozenset()
        self.numerics = Numerics()
        self.chat: str | None = None

    def _apply(self, fn: Any, recurse: bool = True) -> NoReturn:
        raise TypeError(
            "a model cannot be moved or cast, as some of it must stay fp32; give device= and dtype= to load"
        )

    def ops(self) -> Iterator[Op]:
        return (module for module in self.modules() if isinstance(module, Op))

    def slots(self, packing: Packing) -> dict[str, Slot]:
        return {name: slot for op in self.ops() for name, slot in op.slots(packing).items()}

    def enter(self, batch: Batch) -> Stream:
        return Stream(self.embed(batch.token_ids), None, self.rotary(batch.positions))

    def leave(self, stream: Stream) -> Tensor:
        return self.norm.enter(stream).branch

    def forward(self, batch: Batch) -> Tensor:
        """The head's input for each row. Nothing in here waits for the device."""
        stream = self.enter(batch)
        for block in self.blocks:
            stream = block(stream, batch)
        return self.leave(stream)

    def check_tokens(self, tokens: Iterable[int], what: str) -> list[int]:
        """`tokens` as a list, if the model can take them."""
        try:
            if isinstance(tokens, bytes | Set | Mapping):
                raise TypeError
            ids = list(map(operator.index, tokens.tolist() if isinstance(tokens, Tensor) else tokens))
        except TypeError:
            raise ValueError(f"{what} must be a list of integer token ids") from None
        if not ids:
            raise ValueError(f"{what} is empty")
        if len(ids) > self.max_length:
            raise ValueError(f"{what} is too long: it has {len(ids)} tokens, and the model takes {self.max_length}")
        for token in min(ids), max(ids):
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"{what} has token id {token}, out of range for a vocabulary of {self.vocab_size}")
        return ids

    def logprobs(
        self,
        sequences: Iterable[Iterable[int]],
        temperature: float | Sequence[float] = 1.0,
        *,
        chunk_tokens: int | None = None,
    ) -> list[Tensor]:
        """For each sequence of token ids, the log-prob of every token after the first: fp32, on the CPU.

        `temperature` is one number, or one for each sequence. `chunk_tokens` bounds the rows in flight (8,192 on a
        GPU, 1,024 on CPU); like the choice of batch mates, it changes no bit.
        """
        checked = [self.check_tokens(tokens, f"sequence {i}") for i, tokens in enumerate(sequences)]
        heats = [temperature] * len(checked) if not isinstance(temperature, Iterable) else list(temperature)
        if len(heats) != len(checked):
            raise ValueError(f"got {len(heats)} temperatures for {len(checked)} sequences")
        for heat in heats:
            check_temperature(heat, "temperature")
        size = batch_tokens(chunk_tokens, self.device, "chunk_tokens")
        scores = [torch.empty(0, dtype=torch.float32, device="cpu") for _ in checked]
        with torch.no_grad(), exact_settings(self.device):
            for pack in _packs([len(tokens) - 1 for tokens in checked], size):
                values = self._score([checked[i] for i in pack], [heats[i] for i in pack], size).cpu()
                for i, own in zip(pack, values.split([len(checked[i]) - 1 for i in pack]), strict=True):
                    scores[i] = own.clone()
        return scores

    def _score(self, sequences: list[list[int]], heats: list[float], size: int) -> Tensor:
        """Goes layer by layer, so that only one layer's keys exist at a time."""
        page, lengths = page_size(self.states, self.device), [len(tokens) - 1 for tokens in sequences]
        firsts = [0, *accumulate(math.ceil(length / page) for length in lengths)]
        pages = list(map(range, firsts, firsts[1:]))
        inputs, targets, heat = upload(
            [
                np.fromiter(chain.from_iterable(tokens[:-1] for tokens in sequences), np.int32),
                np.fromiter(chain.from_iterable(tokens[1:] for tokens in sequences), np.int32),
                np.repeat(np.array(heats, np.float32), lengths),
            ],
            self.device,
        )
        whole = [range(length) for length in lengths]
        chunks = [whole] if len(whole) > 1 else [[whole[0][first : first + size]] for first in whole[0][::size]]
        windows = [state.window for state in self.states]
        batches = [
            Batch(tokens, dict.fromkeys(windows, ops.Paging.build(spans, pages, page, self.device)), {})
            for spans, tokens in zip(chunks, inputs.split(size), strict=True)
        ]
        streams = [self.enter(batch) for batch in batches]
        for block in self.blocks:
            cache = {state: state.allocate(firsts[-1] * page, self.device) for state in block.states}
            for i, batch in enumerate(batches):
                streams[i] = block(streams[i], replace(batch, cache=cache))
        rest = zip(streams, targets[:, None].split(size), heat.split(size), strict=True)
        return torch.cat([ops.linear_logprobs(self.leave(s), self.head.weight, *more)[:, 0] for s, *more in rest])


def check_temperature(value: Any, what: str) -> None:
    if not (isinstance(value, numbers.Real) and MIN_TEMPERATURE <= float(value) <= MAX_TEMPERATURE):
        raise ValueError(f"{what} must be from {MIN_TEMPERATURE:g} to {MAX_TEMPERATURE:g}, not {value!r}")


def batch_tokens(given: int | None, device: torch.device, what: str) -> int:
    """The most rows in one forward pass."""
    if given is None:
        return 1024 if device.type == "cpu" else 8192
    return check_count(given, what)


def check_count(value: Any, what: str) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{what} must be a positive integer, not {value!r}")
    return int(value)


def _packs(rows: Sequence[int], size: int) -> Iterator[list[int]]:
    """Indices of sequences that together have at most `size` rows. A longer one goes alone."""
    pack: list[int] = []
    total = 0
    for i, count in enumerate(rows):
        if pack and (total + count > size or len(pack) == _SEQUENCES_IN_PACK):
            yield pack
            pack, total = [], 0
        if count:
            pack.append(i)
            total += count
    if pack:
        yield pack
