import asyncio
import math
import signal

import pytest
import torch

import samebits
from samebits import Engine, Example, IndexerLoss, LoRA, PolicyLoss, Sampling, Trainer
from tests.helpers import assert_same_bits, assert_same_rollouts, random_prompts
from tests.train.helpers import assert_same_tensors, examples, started


@pytest.fixture
def model():
    return samebits.load("tiny-llama", device="cpu", dtype="float32")


def test_a_new_adapter_changes_no_bit_and_has_the_default_targets(device):
    model, sequences = samebits.load("tiny-glm", device=device), random_prompts([60])
    before = model.logprobs(sequences)
    names = Trainer(model, LoRA(4)).weights()
    assert_same_bits(model.logprobs(sequences)[0].detach(), before[0])
    scopes = {name.split(".", 3)[3].rsplit(".", 3)[0] for name in names}
    assert scopes == {"self_attn", "mlp", "mlp.shared_experts"}


def test_starting_values_follow_only_the_seed_the_name_and_the_expert():
    def start(**options):
        return Trainer(samebits.load("tiny-m3", device="cpu"), LoRA(4, **options)).weights()

    few, many = start(targets=["experts"]), start(targets=["attention", "experts", "head"])
    assert_same_tensors({name: many[name] for name in few}, few)
    drawn = [x for each in (many, start(targets=["experts"], seed=1)) for name, x in each.items() if "lora_A" in name]
    assert len({float(x[0, 0]) for x in drawn}) == len(drawn)


def test_the_losses_are_the_formulas(model):
    trainer, (ids,) = started(model), random_prompts([7])
    new, base = (model.logprobs([ids], base=base)[0].detach().double() for base in (False, True))
    ratio, advantages = torch.tensor([0.5, 0.5, 1.0, 1.25, 2.0, 2.0]), torch.tensor([1.0, -1, 2, 1, 1, -1])
    weights = torch.tensor([1.0, 2, 0, 1, 1, 1])
    example = Example(ids, weights, old_logprobs=new - ratio.log(), advantages=advantages)
    clipped = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.3) * advantages)
    for loss, expected in [
        ("cross_entropy", -new),
        ("importance_sampling", -ratio * advantages),
        ("ppo", -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)),
        (PolicyLoss(clip_high=0.3, kl=0.5), clipped + 0.5 * ((base - new).exp() - (base - new) - 1)),
        (lambda logprobs, example: logprobs.cumsum(0) * example.advantages, new.cumsum(0) * advantages),
    ]:
        assert trainer.forward_backward([example], loss).loss == pytest.approx(
            float(weights.double() @ expected.double()) / 5, rel=1e-5
        )
    trainer.zero_grad()
    assert trainer.forward_backward([example], normalize="sum").loss == pytest.approx(-float(weights.double() @ new))


def test_logprobs_are_differentiable_and_refuse_changed_weights(model):
    trainer, batch = started(model, normalize="sum"), examples([40, 9])
    trainer.forward_backward(batch)
    expected = trainer.gradients()
    trainer.zero_grad()

    def loss():
        scores = model.logprobs([each.token_ids for each in batch], [each.temperature for each in batch])
        return -sum(score @ each.weights for score, each in zip(scores, batch, strict=True))

    loss().backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    assert_same_tensors(trainer.gradients(), expected)
    for change in trainer.step, lambda: model.embed.weight.mul_(2):
        stale = loss()
        change()
        with pytest.raises(RuntimeError, match="weights have changed"):
            stale.backward()


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_step_that_is_not_finite_leaves_everything_as_it_was(device, bad):
    def train(spoil):
        trainer = started(samebits.load("tiny-v4", device=device))
        for step in range(2):
            if spoil and step:
                trainer.forward_backward(examples([20]), lambda logprobs, _: logprobs * bad)
                with pytest.raises(FloatingPointError, match="lora_A"):
                    trainer.step()
            trainer.forward_backward(examples([30]))
            trainer.step()
        return trainer.weights()

    assert_same_tensors(train(True), train(False))


def test_a_call_that_raises_adds_nothing(model):
    trainer, batch = started(model, micro_batch_tokens=1), examples([20, 9])

    def fails_late(logprobs, example):
        return logprobs if example is batch[0] else logprobs.sum()

    found = []
    for fail in False, True:
        for _ in range(2):
            if fail:
                with pytest.raises(ValueError, match="one value for each of the 8"):
                    trainer.forward_backward(batch, fails_late)
            trainer.forward_backward(batch)
        found.append(trainer.gradients())
        trainer.zero_grad()
    assert_same_tensors(*found)


def test_new_requests_get_the_new_version_and_running_ones_keep_theirs(device):
    model, prompts = samebits.load("tiny-v4", device=device), random_prompts([140])
    trainer, engine = started(model), Engine(model, cache_tokens=2048)
    sampling = Sampling(max_tokens=30, seed=0, ignore_eos=True)
    engine.generate(prompts, sampling)
    old = engine.generate(prompts, sampling)  # a prefix hit, which has a graph of its own
    captures = engine.stats.graph_captures

    async def overlap():
        stream = engine.stream(prompts[0], sampling)
        await anext(stream)
        for _ in range(3):
            trainer.forward_backward(examples([30]))
            step = trainer.step()
        return step, [delta.rollout async for delta in stream if delta.rollout]

    step, running = asyncio.run(overlap())
    assert_same_rollouts(running, old)
    new = engine.generate(prompts, sampling)
    assert running[0].version == old[0].version < new[0].version == step.version
    assert (new[0].cached_tokens, engine.stats.graph_captures, len(model.rack.live)) == (0, captures, 1)
    counts = [trainer.forward_backward([Example.from_rollouts(each, 1.0)], "ppo").mismatches for each in (new, old)]
    assert counts == [0, 30]

    engine.release()
    assert engine.stats.cache_bytes == 0
    assert_same_rollouts(engine.generate(prompts, sampling), new)


@pytest.mark.parametrize("name", ["tiny-glm", "tiny-v4"])
def test_a_change_to_any_trained_tensor_reaches_the_engine(device, tmp_path, name):
    model, prompts = samebits.load(name, device=device), random_prompts([110])
    trainer, engine = started(model, indexer_loss=IndexerLoss()), Engine(model, cache_tokens=1024)
    sampling = Sampling(max_tokens=3, seed=0, ignore_eos=True, prompt_logprobs=True)
    last = engine.generate(prompts, sampling)
    for key, weight in trainer.adapter.weights.items():
        if ".layers.1." in key and "lora_A" not in key:
            weight.detach().add_(torch.randn_like(weight) * 0.2)
            before, last = last, engine.generate(prompts, sampling)
            assert not torch.equal(last[0].prompt_logprobs, before[0].prompt_logprobs), key
    trainer.save(tmp_path)
    fresh = samebits.load(name, device=device, adapter=tmp_path)
    assert_same_rollouts(Engine(fresh, cache_tokens=1024).generate(prompts, sampling), last)


def test_an_optimizer_of_the_users_reaches_the_model(model):
    started(model)
    optimizer, found = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-2, fused=True), []
    for _ in range(3):
        (loss := -model.logprobs(random_prompts([20]))[0].sum()).backward()
        optimizer.step()
        found.append(loss.item())
    assert found[0] > found[1] > found[2]
    model.load_state_dict(model.state_dict())


@pytest.mark.parametrize("setting", [torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_settings_change_nothing(setting):
    def train():
        trainer = Trainer(samebits.load("tiny-v4", device="cpu"), LoRA(2))
        trainer.forward_backward([Example(range(9))])
        return trainer.step()

    with setting():
        inside = train()
    assert inside == train()


def test_a_clipped_ratio_may_overflow(model):
    trainer = started(model)
    trainer.forward_backward([Example([1, 2, 3], old_logprobs=-200, advantages=1)], "ppo")
    assert trainer.step()[:2] == (pytest.approx(-1.2), 0)


def test_an_interrupted_update_is_never_saved(model, tmp_path, monkeypatch):
    trainer = started(model)
    trainer.save(tmp_path)
    trainer.forward_backward(examples([9]))
    monkeypatch.setattr(type(trainer.optimizer), "update", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        trainer.step()
    with pytest.raises(RuntimeError, match="interrupted"):
        trainer.save(tmp_path)
    trainer.load(tmp_path)
    trainer.save(tmp_path)


def test_a_new_lora_keeps_a_warmed_up_indexer_and_warns_of_other_work(tmp_path):
    model = samebits.load("tiny-glm", device="cpu")
    warm = Trainer(model, LoRA(targets=()), indexer_loss=IndexerLoss(warmup=True))
    warm.forward_backward(examples([40]))
    warm.step()
    warm.save(tmp_path)
    for each in model, samebits.load("tiny-glm", device="cpu", adapter=tmp_path):
        trainer = Trainer(each, LoRA(2))
        assert_same_tensors({name: x for name, x in trainer.weights().items() if "lora" not in name}, warm.weights())
    trainer.forward_backward(examples([9]))
    trainer.step()
    with pytest.warns(UserWarning, match="replaces the trained adapter"):
        Trainer(each, LoRA(2))


def test_only_sampled_tokens_of_an_episode_get_weight(model):
    trainer, engine, sampling = started(model), Engine(model), Sampling(max_tokens=2, temperature=0.7, ignore_eos=True)
    (first,) = engine.generate([[5, 6, 7]], sampling)
    second, apart = engine.generate([[5, 6, 7, *first.token_ids, 9], [5, 6, 8, 1, 1, 1]], sampling)
    example = Example.from_rollouts([first, second], 2.0)
    assert (example.weights.tolist(), example.advantages.tolist()) == ([0, 0, 1, 1, 0, 1, 1], [0, 0, 2, 2, 0, 2, 2])
    assert trainer.forward_backward([example], "grpo")[2:4] == (4, 0)
    with pytest.raises(ValueError, match="turn 1 does not start with the tokens of turn 0"):
        Example.from_rollouts([first, apart], 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: Example([1]), "at least 2 tokens"),
        (lambda model: Example([1, 2, 3], [1, 1, 1]), "weights must have 2 values"),
        (lambda model: Example([1, 2], advantages=math.nan), "advantages must be finite"),
        (lambda model: LoRA(0), "rank must be a positive integer"),
        (lambda model: Trainer(model, LoRA(targets=["qproj"])), "'qproj' matches nothing.*q_proj"),
        (lambda model: Trainer(model, LoRA(targets=["experts"])), "nothing to train"),
        (lambda model: Trainer(model, lr=-1), "lr must be 0 or more"),
        (lambda model: Trainer(model, indexer_loss=IndexerLoss()), "has no indexer"),
        (lambda model: Trainer(samebits.load("tiny-m3"), LoRA(targets=["indexer"])), "learns only from its own loss"),
        (lambda model: Trainer(samebits.load("tiny-m3", dtype="float16")), "too little range"),
        (lambda model: Trainer(model).forward_backward([Example([1, 2]), Example([1, 512])]), "example 1 has token id"),
        (lambda model: Trainer(model).forward_backward([Example([1] * 8193)]), "example 0 is too long"),
        (lambda model: Trainer(model).forward_backward([Example([1, 2])], "ppo"), "needs old_logprobs"),
        (lambda model: Trainer(model).forward_backward([], "mse"), "loss must be cross_entropy"),
        (lambda model: [t := Trainer(model), t.forward_backward([]), t.step()], "no gradients"),
        (lambda model: Trainer(model).forward_backward(Example([1, 2])), "wrap a single one"),
        (lambda model: Trainer(model).step(), "no gradients"),
        (lambda model: [Trainer(model), Trainer(model)][0].step(), "no longer this trainer's"),
        (lambda model: Engine(model).generate([[1]], Sampling(adapter="other")), "no adapter is named 'other'"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(model)


def test_a_frozen_adapter_stays_as_it_was_and_equals_its_save(model, tmp_path):
    trainer, sequences = started(model), random_prompts([20])
    (before,) = model.logprobs(sequences)
    model.freeze_adapter("default", "frozen")
    trainer.save_adapter(tmp_path)
    trainer.forward_backward(examples([20]))
    trainer.step()
    samebits.load_adapter(model, tmp_path, "saved")
    assert not model.logprobs(sequences)[0].equal(before)
    for name in "frozen", "saved":
        assert_same_bits(model.logprobs(sequences, adapter=name)[0], before.detach())


def test_other_targets_are_scored_and_learnt_as_if_each_came_next(model):
    trainer, (ids, targets) = started(model, normalize="sum"), random_prompts([6, 5])
    apart = [Example([*ids[: i + 1], target], [0] * i + [1]) for i, target in enumerate(targets)]
    expected = torch.stack([each[-1] for each in trainer.forward_backward(apart).logprobs])
    gradients = trainer.gradients()
    trainer.zero_grad()
    assert_same_bits(trainer.forward_backward([Example(ids, targets=targets)]).logprobs[0], expected)
    assert_same_bits(model.logprobs([ids], targets=[targets])[0].detach(), expected)
    torch.testing.assert_close(trainer.gradients(), gradients, rtol=1e-4, atol=1e-5)  # the sums are grouped otherwise
    with pytest.raises(ValueError, match="example 0 needs 5 targets"):
        trainer.forward_backward([Example(ids, targets=ids)])


@pytest.mark.parametrize(("lengths", "passes"), [([40, 40, 40], 1), ([65], 2)])
def test_on_cpu_layers_are_recomputed_only_if_a_micro_batch_is_too_large_to_keep(monkeypatch, lengths, passes):
    model, rows = samebits.load("tiny-llama", device="cpu", dtype="float32"), []
    monkeypatch.setattr("samebits.train.trainer._KEPT_BYTES", 64 * 2 * 32 * 64 * 4)  # 64 rows
    model.blocks[0].mlp.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    started(model, micro_batch_tokens=50, recompute=None).forward_backward(examples(lengths))
    assert sum(rows) == passes * (sum(lengths) - len(lengths))
