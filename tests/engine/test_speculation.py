"""Whatever is drafted, tokens and log-probs are those of plain decoding."""

import json
import random
from dataclasses import replace

import pytest
import torch

import samebits
from samebits import Engine, Sampling
from samebits.checkpoint.builtin import BUILTIN
from samebits.engine.drafters import HostDrafter
from samebits.engine.forward import Mode, Shape
from samebits.ops.formats import planes
from tests.cli.test_cli import run
from tests.helpers import assert_same_bits, assert_same_rollouts, assert_scoring_agrees, poison, random_prompts

SHORT = Sampling(max_tokens=20, seed=0, ignore_eos=True)
MAIN = ["tiny-qwen2", "tiny-m3", "tiny-glm", "tiny-v4"]
FAMILIES = [
    pytest.param(name, marks=() if name in MAIN else pytest.mark.slow) for name in BUILTIN if name.startswith("tiny")
]


class Scripted(HostDrafter):
    """It knows the rollouts, and gets each token right with some chance. If it insists, it never drafts less."""

    length = 6

    def __init__(self, rollouts, chance, insists=True):
        self.known = {(tuple(r.prompt_ids), r.seed, r.index): r.token_ids + [0] * 9 for r in rollouts}
        self.chance, self.insists, self.rng = chance, insists, random.Random(0)

    def guess(self, request, count):
        if self.insists:
            request.hits = 1e6
        coming = self.known[tuple(request.prompt_ids), request.seed, request.index][len(request.logprobs) :]
        return [token ^ (self.rng.random() >= self.chance) for token in coming[:count]]


def crossing(model):
    """Replies that cross positions 16 and 128, which end groups, blocks and pages, at both temperatures."""
    prompts = random_prompts([118, 5, 121], model.vocab_size)
    return prompts, [replace(SHORT, temperature=0), replace(SHORT, top_logprobs=2), replace(SHORT, top_p=0.9)]


@pytest.mark.parametrize("name", FAMILIES)
def test_right_and_wrong_drafts_change_nothing(name, device):
    model = samebits.load(name, device=device)
    prompts, settings = crossing(model)
    plain = Engine(model, cache_tokens=1024, graphs=False).generate(prompts, settings)
    for chance in 0, 0.7, 1:
        engine = Engine(model, cache_tokens=1024, drafter=Scripted(plain, chance))
        poison(engine)
        rollouts = engine.generate(prompts, settings)
        assert_same_rollouts(rollouts, plain)
        assert [r.top_logprobs for r in rollouts] == [r.top_logprobs for r in plain]
        stats = engine.stats
        assert stats.drafted_tokens > 40
        assert (stats.accepted_tokens > 0, stats.accepted_tokens == stats.drafted_tokens) == (chance > 0, chance == 1)
        assert (stats.steps == 20, stats.pages_in_use) == (chance == 0, 0)
        # The next turn reads the pages into which drafts were written.
        turn = engine.generate([plain[0].prompt_ids + plain[0].token_ids], replace(SHORT, max_tokens=1))
        assert turn[0].cached_tokens == 128
        assert_scoring_agrees(model, turn)


def test_a_rejected_draft_is_not_in_the_prefix_cache(device):
    """The rollout stops at the end of a page, in whose last row a draft was written."""
    model, prompts = samebits.load("tiny-llama", device=device), random_prompts([126])
    (plain,) = Engine(model, cache_tokens=512).generate(prompts, replace(SHORT, max_tokens=4))
    first, second = plain.token_ids[:2]
    for token in second, second ^ 1:
        engine = Engine(model, cache_tokens=512, drafter=Scripted([plain], 0))
        engine.generate(prompts, replace(SHORT, stop_token_ids=[second]))
        follower = engine.generate([[*prompts[0], first, token, 5]], replace(SHORT, max_tokens=1))
        assert engine.stats.drafted_tokens == 2
        assert follower[0].cached_tokens < 128
        assert_scoring_agrees(model, follower)


def test_the_command_takes_a_drafter():
    arguments = "generate", "tiny-glm", "1,2,3", "--ids", "--json", "--seed", "0", "--max-tokens", "6"
    plain, drafted = (json.loads(run(*arguments, *more).stdout) for more in ([], ["--drafter", "mtp"]))
    assert drafted == plain
    with pytest.raises(samebits.CheckpointError, match="no MTP"):
        run("generate", "tiny-m3", "1", "--ids", "--drafter", "mtp")


def test_drafts_go_with_stops_penalties_adapters_and_pre_emption(device):
    model, prompts = samebits.load("tiny-qwen2", device=device), random_prompts([120, 125, 126, 127])
    trainer = samebits.Trainer(model, samebits.LoRA(rank=4, seed=0), lr=0.05)
    trainer.forward_backward([samebits.Example(token_ids=prompts[0][:9], weights=[1.0] * 8)])
    trainer.step()
    long = replace(SHORT, max_tokens=40)
    stop = Engine(model, cache_tokens=256).generate(prompts[:1], long)[0].token_ids[25]
    changes = [{"stop_token_ids": [stop]}, {"presence_penalty": -2, "repetition_penalty": 1.2}, {"adapter": "base"}, {}]
    settings = [replace(long, **change) for change in changes]
    plain = Engine(model, cache_tokens=4096).generate(prompts, settings)
    assert plain[0].finish_reason == "stop"
    for rows in 9, 999:
        engine = Engine(model, cache_tokens=512, max_batch_tokens=rows, drafter=Scripted(plain, 0.8))
        assert_same_rollouts(engine.generate(prompts, settings), plain)
        assert engine.stats.accepted_tokens > 30
    assert engine.stats.preemptions


def test_the_draft_length_follows_acceptance_and_the_batch():
    model, sampling = samebits.load("tiny-llama", device="cpu"), replace(SHORT, max_tokens=60)
    plain = Engine(model, cache_tokens=4096).generate([[5]], replace(sampling, n=32))

    def stats(chance, n):
        engine = Engine(model, cache_tokens=4096, drafter=Scripted(plain, chance, insists=False))
        assert_same_rollouts(engine.generate([[5]], replace(sampling, n=n)), plain[:n])
        return engine.stats

    assert stats(0, 1).drafted_tokens <= 4
    assert stats(1, 1).accept_length > 5.5
    assert stats(0.5, 32).drafted_tokens / 32 < stats(0.5, 1).drafted_tokens / 4


def test_ngram_drafts_what_followed_the_longest_match(device):
    model, prompts = samebits.load("tiny-llama", device=device), random_prompts([30])
    sampling = replace(SHORT, max_tokens=80, temperature=0, logit_bias={7: 99, 8: 99})
    engine = Engine(model, cache_tokens=512, drafter="ngram")
    assert_same_rollouts(
        engine.generate(prompts, sampling), Engine(model, cache_tokens=512).generate(prompts, sampling)
    )
    assert engine.stats.accepted_tokens > 20


@pytest.mark.parametrize("name", ["tiny-m3", "tiny-v4"])
def test_a_larger_shape_or_an_idle_step_changes_nothing(name, device):
    model, prompts = samebits.load(name, device=device), random_prompts([130, 3])
    sampling, engine = replace(SHORT, max_tokens=5), Engine(model, cache_tokens=512, max_running=2)
    plain, worker, entered = Engine(model, cache_tokens=512).generate(prompts, sampling), engine._worker, []
    plan, larger = worker.plan, Shape(Mode.EAGER if device == "cpu" else Mode.DECODE, 8, 4096, 1)

    def held():
        caches = worker.pool.cache.items()
        spare = {state: worker.pool.pages[state.window].size // state.every for state, _ in caches}
        return torch.cat([p[:, : -spare[s]].flatten().view(torch.uint8) for s, rows in caches for p in planes(rows)])

    def idle_then_plan():
        before = held()
        with model.embed.register_forward_hook(lambda *call: entered.append(1)):
            worker.run(larger)
        assert_same_bits(held(), before)
        return Shape(*map(max, plan(), larger))

    engine.warm_up()
    captures, worker.plan = engine.stats.graph_captures, idle_then_plan
    assert_same_rollouts(engine.generate(prompts, sampling), plain)
    assert len(entered) == (5 if device == "cpu" else 2)
    worker.plan = plan
    assert_same_rollouts(engine.generate(prompts, sampling), plain)
    assert engine.stats.graph_captures == captures + 2 * (device == "cuda")


def test_a_step_that_decodes_prefills_at_most_max_mixed_tokens(device):
    model, prompts, rows = samebits.load("tiny-llama", device=device), random_prompts([100, 300]), []
    engine = Engine(model, cache_tokens=1024, max_batch_tokens=128, max_mixed_tokens=100, graphs=False)
    with model.embed.register_forward_hook(lambda *call: rows.append(len(call[2]))):
        assert_scoring_agrees(model, engine.generate(prompts, SHORT))
    assert rows[:5] == [128, 101, 101, 73, 2]


def test_a_drafted_token_that_overflows_changes_nothing(device):
    model, prompts = samebits.load("tiny-qwen3", device=device), random_prompts([20], 500)
    model.embed.weight[511] = torch.inf
    plain = Engine(model, cache_tokens=256).generate(prompts, SHORT)
    drafter = Scripted(plain, 1)
    drafter.guess = lambda request, count: [*Scripted.guess(drafter, request, 1), 511]
    assert_same_rollouts(Engine(model, cache_tokens=256, graphs=False, drafter=drafter).generate(prompts, SHORT), plain)
