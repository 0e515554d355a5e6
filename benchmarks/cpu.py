"""SmolLM2-135M on CPU, beside transformers and PEFT."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import samebits
from benchmarks.models import generate_ours, generate_theirs
from benchmarks.result import Result
from benchmarks.timing import wall_seconds
from samebits.check.oracle import load_oracle, oracle_scores

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generation() -> Iterator[Result]:
    model = samebits.load(SMALL, device="cpu")
    engine, oracle = samebits.Engine(model, prefix_cache=False), load_oracle(SMALL, model, model.dtype)
    for batch, length, tokens in [(8, 40, 64), (1, 40, 64), (1, 2048, 1)]:
        prompts = torch.randint(model.vocab_size, (batch, length))
        ours, theirs = (
            wall_seconds(partial(run, prompts, tokens), 3)
            for run in (partial(generate_ours, engine), partial(generate_theirs, oracle))
        )
        yield Result(f"SmolLM2-135M on CPU, {batch} x ({length:,} + {tokens})", ours, peers={"transformers": theirs})


def _our_update(trainer: samebits.Trainer, rollouts: list[samebits.Rollout]) -> None:
    examples = [samebits.Example.from_rollouts(each, advantage=i % 2 - 0.5) for i, each in enumerate(rollouts)]
    trainer.forward_backward(examples, loss="grpo")
    trainer.step()


def _their_update(adapted: Any, optimizer: torch.optim.Optimizer, ids: torch.Tensor, tokens: int) -> None:
    logits = adapted(ids[:, :-1], use_cache=False, logits_to_keep=tokens).logits
    logprobs = logits.float().log_softmax(2).gather(2, ids[:, -tokens:, None])
    advantages = (torch.arange(len(ids)) % 2 - 0.5)[:, None, None]
    (-(logprobs - logprobs.detach()).exp() * advantages).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def training() -> Iterator[Result]:
    """Scoring, and the two halves of a GRPO step with LoRA of rank 16. transformers recomputes no layer."""
    import peft

    model = samebits.load(SMALL, device="cpu")
    oracle, ids = load_oracle(SMALL, model, model.dtype), torch.randint(model.vocab_size, (1, 1024))
    peers = {"transformers": wall_seconds(partial(oracle_scores, oracle, ids[0].tolist()), 3)}
    yield Result("SmolLM2-135M on CPU, scoring of 1,024", wall_seconds(partial(model.logprobs, ids), 3), peers=peers)

    engine, trainer = samebits.Engine(model, prefix_cache=False), samebits.Trainer(model, samebits.LoRA(16))
    adapted = peft.get_peft_model(oracle, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in adapted.parameters() if weight.requires_grad], 1e-5)
    prompts = torch.randint(model.vocab_size, (8, 40))
    rollouts = engine.generate(prompts.tolist(), samebits.Sampling(max_tokens=64, ignore_eos=True), progress=False)
    ids = torch.tensor([each.prompt_ids + each.token_ids for each in rollouts])
    peers = {"PEFT": wall_seconds(partial(_their_update, adapted, optimizer, ids, 64), 3)}
    ours = wall_seconds(partial(_our_update, trainer, rollouts), 3)
    yield Result("SmolLM2-135M on CPU, update on 8 x (40 + 64)", ours, peers=peers)
    peers = {"PEFT": wall_seconds(partial(generate_theirs, adapted, prompts, 64), 3)}
    ours = wall_seconds(partial(generate_ours, engine, prompts, 64), 3)
    yield Result("SmolLM2-135M on CPU, LoRA, 8 x (40 + 64)", ours, peers=peers)
