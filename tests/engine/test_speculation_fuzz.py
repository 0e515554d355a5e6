"""Random requests, pools and drafters against plain decoding."""

import random
from dataclasses import replace

import pytest
import torch

import samebits
from samebits import Engine, Grammar, Sampling
from samebits.engine import speculation
from samebits.ops.formats import planes
from tests.engine.drafts import DRAFTS
from tests.engine.graphs import padded_as_graphs
from tests.engine.test_speculation import MAIN, Scripted
from tests.helpers import assert_same_bits, poison, random_prompts
from tests.runs.chats import tokenizer

CHANGES = [
    {"temperature": 0},
    {"temperature": 50},  # the noise decides, so that a random draft model is right
    {"temperature": 50},
    {"top_k": 5, "top_p": 0.9},
    {"n": 3},
    {"top_logprobs": 2},
    {"prompt_logprobs": True, "prompt_top_logprobs": 2},
    {"stop_token_ids": range(3, 40)},
    {"stop": ["a", "e", "i"]},
    {"min_tokens": 3},
    {"presence_penalty": -2, "repetition_penalty": 1.2},
    {"logit_bias": {7: 50, 8: 50}},
    {"grammar": Grammar.regex("(ab|c[0-3]){2,9}")},
    {"adapter": "base"},
]


def published(pool, states):
    """The bytes of each page that the prefix cache offers."""
    found = {}
    for state in states:
        pages = pool.pages[state.window]
        rows = [plane.view(torch.uint8).unflatten(1, (pages.count + 1, -1)) for plane in planes(pool.cache[state])]
        for digest, page in pages.by_digest.items():
            found[state, digest] = torch.cat([plane[:, page].flatten() for plane in rows])
    return found


def jobs(rng, model):
    """Prompts that share a stem, and end shortly before a page or the context does."""
    stem = random_prompts([model.max_length], seed=rng.random())[0]
    for _ in range(5):
        length = rng.choice([16, 128, 128, model.max_length]) - rng.randint(1, 12) + rng.choice([0, 0, 1])
        own = random_prompts([rng.randint(0, 3)], seed=rng.random())[0]
        sampling = Sampling(max_tokens=rng.randint(3, 24), seed=rng.randrange(999))
        for change in rng.sample(CHANGES, 3):
            sampling = replace(sampling, **change)
        yield (stem[:length] + own)[: model.max_length - 1], sampling


def fields(rollout):
    values = vars(replace(rollout, cached_tokens=0)).values()
    return [value.numpy().tobytes() if torch.is_tensor(value) else value for value in values]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", [*MAIN, "tiny-v4-fp4", "tiny-v32", *DRAFTS])
def test_no_mixture_changes_a_rollout_or_a_published_page(name, seed, tmp_path, monkeypatch):
    pytest.importorskip("llguidance")
    rng = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    source, drafter, _ = DRAFTS[name](tmp_path) if name in DRAFTS else (name, None, None)
    model = samebits.load(source, device="cpu")
    model.tokenizer, model.stop_tokens, model.max_length = tokenizer(), frozenset([2]), rng.choice([140, 144, 256])
    trainer = samebits.Trainer(model, samebits.LoRA(rank=4, seed=0), lr=0.05)
    trainer.forward_backward([samebits.Example(token_ids=[5, 6, 7, 8], weights=[1.0] * 3)])
    trainer.step()

    plain, work = Engine(model, cache_tokens=4096), list(jobs(rng, model))
    expected = [plain.generate([prompt], sampling) for prompt, sampling in work]
    turns = [(r.prompt_ids + r.token_ids, Sampling(max_tokens=6, seed=0)) for r, *_ in expected]
    turns = [turn for turn in turns if len(turn[0]) < model.max_length]
    work, expected = work + turns, expected + [plain.generate([prompt], sampling) for prompt, sampling in turns]
    pages = published(plain._pool, model.states)

    if rng.random() < 0.7:
        monkeypatch.setattr(speculation, "_worth", lambda request, price, most: rng.randint(0, most))
    engine = Engine(
        model,
        cache_tokens=rng.choice([model.max_length, 384, 1024]),
        max_batch_tokens=rng.choice([13, 64, 512]),
        max_running=rng.choice([2, 16]),
        drafter=drafter or Scripted([r for each in expected for r in each], rng.choice([0.3, 0.8]), insists=False),
    )
    poison(engine)
    if seed % 2:
        padded_as_graphs(engine)
    coming, requests = list(work), []
    while coming or engine._intake.busy:
        if coming and rng.random() < 0.5:
            requests.append(engine._requests(*coming.pop(0), "a prompt", None, None, lambda item: None))
            engine._intake.add(requests[-1])
        if requests and rng.random() < 0.03:
            engine._intake.abort([rng.choice(rng.choice(requests))])
        engine._intake.step()
        for key, page in published(engine._pool, model.states).items():
            assert_same_bits(page, pages.setdefault(key, page))

    for group, rollouts in zip(requests, expected, strict=True):
        for got, rollout in zip((request.outcome for request in group), rollouts, strict=True):
            if got.finish_reason == "abort":
                assert got.token_ids == rollout.token_ids[: len(got.token_ids)]
            else:
                assert fields(got) == fields(rollout)
    assert engine.stats.drafted_tokens
    assert engine.stats.pages_in_use == 0
