import json
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import samebits
from samebits import CheckpointError, Engine, IndexerLoss, LoRA, Numerics, Sampling, Trainer
from tests.helpers import assert_same_bits, assert_same_rollouts, random_prompts
from tests.saved import edit_json
from tests.train.helpers import assert_same_tensors, examples, started

WEIGHTS, CONFIG, STATE = "adapter_model.safetensors", "adapter_config.json", "training_state.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def trained(name="tiny-llama", steps=1, **options):
    trainer = started(samebits.load(name, device="cpu", **options))
    for _ in range(steps):
        trainer.forward_backward(examples([30]))
        trainer.step()
    return trainer


def test_an_adapter_brings_its_numerics_and_its_bits(tmp_path):
    trainer, sequences = trained("tiny-v4", numerics=Numerics(kv="fp8", span=256)), random_prompts([50])
    trainer.save(tmp_path)
    model = samebits.load("tiny-v4", device="cpu", adapter=tmp_path)
    assert model.numerics == trainer.model.numerics
    assert_same_bits(model.logprobs(sequences)[0], trainer.model.logprobs(sequences)[0].detach())
    assert "base_model.model.model.layers.1.mlp.experts.7.up_proj.lora_B.weight" in load_file(tmp_path / WEIGHTS)
    assert_same_tensors(Trainer(model).weights(), trainer.weights())
    other = samebits.load("tiny-v4", device="cpu")
    with pytest.warns(UserWarning, match="was trained under"):
        samebits.load_adapter(other, tmp_path)
    with pytest.raises(ValueError, match="leave LoRA out"):
        Trainer(other, LoRA(8))


def test_another_adapter_under_the_same_name_finds_no_old_prefix(tmp_path):
    for steps in 1, 2:
        trained(steps=steps).save(tmp_path / str(steps))
    model, work = (
        samebits.load("tiny-llama", device="cpu", adapter=tmp_path / "1"),
        (random_prompts([70]), Sampling(max_tokens=4, seed=0)),
    )
    (engine := Engine(model)).generate(*work)
    samebits.load_adapter(model, tmp_path / "2")
    assert_same_rollouts(
        engine.generate(*work),
        Engine(samebits.load("tiny-llama", device="cpu", adapter=tmp_path / "2")).generate(*work),
    )
    model.unload_adapter()
    assert engine.generate(*work)[0].version == 0


def test_a_save_replaces_only_its_own_run_and_survives_a_failure(tmp_path, monkeypatch):
    first, second = trained(), trained(steps=2)
    first.save(tmp_path, notes={"epoch": 3})
    first.save(tmp_path, notes={"epoch": 4})
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="overwrite=True"):
        second.save(tmp_path)

    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        if path.name == STATE:
            raise SafetensorError("no space left")

    monkeypatch.setattr("samebits.checkpoint.atomic.save_file", full_disk)
    with pytest.raises(OSError, match="no space"):
        second.save(tmp_path, overwrite=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert (second.load(tmp_path), second.steps) == ({"epoch": 4}, 1)
    assert_same_tensors(second.weights(), first.weights())
    monkeypatch.undo()
    second.save(tmp_path)
    with pytest.raises(FileExistsError):
        first.save(tmp_path)


def test_format_1_still_opens():
    """The folder was written by the first release, and must never be written again."""
    folder = Path(__file__).parent / "format-1"
    model = samebits.load("tiny-glm", device="cpu", adapter=folder)
    trainer = Trainer(model, LoRA(1, targets=["o_proj"]))
    assert model.numerics == Numerics(kv="fp8", span=128)
    weights = trainer.weights()
    assert (trainer.load(folder), trainer.steps) == ({"run": "first"}, 2)
    assert_same_tensors(trainer.weights(), weights)
    assert all(weight.any() for weight in weights.values())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: trained("tiny-qwen3"), "is for llama, not qwen3"),
        (lambda: trained(numerics=Numerics(span=128)), "trained under .*span=512"),
        (lambda: Trainer(samebits.load("tiny-llama", device="cpu"), LoRA(8)), "another kind of adapter"),
        (lambda: started(samebits.load("tiny-llama", device="cpu"), LoRA(4, 1, ["attention", "mlp", "head"])), "alpha"),
    ],
)
def test_a_trainer_of_another_kind_refuses_the_state(tmp_path, make, message):
    trained().save(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        make().load(tmp_path)


def rewrite(folder, metadata=None, **changes):
    tensors = {**load_file(folder / WEIGHTS), **changes}
    save_file({name: x.clone() for name, x in tensors.items() if x is not None}, folder / WEIGHTS, metadata)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / CONFIG, use_dora=True), "use_dora is not supported"),
        (lambda folder: edit_json(folder / CONFIG, peft_type="IA3"), "only LORA"),
        (lambda folder: edit_json(folder / CONFIG, init_lora_weights="pissa"), "changed base model"),
        (lambda folder: edit_json(folder / CONFIG, lora_alpha="8"), "alpha must be a number"),
        (lambda folder: (folder / WEIGHTS).unlink(), "pickled weights are never read"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"short"), "cannot read"),
        (lambda folder: rewrite(folder, {"samebits": json.dumps({"version": 2})}), "format version 2"),
        (lambda folder: rewrite(folder, **{f"{Q}.lora_A.weight": None}), "no place for .*q_proj.lora_B"),
        (lambda folder: rewrite(folder, **{f"{Q}.lora_A.weight": torch.ones(4, 9)}), r"needs floats \[4, 64\]"),
        (lambda folder: rewrite(folder, **{f"{Q}.lora_A.weight": torch.ones(4, 64) / 0}), "not finite"),
    ],
)
def test_an_adapter_that_cannot_be_honoured_is_refused(tmp_path, damage, message):
    trained(steps=0).save(tmp_path)
    damage(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        samebits.load("tiny-llama", device="cpu", adapter=tmp_path)


def test_an_indexers_own_weights_are_saved_and_stay_frozen_without_its_loss(tmp_path):
    trainer = started(samebits.load("tiny-m3", device="cpu"), indexer_loss=IndexerLoss(warmup=True))
    trainer.forward_backward(examples([70]))
    trainer.step()
    trainer.save(tmp_path)
    later = Trainer(samebits.load("tiny-m3", device="cpu", adapter=tmp_path), weight_decay=0.5)
    later.forward_backward(examples([70]))
    later.step()
    for name, weight in later.weights().items():
        assert torch.equal(weight, trainer.weights()[name]) == ("indexer" in name)
