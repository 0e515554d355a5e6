from dataclasses import replace

import pytest
import torch

import samebits
from samebits import Engine, Sampling
from samebits.checkpoint.building import configure
from samebits.engine.pool import Pool
from samebits.engine.sizing import Sizing
from samebits.layers.batch import State
from tests.helpers import assert_same_rollouts, assert_scoring_agrees, random_prompts

CPU = torch.device("cpu")
SHORT = Sampling(max_tokens=4, seed=0, ignore_eos=True)


def test_the_budget_is_what_is_allocated_for_every_kind_of_state():
    states = [State(2, 64, torch.bfloat16), State(1, 512, torch.uint8, every=4), State(1, 32, torch.float32, window=40)]
    sizing = Sizing(states, page=16, sequences=8, rows=64)
    sizing, tokens = sizing.choose(None, 0.5, 10**7, CPU)
    pool = Pool(sizing, tokens, CPU, prefix_cache=True)
    assert sum(tensor.nbytes for tensor in pool.cache.values()) == pool.bytes <= 2**30 < sizing.bytes(tokens + 16)
    assert [tensor.shape[1] for tensor in pool.cache.values()] == [tokens + 16, tokens // 4 + 4, 85 * 16]


def test_a_pool_larger_than_memory_is_refused():
    with pytest.raises(ValueError, match=r"cache_tokens=\d+ needs"):
        Engine(samebits.load("tiny-llama"), cache_tokens=10**13)


def test_a_window_holds_few_pages_and_prefix_hits_end_where_it_survives():
    model, (prompt,) = samebits.load("tiny-qwen2", device="cpu"), random_prompts([1000])
    engine = Engine(model, max_batch_tokens=32, max_running=1, cache_tokens=2048)
    assert engine._pool.pages[40].count * 16 < 200
    first = engine.generate([prompt], SHORT)
    again = engine.generate([prompt], SHORT)
    assert_same_rollouts(again, first)
    # The window at position 500 was evicted long ago.
    fork = engine.generate([[*prompt[:500], 1]], SHORT)
    assert [again[0].cached_tokens, fork[0].cached_tokens] == [992, 0]
    assert_scoring_agrees(model, fork)


def test_windows_survive_other_prefills_where_a_later_prompt_will_need_them():
    engine = Engine(samebits.load("tiny-v4", device="cpu"), max_running=2, max_batch_tokens=128, cache_tokens=20000)
    prefix, first, second, third, other = random_prompts([520, 1500, 1500, 1500, 2000])
    prompts = [prefix + first, prefix + second, other, prefix + third, prefix + second]
    rollouts = [engine.generate([prompt], SHORT)[0] for prompt in prompts]
    # The second prompt shows where the prompts fork.
    assert [rollout.cached_tokens for rollout in rollouts] == [0, 0, 0, 512, 1920]
    assert_scoring_agrees(engine.model, rollouts[3:])


@pytest.mark.parametrize(("gib", "least"), [(4, 200_000), (15, 900_000)])
def test_v4_flashs_windows_leave_room_for_long_sequences(gib, least):
    family, config = configure({"model_type": "deepseek_v4"})
    with torch.device("meta"):
        states = family.build(config, torch.bfloat16, family.official).states
    sizing, tokens = Sizing(states, 128, 256, 8192).within(gib * 2**30, None, 2**20)
    assert tokens > least
    assert sizing.bytes(tokens) <= gib * 2**30


def test_generated_tokens_are_cached_for_the_next_turn():
    engine = Engine(samebits.load("tiny-llama", device="cpu"))
    (turn,) = engine.generate([[1, 2, 3]], replace(SHORT, max_tokens=40))
    assert engine.generate([[*turn.prompt_ids, *turn.token_ids, 9]], SHORT)[0].cached_tokens == 32


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    engine, (a, b, c) = Engine(samebits.load("tiny-llama", device="cpu"), cache_tokens=176), random_prompts([65] * 3)
    hits = [engine.generate([prompt], SHORT)[0].cached_tokens for prompt in (a, b, a, c, b)]
    assert hits == [0, 0, 64, 0, 32]


@pytest.mark.parametrize(("free", "taken"), [(70, 63), (16, 10), (8, 4)])
def test_the_pool_leaves_room_for_a_step_beside_large_weights(free, taken, monkeypatch):
    monkeypatch.setattr("samebits.engine.sizing._free_bytes", lambda device: free << 30)
    sizing, tokens = Sizing([State(8, 128, torch.bfloat16)], 128, 256, 8192).choose(
        None, 0.9, 2**20, torch.device("cuda")
    )
    assert sizing.bytes(tokens) / 2**30 == pytest.approx(taken, abs=0.01)
