import asyncio
import contextlib
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import samebits
from samebits import Engine, Sampling
from tests.helpers import assert_same_rollouts, assert_scoring_agrees, random_prompts

SHORT = Sampling(max_tokens=12, seed=0, ignore_eos=True)
ENDLESS = replace(SHORT, max_tokens=4000)


@pytest.fixture
def engine(device):
    return Engine(samebits.load("tiny-llama", device=device), cache_tokens=4096)


def wait_until_idle(engine):
    deadline = time.monotonic() + 30
    while engine.stats.running or engine.stats.pages_in_use:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_n_is_prompt_major_and_shares_the_prompt(engine):
    prompts = random_prompts([300, 5])
    rollouts = engine.generate(prompts, replace(SHORT, n=3))
    assert [(r.prompt_ids, r.index) for r in rollouts] == [(prompt, i) for prompt in prompts for i in range(3)]
    assert len({tuple(r.token_ids) for r in rollouts}) == 6
    assert rollouts[0].cached_tokens == 0
    assert rollouts[1].cached_tokens >= 256
    assert_same_rollouts(engine.generate(prompts, SHORT), rollouts[::3])


def test_a_fresh_seed_is_drawn_for_each_prompt_and_replays(engine):
    first, second = engine.generate([[5, 6]] * 2, replace(SHORT, seed=None))
    assert first.seed != second.seed
    assert first.token_ids != second.token_ids
    assert_same_rollouts(engine.generate([[5, 6]], replace(SHORT, seed=second.seed)), [second])


def test_filters_and_greedy_do_not_change_the_definition_of_a_logprob(engine):
    changes = [{"temperature": 0}, {"top_k": 1, "temperature": 0.5}, {"temperature": 0.5, "logprob_temperature": 1}]
    rollouts = engine.generate([[5, 6]] * 3, [replace(SHORT, top_logprobs=4, **change) for change in changes])
    assert [rollout.temperature for rollout in rollouts] == [1, 0.5, 1]
    assert rollouts[0].token_ids == rollouts[1].token_ids
    assert_scoring_agrees(engine.model, rollouts)
    for token, logprob, top in zip(
        rollouts[0].token_ids, rollouts[0].logprobs.tolist(), rollouts[0].top_logprobs, strict=True
    ):
        assert next(iter(top.items())) == (token, logprob)
        assert list(top.values()) == sorted(top.values(), reverse=True)
        assert len(top) == 4


def test_stop_tokens_end_a_rollout_and_stay_in_it(engine):
    (free,) = engine.generate([[5]], SHORT)
    token = free.token_ids[4]
    expected = free.token_ids[: free.token_ids.index(token) + 1]
    engine.model.stop_tokens = frozenset([token])
    settings = [replace(SHORT, stop_token_ids=[token]), replace(SHORT, ignore_eos=False), SHORT]
    outcomes = [(r.token_ids, r.finish_reason) for r in engine.generate([[5]] * 3, settings)]
    assert outcomes == [(expected, "stop"), (expected, "stop"), (free.token_ids, "length")]


def test_a_rollout_ends_at_the_models_context(engine):
    engine.model.max_length = 10
    (rollout,) = engine.generate([[5] * 7], replace(SHORT, max_tokens=10**9))
    assert (len(rollout.token_ids), rollout.finish_reason) == (3, "length")


def test_one_token_a_step_is_a_valid_batch(engine):
    prompts = random_prompts([9, 3])
    narrow = Engine(engine.model, max_batch_tokens=1, cache_tokens=256)
    assert_same_rollouts(narrow.generate(prompts, SHORT), engine.generate(prompts, SHORT))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "prompt 1 is empty"),
        ("", "prompt 1 is empty"),
        ([1, 512], "prompt 1 has token id 512"),
        ([1] * 9000, "prompt 1 is too long: it has 9000 tokens, and the model takes 8192"),
        ([1] * 4090, "prompt 1 is too long for the pool"),
        ("hello", "no tokenizer"),
        (7, "integer token ids"),
    ],
)
def test_a_bad_prompt_is_named_and_the_engine_goes_on(engine, prompt, message):
    with pytest.raises(ValueError, match=message):
        engine.generate([[1, 2], prompt], SHORT)
    assert engine.stats.steps == 0
    assert len(engine.generate([[1, 2]], SHORT)[0].token_ids) == 12


@pytest.mark.parametrize(
    "change",
    [
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"min_p": 2},
        {"top_k": -2},
        {"n": 0},
        {"seed": "one"},
        {"stop": [""]},
        {"stop_token_ids": 5},
        {"ignore_eos": "false"},
        {"logprob_temperature": 0},
    ],
)
def test_a_bad_setting_is_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Sampling(**change)


def test_async_requests_share_steps_and_a_bad_one_fails_alone(engine):
    prompts = random_prompts([40, 7, 90, 3])

    async def run():
        return await asyncio.gather(*(engine.sample(p, SHORT) for p in [*prompts, [999]]), return_exceptions=True)

    *good, bad = asyncio.run(run())
    assert isinstance(bad, ValueError)
    assert engine.stats.steps < 2 * 12
    assert_same_rollouts([rollout for (rollout,) in good], engine.generate(prompts, SHORT))


def test_a_stream_adds_up_to_its_rollout(engine):
    async def run():
        return [delta async for delta in engine.stream([4, 5], replace(SHORT, n=2))]

    deltas = asyncio.run(run())
    for index, rollout in enumerate(engine.generate([[4, 5]], replace(SHORT, n=2))):
        own = [delta for delta in deltas if delta.index == index]
        assert [token for delta in own for token in delta.token_ids] == rollout.token_ids
        assert [value for delta in own for value in delta.logprobs] == rollout.logprobs.tolist()
        assert [delta.rollout is not None for delta in own] == [False] * 11 + [True]


def test_closing_a_stream_frees_its_pages(engine):
    async def run():
        async with contextlib.aclosing(engine.stream([4, 5], ENDLESS)) as deltas:
            await anext(deltas)

    asyncio.run(run())
    wait_until_idle(engine)
    assert engine.stats.steps < 3000


def test_a_program_that_leaves_a_stream_open_ends():
    program = """
import asyncio, atexit, samebits
atexit.register(lambda: print(engine.stats.steps, engine.stats.running))
engine = samebits.Engine(samebits.load("tiny-llama", device="cpu"))
stream = engine.stream([1], samebits.Sampling(max_tokens=8000, ignore_eos=True))
asyncio.new_event_loop().run_until_complete(anext(stream))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    steps, running = map(int, result.stdout.split())
    assert (steps < 4000, running, result.stderr) == (True, 0, b"")


def test_abort_returns_what_was_sampled(engine):
    async def run():
        async for delta in engine.stream([4, 5], ENDLESS):
            if delta.rollout is None:
                engine.abort()
        return delta.rollout

    rollout = asyncio.run(run())
    assert rollout.finish_reason == "abort"
    assert_scoring_agrees(engine.model, [rollout])
    assert engine.generate([[4, 5]], SHORT)[0].finish_reason == "length"


def test_threads_can_share_an_engine(engine):
    prompts = random_prompts([5, 50, 150, 9, 20, 33])
    with ThreadPoolExecutor(6) as pool:
        rollouts = list(pool.map(lambda prompt: engine.generate([prompt], SHORT)[0], prompts))
    assert_same_rollouts(rollouts, engine.generate(prompts, SHORT))


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_broken_step_leaves_no_unwritten_page_in_the_prefix_cache(engine, error):
    def fail(*_):
        raise error

    prompts = random_prompts([300])
    with engine.model.blocks[1].register_forward_pre_hook(fail), pytest.raises(error):
        engine.generate(prompts, SHORT)
    rollouts = engine.generate(prompts, SHORT)
    assert rollouts[0].cached_tokens == 0
    assert_scoring_agrees(engine.model, rollouts)


def test_a_step_that_ran_out_of_memory_gives_back_what_it_had(engine, monkeypatch):
    held = []

    def fail(stream, *_):
        held.append(weakref.ref(stream.branch))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine.model.blocks[1], "queries", fail)
    with pytest.raises(torch.OutOfMemoryError) as kept:
        engine.generate(random_prompts([30]), SHORT)
    assert kept.value.__traceback__ and held[0]() is None


def test_logits_that_are_not_finite_fail_only_their_request(device):
    model = samebits.load("tiny-qwen3", device=device)
    model.embed.weight[500] = torch.nan
    engine = Engine(model, cache_tokens=1024)

    async def run():
        return await asyncio.gather(
            engine.sample([1, 500], SHORT), engine.sample([1, 2], SHORT), return_exceptions=True
        )

    bad, good = asyncio.run(run())
    assert isinstance(bad, FloatingPointError)
    assert_scoring_agrees(model, good)


def test_a_token_that_overflows_leaves_nothing_in_the_prefix_cache(device):
    model, (clean,) = samebits.load("tiny-qwen3", device=device), random_prompts([170], 500)
    model.embed.weight[511] = torch.inf
    engine = Engine(model, cache_tokens=1024)
    for sampling in SHORT, Sampling(max_tokens=0, prompt_logprobs=True):
        with pytest.raises(FloatingPointError):
            engine.generate([[*clean, 511, 5]], sampling)
        assert_scoring_agrees(model, engine.generate([clean], SHORT))


def test_logprobs_can_enter_a_loss(engine):
    weight = torch.ones(12, requires_grad=True)
    (rollout,) = engine.generate([[5]], replace(SHORT, stop_token_ids=torch.tensor([0])))
    (weight * rollout.logprobs).sum().backward()
    assert torch.equal(weight.grad, rollout.logprobs)


def test_a_prompt_without_its_list_is_explained(engine):
    with pytest.raises(ValueError, match="wrap a single"):
        engine.generate([1, 2, 3])
