"""Whole models through `Engine.generate` and `model.logprobs`, beside transformers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import samebits
from benchmarks.result import Result
from benchmarks.timing import wall_seconds
from samebits.check.oracle import load_oracle, oracle_scores


def _ours(engine: samebits.Engine, prompts: torch.Tensor, tokens: int) -> None:
    engine.generate(prompts.tolist(), samebits.Sampling(max_tokens=tokens, seed=0, ignore_eos=True), progress=False)


def _theirs(oracle: Any, prompts: torch.Tensor, tokens: int) -> None:
    ids, lengths = prompts.to(oracle.device), {"min_new_tokens": tokens, "max_new_tokens": tokens}
    oracle.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, pad_token_id=0, **lengths).cpu()


def _step_seconds(generate: Callable[[int], None], steps: int) -> float:
    """The time for more tokens, less the time for the first."""
    return (wall_seconds(partial(generate, 1 + steps), 3) - wall_seconds(partial(generate, 1), 3)) / steps


def m3_slice() -> Iterator[Result]:
    model = samebits.load("slice-m3")
    oracle = load_oracle("slice-m3", model, torch.bfloat16)
    engine = samebits.Engine(model, cache_tokens=150_000, prefix_cache=False)
    short, long = torch.randint(model.vocab_size, (1, 4096)), torch.randint(model.vocab_size, (1, 8192))

    peers = {"transformers": _step_seconds(partial(_theirs, oracle, short), 8)}
    ours = _step_seconds(partial(_ours, engine, short), 64)
    yield Result("M3 slice, decode step at 4,096, batch 1", ours, 1.87e-3, 2.7e-3, peers)
    peers = {"transformers": wall_seconds(partial(_theirs, oracle, long, 1), 2)}
    yield Result("M3 slice, prefill of 8,192", wall_seconds(partial(_ours, engine, long, 1)), 35e-3, 56e-3, peers)
    peers = {"transformers": wall_seconds(partial(oracle_scores, oracle, long[0].tolist()), 2)}
    yield Result("M3 slice, scoring of 8,192", wall_seconds(partial(model.logprobs, long)), 60e-3, None, peers)
    del oracle

    longest = torch.randint(model.vocab_size, (1, 131072))
    yield Result("M3 slice, prefill of 131,072", wall_seconds(partial(_ours, engine, longest, 1), 1))
    # The prefix cache keeps the prompts' prefill out of the timed runs. Nearly every expert is read in each step.
    engine = samebits.Engine(model, cache_tokens=600_000)
    ours = _step_seconds(partial(_ours, engine, torch.randint(model.vocab_size, (64, 4097))), 32)
    least = (
        sum(weight.nbytes for weight in model.parameters()) - model.embed.weight.nbytes + 64 * 4 * 5 * 2**20
    ) / 3e12
    yield Result("M3 slice, decode step at 4,096, batch 64", ours, least, 1.5 * least)


def cpu() -> Iterator[Result]:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = samebits.load(name, device="cpu")
    engine, oracle = samebits.Engine(model, prefix_cache=False), load_oracle(name, model, model.dtype)
    for batch, length, tokens in [(8, 40, 64), (1, 40, 64), (1, 2048, 1)]:
        prompts = torch.randint(model.vocab_size, (batch, length))
        ours, theirs = (
            wall_seconds(partial(run, prompts, tokens), 3) for run in (partial(_ours, engine), partial(_theirs, oracle))
        )
        yield Result(f"SmolLM2-135M on CPU, {batch} x ({length:,} + {tokens})", ours, peers={"transformers": theirs})
