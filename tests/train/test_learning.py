from statistics import mean

import pytest

import samebits
from benchmarks.learning import SPARSE, indexer_training, sparse_grpo
from tests.helpers import random_prompts


def test_grpo_raises_a_reward_where_keys_are_dropped_without_a_mismatch(device):
    rewards, mismatches = zip(*sparse_grpo("tiny-m3", 20, device), strict=True)
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.15
    assert not any(mismatches)


@pytest.mark.parametrize("name", SPARSE)
def test_indexer_training_keeps_more_of_dense_attention(name, device):
    (_, before, best), (_, warm, _), (_, after, most) = indexer_training(name, 4, 4, every=4, device=device)
    assert before + 0.1 * (best - before) < min(warm, after)
    assert after <= most < 1


def test_rollouts_from_before_a_step_show_mismatches(device):
    model = samebits.load("tiny-m3", device=device)
    engine, trainer = samebits.Engine(model, cache_tokens=1024), samebits.Trainer(model, lr=1e-2)

    def examples():
        rollouts = engine.generate(random_prompts([70]), samebits.Sampling(max_tokens=8, n=2, seed=0, ignore_eos=True))
        return [samebits.Example.from_rollouts(rollout, 1.0) for rollout in rollouts]

    stale = examples()
    assert trainer.forward_backward(stale, "grpo").mismatches == 0
    trainer.step()
    assert trainer.forward_backward(stale, "grpo").mismatches == 16
    assert trainer.forward_backward(examples(), "grpo").mismatches == 0
