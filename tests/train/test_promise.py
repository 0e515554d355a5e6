"""Gradients, losses and weights keep their bits under any batching, and rollouts equal the training pass."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import samebits
from samebits import Engine, Example, IndexerLoss, LoRA, Numerics, Sampling
from tests.engine.test_promise import TINY
from tests.helpers import assert_same_bits, assert_same_rollouts, random_prompts, threads
from tests.train import killed
from tests.train.helpers import EVERYTHING, assert_same_tensors, examples, started

ROUNDED = {"tiny-m3": "fp8", "tiny-glm": "fp8", "tiny-v4": "mxfp4", "tiny-qwen3": None}
CASES = [
    *(pytest.param(name, {}, IndexerLoss(weight=0.5), (), id=name) for name in TINY),
    *(
        pytest.param(name, {"kv": "fp8", "index": index}, IndexerLoss(), ("indexer",), id=f"{name}-rounded")
        for name, index in ROUNDED.items()
    ),
    *(pytest.param(name, {}, IndexerLoss(warmup=True), (), id=f"{name}-warmup") for name in list(ROUNDED)[:3]),
]


@pytest.mark.parametrize(("name", "rounding", "indexer_loss", "more"), CASES)
def test_training_keeps_its_bits(device, tmp_path, name, rounding, indexer_loss, more):
    dtype = torch.bfloat16 if rounding or device != "cpu" else torch.float32
    model = samebits.load(name, device=device, dtype=dtype, numerics=Numerics(span=128, **rounding))
    indexer_loss, batch = indexer_loss if model.own_weights() else None, examples([270, 2, 5, 131, 40])

    def train(calls, resume=False, **options):
        def new():
            return started(model, LoRA(4, 6.0, (*EVERYTHING, *more)), indexer_loss=indexer_loss, **options)

        trainer, steps = new(), []
        for _ in range(2):
            found = {}
            for call in calls:
                found |= zip(call, trainer.forward_backward([batch[i] for i in call]).logprobs, strict=True)
            gradients = trainer.gradients()
            steps.append(trainer.step()[:4])
            if resume:
                trainer.save(tmp_path)
                (trainer := new()).load(tmp_path)
        return trainer, steps, gradients, found

    with threads(3):
        others = [train([[4, 3, 2, 1, 0]], micro_batch_tokens=1, recompute=False)]
    with threads(8):
        others.append(train([[3, 1], [], [0], [2, 4]], resume=True, micro_batch_tokens=256))
    trainer, steps, gradients, logprobs = train([range(5)])
    assert all(gradient.any() for key, gradient in gradients.items() if ".experts." not in key)
    for other, other_steps, other_gradients, other_logprobs in others:
        assert other_steps == steps
        assert_same_tensors(other_gradients, gradients)
        assert_same_tensors(other_logprobs, logprobs)
        assert_same_tensors(other.weights(), trainer.weights())

    trainer.indexer_loss = indexer_loss and IndexerLoss()
    sampling = Sampling(max_tokens=6, temperature=0.8, seed=0, ignore_eos=True)
    rollouts = Engine(model, max_batch_tokens=50, cache_tokens=1024).generate(random_prompts([141, 9]), sampling)
    result = trainer.forward_backward([Example.from_rollouts(rollout, 1.0) for rollout in rollouts], "grpo")
    assert (result.tokens, result.mismatches) == (12, 0)


def test_a_fresh_process_that_was_killed_resumes_to_the_same_bits(device, tmp_path, pytestconfig):
    command = [sys.executable, "-m", killed.__name__, device, tmp_path, *TINY]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "1"}
    assert subprocess.run(command, cwd=pytestconfig.rootpath, env=environment).returncode == -signal.SIGKILL
    for name in TINY:
        unbroken, resumed = (killed.trainer_for(name, device) for _ in range(2))
        killed.step(unbroken)
        resumed.load(tmp_path / name)
        assert killed.step(resumed) == killed.step(unbroken)
        assert_same_tensors(resumed.weights(), unbroken.weights())


def test_the_span_does_change_bits():
    found = []
    for span in 128, 256:
        trainer = started(samebits.load("tiny-llama", device="cpu", dtype="float32", numerics=Numerics(span=span)))
        trainer.forward_backward(examples([270]))
        found.append(torch.cat([gradient.flatten() for gradient in trainer.gradients().values()]))
    assert not torch.equal(*found) and torch.allclose(*found, atol=1e-7)


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-m3", "tiny-glm", "tiny-v4"])
def test_a_rollout_does_not_depend_on_the_other_adapters(device, name):
    model = samebits.load(name, device=device)
    indexer = IndexerLoss() if model.own_weights() else None
    kinds = {
        "own": (LoRA(4), indexer),
        "wide": (LoRA(40, targets=(*EVERYTHING, "indexer")), indexer),
        "few": (LoRA(2, targets=("q_b_proj" if name in ("tiny-glm", "tiny-v4") else "q_proj", "experts")), None),
    }
    engine, (prompt,), alone = Engine(model, cache_tokens=4096), random_prompts([140]), []
    settings = [Sampling(max_tokens=5, seed=0, ignore_eos=True, adapter=each) for each in ("base", *kinds)]
    for sampling in settings:
        if sampling.adapter in kinds:
            lora, indexer_loss = kinds[sampling.adapter]
            trainer = started(model, lora, indexer_loss=indexer_loss, name=sampling.adapter, lr=0.03)
            trainer.forward_backward(examples([90]))
            trainer.step()
        alone += engine.generate([prompt], sampling)
        assert alone[-1].cached_tokens == 0
    assert len({tuple(rollout.logprobs.tolist()) for rollout in alone}) == 4
    for mixed in engine, Engine(model, cache_tokens=4096):
        assert_same_rollouts(mixed.generate([prompt] * 4, settings), alone)
    for sampling, rollout in zip(settings, alone, strict=True):
        (score,) = model.logprobs([prompt + rollout.token_ids], adapter=sampling.adapter)
        assert_same_bits(score[-5:].detach(), rollout.logprobs)


@pytest.mark.parametrize("name", ["tiny-m3", "tiny-glm", "tiny-v4"])
def test_the_two_losses_do_not_reach_each_other(device, name):
    def gradients(indexer_loss, scale):
        trainer = started(samebits.load(name, device=device), indexer_loss=indexer_loss)
        trainer.forward_backward(examples([150], scale))
        return trainer.gradients()

    both, plain, louder = gradients(IndexerLoss(), 1), gradients(None, 1), gradients(IndexerLoss(), 1e9)
    assert both.keys() - plain.keys() == samebits.load(name, device="meta").own_weights().keys()
    for key, gradient in both.items():
        assert_same_bits(gradient, plain.get(key, louder[key]))
