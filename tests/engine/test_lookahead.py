"""Steps that are padded for graphs, and launched before their tokens are known."""

from dataclasses import replace

import pytest

import samebits
from samebits import Engine, Sampling
from samebits.engine.forward import Mode, Shape
from samebits.engine.lookahead import Ahead
from tests.engine.graphs import padded_as_graphs
from tests.helpers import assert_same_rollouts, poison, random_prompts

# One token in 16 ends a rollout, so most ends come as a surprise.
ENDING = Sampling(max_tokens=20, seed=0, n=2, stop_token_ids=tuple(range(32)))


def graphed(model, **settings):
    poison(engine := Engine(model, **settings))
    if model.device.type == "cpu":
        padded_as_graphs(engine)
    return engine


@pytest.fixture
def taken(monkeypatch):
    """For each step that was launched ahead, its rows and how many of them were wanted."""
    found, take = [], Ahead.take
    monkeypatch.setattr(Ahead, "take", lambda self, work: found.append((len(self.rows), len(work))) or take(self, work))
    return found


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tiny-v4", {"cache_tokens": 512}),
        ("tiny-m3", {"cache_tokens": 2048, "max_running": 3, "max_batch_tokens": 100}),
        ("tiny-qwen2", {"cache_tokens": 256, "drafter": "ngram"}),
    ],
)
def test_rows_that_run_ahead_change_no_rollout_and_no_cached_prefix(name, settings, device, taken):
    model, prompts = samebits.load(name, device=device), random_prompts([120, 3, 125])
    samplings = [ENDING, replace(ENDING, presence_penalty=1.0, top_logprobs=2), ENDING]
    plain, engine = Engine(model, cache_tokens=2048, graphs=False), graphed(model, **settings)
    rollouts = engine.generate(prompts, samplings)
    assert_same_rollouts(rollouts, plain.generate(prompts, samplings))
    assert len(taken) > engine.stats.steps / 3 and any(wanted < rows for rows, wanted in taken)
    assert engine.stats.pages_in_use == 0

    turns, short = [[*each.prompt_ids, *each.token_ids, 7] for each in rollouts], Sampling(max_tokens=2, seed=0)
    assert_same_rollouts(engine.generate(turns, short), plain.generate(turns, short))


def test_a_new_request_waits_for_one_step_at_most(device, taken):
    engine = graphed(samebits.load("tiny-llama", device=device), cache_tokens=512)
    first, second = (
        engine._requests(prompt, Sampling(max_tokens=9, ignore_eos=True), "a prompt", None, None, lambda item: None)
        for prompt in random_prompts([5, 6])
    )
    for requests in first, second:
        engine._intake.add(requests)
        engine._intake.step()
        engine._intake.step()
    assert (len(first[0].logprobs), len(second[0].logprobs), len(taken)) == (4, 1, 2)


def test_ranks_agree_on_a_graph_that_was_warmed_or_on_none():
    forward = Engine(samebits.load("tiny-llama", device="cpu"), cache_tokens=128)._worker.forward
    assert forward.fitted(Shape(Mode.MIXED, 80, 4096, 1)) == Shape(Mode.MIXED, 128, 4096, 1)
    assert forward.fitted(Shape(Mode.DECODE, 80, 4096)) == Shape(Mode.DECODE, 80, 4096)
    assert forward.fitted(Shape(Mode.MIXED, 256, 1 << 19)).eager
