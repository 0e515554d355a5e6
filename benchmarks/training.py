"""LoRA training on the slices, beside transformers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import samebits
from benchmarks.result import Result
from benchmarks.timing import wall_seconds
from samebits.check.oracle import load_oracle

# name: floor and target of a forward and backward pass over 4,096 tokens
SLICES = {"m3": (91e-3, 155e-3), "glm": (109e-3, 190e-3), "v4": (58e-3, 110e-3)}


def _pass(trainer: samebits.Trainer, examples: list[samebits.Example], step: bool = False) -> None:
    trainer.forward_backward(examples)
    trainer.step() if step else trainer.zero_grad()
    torch.cuda.synchronize()


def _theirs(oracle: Any, ids: torch.Tensor) -> None:
    oracle(ids, labels=ids, use_cache=False).loss.backward()
    oracle.zero_grad()
    torch.cuda.synchronize()


def sliced(family: str) -> Iterator[Result]:
    name, model = f"slice-{family}", samebits.load(f"slice-{family}")

    def examples(count: int, length: int) -> list[samebits.Example]:
        return list(map(samebits.Example, torch.randint(model.vocab_size, (count, length + 1))))

    oracle = load_oracle(name, model, torch.bfloat16).train()
    oracle.gradient_checkpointing_enable({"use_reentrant": False})
    for key, weight in oracle.named_parameters():
        weight.requires_grad_("self_attn" in key and "indexer" not in key)
    ids = torch.randint(model.vocab_size, (1, 4096), device=model.device)
    peers = {"transformers": wall_seconds(partial(_theirs, oracle, ids), 1)}
    del oracle

    trainer = samebits.Trainer(model, samebits.LoRA(16))
    ours = wall_seconds(partial(_pass, trainer, examples(1, 4096)))
    yield Result(f"{name}, forward + backward, 4,096", ours, *SLICES[family], peers)
    for count, length in (1, 4096), (64, 127), (1, 32768), (1, 131072):
        torch.cuda.reset_peak_memory_stats()
        step = partial(_pass, trainer, examples(count, length), True)
        ours = wall_seconds(step, 1 if length > 4096 else 3)
        yield Result(f"{name}, step, {count} x {length:,}, {torch.cuda.max_memory_allocated() / 2**30:.0f} GiB", ours)
    for what, targets, loss in [("routed experts", ("experts",), None), ("indexer loss", (), samebits.IndexerLoss())]:
        model.unload_adapter()
        lora = samebits.LoRA(16, targets=(*samebits.LoRA().targets, *targets))
        ours = wall_seconds(
            partial(_pass, samebits.Trainer(model, lora, indexer_loss=loss), examples(1, 4096), True), 3
        )
        yield Result(f"{name}, step, 1 x 4,096, {what}", ours)
