"""`Engine` and `Trainer` at sizes that nothing was tuned on."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

import samebits
from benchmarks.result import Result
from benchmarks.timing import wall_seconds

MODELS = "v4", "glm", "m3", "v4-flash"
_STEPS = 24


class Case(NamedTuple):
    work: str
    run: Callable[[], object]
    steps: int = 1  # the time is given for one of them


def _prompts(model: samebits.Model) -> dict[str, list[list[int]]]:
    def drawn(*lengths: int) -> list[list[int]]:
        return [torch.randint(model.vocab_size, (length,)).tolist() for length in lengths]

    dice = random.Random(0)
    short, mixed = [dice.randint(10, 70) for _ in range(1000)], [int(20 * 600 ** dice.random()) for _ in range(23)]
    return {
        "1 x 131": drawn(131),
        "1 x 1,310": drawn(1310),
        "1 x 13,107": drawn(13107),
        # Every row picks the same experts, and index scores tie or nearly so.
        "1 x 13,107 of one token": [[7] * 13107],
        f"1,000 short, {sum(short):,} in all": drawn(*short),
        f"23 of {min(mixed)} to {max(mixed):,}, {sum(mixed):,} in all": drawn(*mixed),
    }


def _generate(engine: samebits.Engine, prompts: list[list[int]], tokens: int) -> None:
    engine.generate(prompts, samebits.Sampling(max_tokens=tokens, seed=0, ignore_eos=True), progress=False)


def _decodes(model: samebits.Model, shapes: list[tuple[int, int]], note: str = "") -> Iterator[Case]:
    """The prefix cache has all but the last token of each prompt."""
    engine = samebits.Engine(model, cache_tokens=140_000)
    for count, length in shapes:
        prompts = torch.randint(model.vocab_size, (count, length)).tolist()
        yield Case(f"decode{note}, {count} x {length:,}", partial(_generate, engine, prompts, _STEPS), _STEPS)


def _step(trainer: samebits.Trainer, examples: list[samebits.Example]) -> None:
    trainer.forward_backward(examples)
    trainer.step()


def cases(model: samebits.Model) -> Iterator[Case]:
    prompts, engine = _prompts(model), samebits.Engine(model, cache_tokens=60_000, prefix_cache=False)
    for name, some in prompts.items():
        yield Case(f"prefill, {name}", partial(_generate, engine, some, 1))
    del engine
    yield from _decodes(model, [(3, 1025), (37, 1025), (201, 257), (1, 130_945)])
    trainer = samebits.Trainer(model, samebits.LoRA(16))
    yield from _decodes(model, [(3, 1025), (37, 1025)], " with LoRA")
    for name, some in prompts.items():
        yield Case(f"LoRA step, {name}", partial(_step, trainer, list(map(samebits.Example, some))))


def sliced(family: str) -> Iterator[Result]:
    for work, run, steps in cases(samebits.load(f"slice-{family}")):
        yield Result(f"slice-{family}, {work}", wall_seconds(run, 1) / steps)
