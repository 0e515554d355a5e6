"""Decode, prefill and scoring give the same bits, under seeded random batchings."""

import random
from dataclasses import replace

import pytest
import torch

import samebits
from samebits import Engine, Numerics, Sampling
from samebits.checkpoint.builtin import BUILTIN
from tests.helpers import assert_same_bits, assert_same_rollouts, assert_scoring_agrees, poison, random_prompts, threads

TINY = [name for name in BUILTIN if name.startswith("tiny")]


def random_sampling(rng, seed, most):
    return Sampling(
        max_tokens=rng.randint(1, most),
        temperature=rng.choice([0, 0.6, 1.0, 1.7]),
        top_k=rng.choice([0, 0, 20]),
        top_p=rng.choice([1.0, 1.0, 0.8]),
        min_p=rng.choice([0.0, 0.02]),
        top_logprobs=rng.choice([0, 3]),
        seed=seed,
        ignore_eos=True,
    )


def try_batchings(model, lengths, most, rounds):
    rng = random.Random(0)
    prompts = random_prompts(lengths, model.vocab_size)
    prompts += [prompts[0][: lengths[0] // 2] + prompts[1], prompts[0]]  # shared prefixes
    settings = [random_sampling(rng, seed, most) for seed in range(len(prompts))]
    tight = max(map(len, prompts)) + most
    alone = Engine(model, cache_tokens=tight, prefix_cache=False, graphs=False)
    base = [alone.generate([prompt], sampling)[0] for prompt, sampling in zip(prompts, settings, strict=True)]
    assert_scoring_agrees(model, base)

    scoring = [replace(sampling, max_tokens=0, prompt_logprobs=True) for sampling in settings]
    hits = 0
    for round_ in range(rounds):
        order = rng.sample(range(len(prompts)), len(prompts))
        engine = Engine(
            model, max_batch_tokens=rng.choice([7, 50, 129, 999]), cache_tokens=tight * rng.choice([1, 2, 8])
        )
        poison(engine)
        with threads([1, 3, 8][round_ % 3]):
            rollouts = engine.generate([prompts[i] for i in order], [settings[i] for i in order])
            prefilled = engine.generate([r.prompt_ids + r.token_ids for r in base], scoring)
        assert_same_rollouts(rollouts, [base[i] for i in order])
        assert [r.top_logprobs for r in rollouts] == [base[i].top_logprobs for i in order]
        for rollout, expected in zip(prefilled, base, strict=True):
            assert_same_bits(rollout.prompt_logprobs[len(expected.prompt_ids) - 1 :], expected.logprobs)
        assert engine.stats.pages_in_use == 0
        hits += sum(rollout.cached_tokens for rollout in rollouts)
    assert hits


@pytest.mark.parametrize("name", TINY)
def test_tiny_models(name, device):
    try_batchings(samebits.load(name, device=device), [300, 1, 15, 63, 127, 128], most=24, rounds=3)


@pytest.mark.parametrize("name", ["tiny-qwen2", "tiny-m3", "tiny-glm", "tiny-v4"])
def test_tiny_models_in_float32(name):
    try_batchings(samebits.load(name, device="cpu", dtype="float32"), [200, 1, 15, 63], most=20, rounds=3)


ROUNDED = [
    ("tiny-qwen2", "fp8", None),
    ("tiny-m3", "fp8", "fp8"),
    ("tiny-v3", "fp8", None),
    ("tiny-v32", "fp8", "fp8"),
    ("tiny-glm", "fp8", "fp8"),
    ("tiny-glm", None, "mxfp4"),
    ("tiny-v4", "fp8", "mxfp4"),
    ("tiny-v4", None, "fp8"),
]


@pytest.mark.parametrize(("name", "kv", "index"), ROUNDED)
def test_rounded_caches(name, kv, index, device):
    model = samebits.load(name, device=device, numerics=Numerics(kv=kv, index=index))
    try_batchings(model, [300, 3, 127], most=12, rounds=2)
    plain, sequences = samebits.load(name, device=device), random_prompts([300])
    if index is None:
        assert 0 < (model.logprobs(sequences)[0] - plain.logprobs(sequences)[0]).abs().mean() < 0.1
    else:
        rounded, exact = (first_picks(each, sequences) for each in (model, plain))
        assert 0.8 < (rounded[..., None] == exact[..., None, :]).any(-1).float().mean() < 1


def first_picks(model, sequences):
    picks = []
    with next(op for op in model.ops if op.keeps).register_forward_hook(lambda *call: picks.append(call[2])):
        model.logprobs(sequences)
    return picks[0][200:]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_smollm(smollm, dtype):
    try_batchings(samebits.load(smollm, device="cpu", dtype=dtype), [70, 3], most=5, rounds=2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dense_decode_across_segments(dtype):
    try_batchings(samebits.load("tiny-qwen2", device="cuda", dtype=dtype), [4090, 2040, 5], most=24, rounds=2)


@pytest.mark.parametrize("name", ["tiny-qwen2", "tiny-m3", "tiny-glm", "tiny-v4"])
def test_pre_emption_changes_nothing(name, device):
    model, prompts = samebits.load(name, device=device), random_prompts([120, 125, 126, 127])
    sampling = Sampling(max_tokens=40, seed=1, ignore_eos=True, prompt_logprobs=True)
    engine = Engine(model, cache_tokens=512)
    rollouts = engine.generate(prompts, sampling)
    assert engine.stats.preemptions > 0
    roomy = Engine(model, cache_tokens=4096).generate(prompts, sampling)
    assert_same_rollouts(rollouts, roomy)
    assert_same_bits(*(torch.cat([rollout.prompt_logprobs for rollout in each]) for each in (rollouts, roomy)))


def test_prompt_logprobs_after_a_shared_prefix_equal_a_cold_run(device):
    model, (p, x, y) = samebits.load("tiny-m3", device=device), random_prompts([260, 20, 30])
    engine, sampling = Engine(model, cache_tokens=4096), Sampling(max_tokens=0, prompt_logprobs=True)
    engine.generate([p + x], sampling)
    assert_same_bits(engine.generate([p + y], sampling)[0].prompt_logprobs, model.logprobs([p + y])[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tiny-m3", "tiny-v4-fp4", "tiny-glm", "tiny-qwen2"])
def test_padded_graphs_prefill_and_decode_as_eager_steps_do(name):
    model, prompts = samebits.load(name, device="cuda"), random_prompts([2, 30, 200])
    sampling, engine = Sampling(max_tokens=20, seed=0, ignore_eos=True), Engine(model, cache_tokens=4096)
    poison(engine)
    eager = Engine(model, cache_tokens=4096, graphs=False).generate(prompts, sampling)
    assert_same_rollouts(engine.generate(prompts, sampling), eager)
    assert engine.stats.graph_replays == 20
