"""Whole models through `Engine.generate` and `model.logprobs`, beside transformers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import samebits
from benchmarks.result import BYTES_A_SECOND, FLOPS, Result
from benchmarks.timing import wall_seconds
from samebits.check.oracle import load_oracle, oracle_scores


def generate_ours(engine: samebits.Engine, prompts: torch.Tensor, tokens: int) -> None:
    engine.generate(prompts.tolist(), samebits.Sampling(max_tokens=tokens, seed=0, ignore_eos=True), progress=False)


def generate_theirs(oracle: Any, prompts: torch.Tensor, tokens: int) -> None:
    ids, lengths = prompts.to(oracle.device), {"min_new_tokens": tokens, "max_new_tokens": tokens}
    oracle.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, pad_token_id=0, **lengths).cpu()


def _step_seconds(generate: Callable[[int], None], steps: int) -> float:
    """The time for more tokens, less the time for the first."""
    return (wall_seconds(partial(generate, 1 + steps), 3) - wall_seconds(partial(generate, 1), 3)) / steps


# name: floor and target of a decode step, then of a prefill; and the index format to time beside FP8 KV
SLICES = {
    "m3": (1.87e-3, 2.7e-3, 35e-3, 56e-3, "fp8"),
    "glm": (1.93e-3, 2.8e-3, 51e-3, 82e-3, "fp8"),
    "v4": (1.14e-3, 1.7e-3, 27e-3, 45e-3, "mxfp4"),
}


def sliced(family: str) -> Iterator[Result]:
    name, (step_floor, step_target, floor, target, index) = f"slice-{family}", SLICES[family]
    model = samebits.load(name)
    oracle = load_oracle(name, model, torch.bfloat16)
    engine = samebits.Engine(model, cache_tokens=150_000, prefix_cache=False)
    short, long, longest = (torch.randint(model.vocab_size, (1, length)) for length in (4096, 8192, 131072))

    peers = {"transformers": _step_seconds(partial(generate_theirs, oracle, short), 8)}
    ours = _step_seconds(partial(generate_ours, engine, short), 64)
    yield Result(f"{name}, decode step at 4,096, batch 1", ours, step_floor, step_target, peers)
    peers = {"transformers": wall_seconds(partial(generate_theirs, oracle, long, 1), 1)}
    yield Result(
        f"{name}, prefill of 8,192", wall_seconds(partial(generate_ours, engine, long, 1)), floor, target, peers
    )
    peers = {"transformers": wall_seconds(partial(oracle_scores, oracle, long[0].tolist()), 1)}
    ours = wall_seconds(partial(model.logprobs, long))
    yield Result(f"{name}, scoring of 8,192", ours, floor + 8192 * model.head.weight.nbytes / FLOPS, None, peers)
    del oracle
    yield Result(f"{name}, prefill of 131,072", wall_seconds(partial(generate_ours, engine, longest, 1), 1))

    # The prefix cache keeps the prompts' prefill out of the timed runs. Nearly every expert is read in each step.
    engine = samebits.Engine(model, cache_tokens=600_000)
    ours = _step_seconds(partial(generate_ours, engine, torch.randint(model.vocab_size, (64, 4097))), 32)
    least = (sum(weight.nbytes for weight in model.parameters()) - model.embed.weight.nbytes) / BYTES_A_SECOND
    yield Result(f"{name}, decode step at 4,096, batch 64", ours, least, 1.5 * least)

    samebits.Trainer(model, samebits.LoRA(16))
    engine = samebits.Engine(model, cache_tokens=10_000, prefix_cache=False)
    yield Result(
        f"{name}, LoRA, decode step, batch 1", _step_seconds(partial(generate_ours, engine, short), 64), step_floor
    )
    yield Result(f"{name}, LoRA, prefill of 8,192", wall_seconds(partial(generate_ours, engine, long, 1)), floor)

    model = samebits.load(name, numerics=samebits.Numerics(kv="fp8", index=index))
    engine = samebits.Engine(model, cache_tokens=10_000, prefix_cache=False)
    yield Result(
        f"{name}, rounded, decode step, batch 1", _step_seconds(partial(generate_ours, engine, short), 64), step_floor
    )
    yield Result(f"{name}, rounded, prefill of 8,192", wall_seconds(partial(generate_ours, engine, long, 1)), floor)
