from array import array

import pytest

import samebits
from samebits.runs.grpo import Sampler, advantages
from tests.helpers import assert_same_rollouts


def test_advantages_are_standard_scores_and_equal_rewards_push_nothing():
    assert advantages([1, 3, 1, 3]) == pytest.approx([-1, 1, -1, 1], rel=1e-5)
    assert advantages([0.1] * 3) == [0, 0, 0]


def test_a_small_pool_is_kept_and_a_large_one_given_back(device):
    model = samebits.load("tiny-v4", device=device)
    small, large = Sampler(model, 2, 100), Sampler(model, 2, model.max_length)
    request = [array("i", [1, 2, 3])], [samebits.Sampling(max_tokens=4, n=2, seed=0)]
    assert_same_rollouts(small(*request), large(*request))
    assert small.engine.stats.cache_tokens == 256
    assert small.engine.stats.cache_bytes > large.engine.stats.cache_bytes == 0
