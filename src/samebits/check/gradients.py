"""Rollouts from a trained adapter against the training pass, and its gradients under other batchings."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from samebits.check.paths import Comparison, Row, count_differing
from samebits.engine import Sampling
from samebits.models.model import BASE
from samebits.train import Example, IndexerLoss, LoRA, Trainer

_NAME = "check"
_UNRECOMPUTED = 4608  # the longest example whose activations are all kept


def training_rows(comparison: Comparison) -> Iterator[Row]:
    model = comparison.model
    trainer = Trainer(model, LoRA(8), lr=1e-3, indexer_loss=IndexerLoss() if model.own_weights() else None, name=_NAME)
    try:
        trainer.forward_backward([Example(comparison.sequences[-1])])
        trainer.step()
        yield from _rows(comparison, trainer)
    finally:
        model.unload_adapter(_NAME)


def _rows(comparison: Comparison, trainer: Trainer) -> Iterator[Row]:
    prompts, base = comparison.prompts, comparison.base[-1]
    settings: list[Sampling] = [replace(comparison.sampling, adapter=x) for x in [*[_NAME] * len(prompts), BASE]]
    *rollouts, beside = comparison.engine().generate([*prompts, base.prompt_ids], settings, progress=False)
    differing = count_differing(beside.logprobs, base.logprobs)
    yield Row("decode, beside an adapter", "rank 8, after one step", len(base.logprobs), differing, None)

    examples = [Example.from_rollouts(rollout, (-1.0) ** i) for i, rollout in enumerate(rollouts)]
    result = trainer.forward_backward(examples, "grpo")
    yield Row("training forward", "against the adapter's rollouts", result.tokens, result.mismatches, None)
    first = _taken(trainer)

    def compare(path: str, note: str) -> Row:
        counts = {name: count_differing(gradient, first[name]) for name, gradient in _taken(trainer).items()}
        culprit = next((name for name, count in counts.items() if count), None)
        return Row(path, note, sum(map(Tensor.numel, first.values())), sum(counts.values()), culprit)

    trainer.micro_batch_tokens, trainer.recompute = comparison.chunk, True
    trainer.forward_backward(examples[::-1], "grpo")
    yield compare("gradients, reordered", f"micro-batches of {comparison.chunk}")
    for example in examples:
        trainer.recompute = len(example.token_ids) > _UNRECOMPUTED
        trainer.forward_backward([example], "grpo")
    yield compare("gradients, a call for each", "short ones not recomputed")


def _taken(trainer: Trainer) -> dict[str, Tensor]:
    gradients = trainer.gradients()
    trainer.zero_grad()
    return gradients
