"""Being right: gradients against transformers in float64, and against PEFT."""

import re

import pytest
import torch

import samebits
from samebits import IndexerLoss, LoRA, Numerics
from tests.helpers import assert_near, assert_same_bits
from tests.saved import save
from tests.train.helpers import EVERYTHING, assert_same_tensors, examples, started

CASES = {
    "llama": ("tiny-llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "qwen2": ("tiny-qwen2", {}),
    "qwen3-moe": ("tiny-qwen3-moe", {"norm_topk_prob": False}),
    "m3": ("tiny-m3", {"shared_intermediate_size": 72}),
    "v3": ("tiny-v3", {"n_shared_experts": 2}),
    "v32": ("tiny-v32", {}),
    "glm": ("tiny-glm", {}),
    "v4": ("tiny-v4", {}),
}


def mean_loss(run, batch):
    total = 0
    for example in batch:
        ids = torch.tensor([example.token_ids])
        logits = run(ids[:, :-1]).logits[0].double() / example.temperature
        total -= (logits.log_softmax(1).gather(1, ids[0, 1:, None])[:, 0] * example.weights).sum()
    return total / sum(int(example.weights.count_nonzero()) for example in batch)


def merged(oracle, factors, scale):
    """transformers' weights, each plus `scale * B @ A`."""
    weights = {name: weight.detach().clone() for name, weight in oracle.named_parameters()}
    for name in [name.removesuffix(".lora_A.weight") for name in factors if "lora_A" in name]:
        change = scale * factors[f"{name}.lora_B.weight"] @ factors[f"{name}.lora_A.weight"]
        rows = slice(len(change), None) if name.endswith("up_proj") else slice(len(change))
        fused = re.sub(r"(gate|up)_proj$", "gate_up_proj", name)
        if routed := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", fused):
            weights[routed[1] + routed[3]][int(routed[2]), rows] += change
        elif f"{name}.weight" in weights:
            weights[f"{name}.weight"] += change
        else:
            weights[f"{fused}.weight"][rows] += change
    return weights


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_float64_autograd_at_any_scale(tmp_path, case):
    oracle = save(tmp_path, CASES[case][0], **CASES[case][1]).double()
    oracle.set_experts_implementation("eager")
    model = samebits.load(tmp_path, device="cpu", numerics=Numerics(span=128))
    trainer, lengths = started(model, micro_batch_tokens=128), [290, 12]
    factors = {name: weight.double().requires_grad_() for name, weight in trainer.weights().items()}
    weights = merged(oracle, factors, 1.5)
    loss = mean_loss(
        lambda ids: torch.func.functional_call(oracle, weights, ids, {"use_cache": False}), examples(lengths)
    )
    loss.backward()
    for scale in 1e-9, 1e9:
        assert trainer.forward_backward(examples(lengths, scale)).loss == pytest.approx(loss.item() * scale, rel=1e-5)
        for name, gradient in trainer.gradients().items():
            if factors[name].grad.any():
                assert_near(gradient, factors[name].grad * scale, 1e-4)
            else:
                assert not gradient.any()
        trainer.zero_grad()


@pytest.mark.parametrize("name", ["tiny-m3", "tiny-glm", "tiny-v4"])
@pytest.mark.parametrize("more", [(), ("indexer",)])
def test_the_indexers_gradients_match_the_slope_of_its_loss(name, more):
    model = samebits.load(name, device="cpu", dtype="float32")
    trainer = started(model, LoRA(4, targets=("attention", *more)), indexer_loss=IndexerLoss(weight=3.0, warmup=True))
    batch = examples([60, 3])

    def loss():
        trainer.zero_grad()
        return trainer.forward_backward(batch).indexer_loss

    loss()
    gradients = trainer.gradients()
    assert gradients.keys() == {key for key in trainer.weights() if "indexer" in key}
    for key, gradient in gradients.items():
        if ".layers.1." in key:
            weight, step, sides = trainer.adapter.weights[key].detach(), gradient / gradient.norm() * 4e-3, []
            for move in step, -2 * step:
                weight += move
                sides.append(loss())
            weight += step
            assert 3 * (sides[0] - sides[1]) / 8e-3 == pytest.approx(float(gradient.norm()), rel=0.03), key


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tiny-qwen2", "tiny-qwen3-moe", "tiny-m3", "tiny-v3", "tiny-glm", "tiny-v4"])
def test_the_gpus_gradients_are_as_near_to_float32_as_the_cpus(name):
    def gradients(device, dtype):
        model = samebits.load(name, device=device, dtype=dtype)
        trainer = started(model, indexer_loss=IndexerLoss() if model.own_weights() else None)
        trainer.forward_backward(examples([700, 200, 30]))
        return {key: gradient.cpu() for key, gradient in trainer.gradients().items() if gradient.any()}

    exact, cpu, gpu = gradients("cpu", "float32"), gradients("cpu", "bfloat16"), gradients("cuda", "bfloat16")
    errors = [torch.stack([(x[key] - each).norm() / each.norm() for key, each in exact.items()]) for x in (cpu, gpu)]
    assert errors[1].median() < 1.5 * errors[0].median() and errors[1].max() < 2.5 * errors[0].max()


def test_peft_loads_our_adapter_and_gives_its_logprobs_and_gradients(tmp_path):
    peft = pytest.importorskip("peft")
    oracle = save(tmp_path / "base", "tiny-qwen3")
    trainer, batch = started(samebits.load(tmp_path / "base", device="cpu")), examples([90, 12])
    trainer.save(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(oracle, tmp_path / "adapter", is_trainable=True)
    (loss := mean_loss(theirs, batch)).backward()
    assert trainer.forward_backward(batch).loss == pytest.approx(loss.item(), rel=1e-6)
    expected = {name: weight.grad for name, weight in theirs.named_parameters() if weight.requires_grad}
    gradients = trainer.gradients()
    assert len(gradients) == len(expected)
    for name, gradient in gradients.items():
        assert_near(gradient, expected["base_model.model." + name.replace(".weight", ".default.weight")].double(), 1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options", "targets"),
    [("tiny-m3", {"vision": True}, ["attention"]), ("tiny-glm", {}, LoRA().targets), ("tiny-glm", {}, ["experts"])],
)
def test_peft_loads_our_sparse_adapters(tmp_path, name, options, targets):
    peft = pytest.importorskip("peft")
    oracle, batch = save(tmp_path / "base", name, **options), examples([70])
    trainer = started(samebits.load(tmp_path / "base", device="cpu"), LoRA(4, targets=targets))
    trainer.save(tmp_path / "adapter")
    loss = mean_loss(peft.PeftModel.from_pretrained(oracle, tmp_path / "adapter"), batch)
    assert trainer.forward_backward(batch).loss == pytest.approx(loss.item(), rel=1e-5)
    again = samebits.load(tmp_path / "base", device="cpu", adapter=tmp_path / "adapter")
    assert_same_tensors(samebits.Trainer(again).weights(), trainer.weights())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["tiny-llama", "tiny-glm", "tiny-m3"])
def test_we_load_what_peft_saves(tmp_path, name):
    peft = pytest.importorskip("peft")
    modules = [
        "o_proj",
        "lm_head",
        *{"tiny-llama": ["up_proj"], "tiny-glm": ["kv_b_proj"], "tiny-m3": ["q_proj"]}[name],
    ]
    patterns = {"rank_pattern": {"o_proj": 7}, "alpha_pattern": {r"layers\.1\..*": 2}, "use_rslora": True}
    config = peft.LoraConfig(r=3, target_modules=modules, init_lora_weights=False, **patterns)
    theirs, batch = peft.get_peft_model(save(tmp_path / "base", name), config), examples([70])
    theirs.save_pretrained(tmp_path / "adapter")
    model = samebits.load(tmp_path / "base", device="cpu", adapter=tmp_path / "adapter")
    trainer = samebits.Trainer(model, indexer_loss=None)
    result = trainer.forward_backward(batch)
    assert result.loss == pytest.approx(mean_loss(theirs, batch).item(), rel=1e-5)
    trainer.save(tmp_path / "again")
    again = samebits.load(tmp_path / "base", device="cpu", adapter=tmp_path / "again")
    assert_same_bits(again.logprobs([batch[0].token_ids])[0], result.logprobs[0])


@pytest.mark.parametrize("max_grad_norm", [None, 0.05])
def test_steps_match_torchs_adamw(max_grad_norm):
    options, schedule = {"betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}, samebits.Schedule(1e-2, 4, warmup=2)
    model = samebits.load("tiny-llama", device="cpu", dtype="float32")
    trainer = started(model, LoRA(4, targets=EVERYTHING), lr=schedule, max_grad_norm=max_grad_norm, **options)
    weights = {name: weight.double() for name, weight in trainer.weights().items()}
    optimizer = torch.optim.AdamW(weights.values(), **options)
    for rate in 5e-3, 1e-2, 1e-2, 5e-3:
        trainer.forward_backward(examples([30]))
        for name, gradient in trainer.gradients().items():
            weights[name].grad = gradient.double()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), max_grad_norm or 1e9)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        assert trainer.step()[1:3] == pytest.approx((float(norm), rate))
    for name, weight in trainer.weights().items():
        assert_near(weight, weights[name], 1e-6)
