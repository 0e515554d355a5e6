"""Shows that training learns, and draws the curves: `python -m benchmarks.learning`."""

import argparse
import random
import statistics
from collections.abc import Iterator
from pathlib import Path

import samebits
from benchmarks.chart import Panel, svg
from benchmarks.kept import kept_share
from examples import grpo
from samebits.runs.grpo import advantages

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPARSE = ("tiny-m3", "tiny-glm", "tiny-v4")
LENGTH = 192  # their indexers keep 48, 24 and 96 positions


def random_ids(rng: random.Random, count: int, length: int) -> list[list[int]]:
    """From 8 tokens, as a random model's attention over all 512 is too irregular for a small indexer to predict."""
    return [[rng.randrange(8) for _ in range(length)] for _ in range(count)]


def sparse_grpo(name: str, steps: int, device: str | None = None, prompts: int = 1) -> Iterator[tuple[float, int]]:
    """Each step's reward and mismatches. The reward is the share of tokens in the lowest quarter of the vocabulary."""
    model, rng, group = samebits.load(name, device=device), random.Random(0), 8
    engine = samebits.Engine(model, cache_tokens=8192)
    trainer = samebits.Trainer(model, samebits.LoRA(targets=["attention", "mlp", "shared_experts", "head"]), lr=1e-2)
    length = max(op.keeps for op in model.ops) + 16  # so every sampled token has had keys dropped
    for step in range(steps):
        sampling = samebits.Sampling(max_tokens=24, n=group, seed=step, ignore_eos=True)
        rollouts = engine.generate(random_ids(rng, prompts, length), sampling, progress=False)
        rewards = [statistics.mean(token < 128 for token in rollout.token_ids) for rollout in rollouts]
        pushes = [x for first in range(0, len(rewards), group) for x in advantages(rewards[first : first + group])]
        result = trainer.forward_backward(map(samebits.Example.from_rollouts, rollouts, pushes), "grpo")
        trainer.step()
        yield statistics.mean(rewards), result.mismatches


def indexer_training(
    name: str, warmup: int, sparse: int, every: int, device: str | None = None, batch: int = 2
) -> Iterator[tuple[int, float, float]]:
    """The step, the share of dense attention that the selection keeps on held-out tokens, and the most that it could.

    Only the indexers learn, so the share cannot rise because attention has moved towards the selection.
    """
    model, rng = samebits.load(name, device=device), random.Random(0)
    held_out = random_ids(rng, 4, LENGTH)
    loss = samebits.IndexerLoss(warmup=True)
    trainer = samebits.Trainer(model, samebits.LoRA(targets=()), lr=1e-2, indexer_loss=loss)
    yield 0, *kept_share(model, held_out)
    for step in range(1, warmup + sparse + 1):
        trainer.indexer_loss = samebits.IndexerLoss(warmup=step <= warmup)
        trainer.forward_backward(map(samebits.Example, random_ids(rng, batch, LENGTH)))
        trainer.step(1e-2 if step <= warmup else 3e-3)
        if step % every == 0:
            yield step, *kept_share(model, held_out)


def _rewards(title: str, histories: dict[str, list[tuple[float, int]]]) -> Panel:
    mismatches = sum(count for history in histories.values() for _, count in history)
    for name, history in histories.items():
        print(f"{title}, {name}: reward", *(f"{reward:.2f}" for reward, _ in history))
    if mismatches:
        raise SystemExit(f"{title}: {mismatches} log-probs differ between sampler and trainer")
    curves = {name: [(i, reward) for i, (reward, _) in enumerate(each, 1)] for name, each in histories.items()}
    return Panel(title, "mean reward; 0 mismatches at every step", curves)


def _shares(warmup: int, sparse: int) -> Panel:
    curves = {}
    for name in SPARSE:
        points = list(indexer_training(name, warmup, sparse, every=10))
        print(f"{name}: kept", *(f"{kept:.3f}" for _, kept, _ in points), f"of at most {points[-1][2]:.3f}", flush=True)
        curves[name] = [(step, kept) for step, kept, _ in points]
    return Panel("Indexer training", "share of dense attention kept", curves, (warmup, "warm-up", "sparse"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/learning.svg"))
    out = parser.parse_args().out
    panels = [
        _rewards("GRPO on SmolLM2-135M", {f"seed {seed}": grpo.train(SMOLLM, 8, 4, 8, seed) for seed in range(3)}),
        _rewards("GRPO on sparse models", {name: list(sparse_grpo(name, 24)) for name in SPARSE}),
        _shares(60, 40),
    ]
    out.write_text(svg(panels), "utf-8")
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
