import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import samebits
from samebits import CheckpointError, Engine, IndexerLoss, LoRA, Numerics, Sampling, ops
from samebits.check.oracle import load_oracle
from samebits.checkpoint import conversion
from samebits.checkpoint.conversion import convert
from samebits.checkpoint.writing import FORMATS
from samebits.ops.coded import Coded
from samebits.ops.scaled import MXFP4, quantize
from tests.checkpoint.published import fp8
from tests.checkpoint.test_load import edit_tensors
from tests.checkpoint.test_quantized import DOWN, EXACT, matrices
from tests.cli.test_cli import run
from tests.helpers import assert_same_bits, random_prompts
from tests.models.test_oracle import largest_gap
from tests.saved import save
from tests.train.helpers import EVERYTHING, examples, started

ERRORS = {"bf16": 0.002, "fp8": 0.03, "mxfp8": 0.03, "mxfp4": 0.125}


def values(folder):
    found = matrices(samebits.load(folder, **EXACT))
    return {name: (x.dequantize() if isinstance(x, Coded) else x).float() for name, x in found.items()}


def stored(folder):
    return {name: x for shard in folder.glob("*.safetensors") for name, x in load_file(shard).items()}


@pytest.mark.parametrize("to", ["fp8", "mxfp8", "mxfp4"])
def test_quantizing_is_near_and_keeps_what_the_format_can_hold(device, to):
    blocks, x = FORMATS[to], torch.randn(200, 160, device=device) * 1e-7
    x[130:, 128:] = 0
    once = ops.dequantize(*quantize(x, blocks, True), blocks, torch.float32)
    assert (once - x).norm() < ERRORS[to] * x.norm() and not once[130:, 128:].any()
    assert ops.dequantize(*quantize(once, blocks, True), blocks, torch.float32).equal(once)


def test_mxfp4_clips_a_block_if_that_is_nearer():
    x = torch.tensor([[6.1, *[0.5] * 31], [11.0, *[1.0] * 31]])
    assert ops.dequantize(*quantize(x, MXFP4), MXFP4, torch.float32)[:, :2].tolist() == [[6, 0.5], [12, 1]]


@pytest.mark.parametrize(
    ("kind", "to"),
    [
        ("glm", "mxfp4"),
        ("glm", "bf16"),
        ("v4", "mxfp8"),
        ("k2.5", "fp8"),
        ("llama-exl3", "bf16"),
        ("llama-exl3", "fp8"),
    ],
)
def test_the_result_loads_and_its_error_is_as_reported(published, tmp_path, device, kind, to):
    packed, plain = published(kind)
    report = convert(packed, tmp_path / "out", to, device=device, shard_bytes=200_000)
    before, after = values(plain), values(tmp_path / "out")
    errors = [float((after[name] - x).norm() / x.norm()) for name, x in before.items() if x.any()]
    assert max(errors) < 1.3 * ERRORS[to] and report.share("error") < ERRORS[to]
    assert max(errors) == pytest.approx(report.worst[0], rel=0.1, abs=1e-6)
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    for name, view in matrices(samebits.load(tmp_path / "out", **EXACT)).items():
        if any(word in name for word in ("embed", "norm", "lm_head", "mlp.gate.", "weights_proj", "hc")):
            assert not isinstance(view, Coded)


@pytest.mark.parametrize(("kind", "to"), [("m3", "fp8"), ("v4", "fp8"), ("glm", "fp8"), ("kimi-mxfp4", "mxfp4")])
def test_names_are_kept_and_so_are_values_that_fit(published, tmp_path, kind, to):
    packed, plain = published(kind)
    report = convert(packed, tmp_path / "out", to, device="cpu")
    assert report.share("error") < 1e-5 and (kind == "m3" or not report.inexact)
    before, after = stored(packed), stored(tmp_path / "out")
    assert after.keys() == before.keys()
    for name in before:
        if before[name].dtype == torch.float32 or "vision" in name:
            assert_same_bits(after[name], before[name])
    model = samebits.load(tmp_path / "out", **EXACT)
    assert largest_gap(model, load_oracle(plain, model, torch.float32), [20]) < 1e-3


def test_draft_layers_follow_the_new_format_and_small_files_are_kept(published, tmp_path):
    source, (draft, exact) = shutil.copytree(published("v4")[0], tmp_path / "in"), fp8((64, 64), scale="scale")
    edit_tensors(source, **{f"mtp.0.e_proj.{leaf}": x for leaf, x in draft.items()}, **{"mtp.0.x.weight": exact})
    (source / "encoding").mkdir()
    for name in "encoding/chat.py", "LICENSE", "pytorch_model.bin", ".git":
        (source / name).write_text(name)
    convert(source, out := source / "bf16", "bf16", device="cpu")
    assert {x.name for x in out.rglob("*")} == {"config.json", "model.safetensors", "LICENSE", "encoding", "chat.py"}
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    assert {name for name in stored(out) if "mtp" in name} == {"mtp.0.e_proj.weight", "mtp.0.x.weight"}
    assert_same_bits(stored(out)["mtp.0.e_proj.weight"], exact.bfloat16())
    assert_same_bits(stored(out)["mtp.0.x.weight"], exact)


@pytest.mark.parametrize(("name", "to"), [("tiny-m3", "bf16"), ("tiny-m3", "mxfp8"), ("tiny-v4-fp4", "bf16")])
def test_built_in_models_and_stacked_experts(tmp_path, name, to):
    convert(name, tmp_path / "out", to, device="cpu")
    before, after = values(name), values(tmp_path / "out")
    assert all((after[key] - x).norm() <= (to != "bf16") * 1.3 * ERRORS[to] * x.norm() for key, x in before.items())
    assert any("gate_up_proj" in key for key in stored(tmp_path / "out")) == ((name, to) == ("tiny-m3", "bf16"))


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-m3", "tiny-glm-fp8", "tiny-v4-fp4"])
def test_merging_gives_the_adapters_weights(tmp_path, monkeypatch, name):
    model = samebits.load(name, **EXACT)
    trainer = started(model, LoRA(4, 6.0, EVERYTHING), indexer_loss=IndexerLoss() if model.own_weights() else None)
    trainer.forward_backward(examples([120]))
    trainer.step()
    trainer.save(tmp_path / "adapter")
    monkeypatch.setattr(conversion, "_PLAIN", torch.float32)  # or rounding would hide a wrong weight
    report = convert(name, tmp_path / "out", "bf16", merge=tmp_path / "adapter", device="cpu")
    assert report.merged and report.share("adapter") > 0.01
    result, sequences = samebits.load(tmp_path / "out", **EXACT), random_prompts([120])
    assert (result.logprobs(sequences)[0] - model.logprobs(sequences)[0]).abs().max() < 1e-4
    assert all(weight.equal(trainer.weights()[key]) for key, weight in result.own_weights().items())


def test_a_merge_that_rounds_back_to_the_base_is_refused(tmp_path):
    convert("tiny-qwen3", tmp_path / "base", "mxfp4", device="cpu")
    trainer = samebits.Trainer(samebits.load(tmp_path / "base", device="cpu"), LoRA(4), lr=1e-3)
    trainer.forward_backward(examples([40]))
    trainer.step()
    trainer.save(tmp_path / "adapter")
    options = {"merge": tmp_path / "adapter", "device": "cpu"}
    with pytest.raises(ValueError, match=r"leaves only .* of the adapter's change"):
        convert(tmp_path / "base", tmp_path / "out", "mxfp4", **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]
    assert convert(tmp_path / "base", tmp_path / "out", "bf16", **options).surviving > 0.7


@pytest.mark.parametrize("to", ["fp8", "mxfp8"])
def test_transformers_reads_our_fp8(tmp_path, to):
    pytest.importorskip("accelerate")
    save(tmp_path / "in", "tiny-qwen3", hidden_size=256, intermediate_size=384, head_dim=64)
    convert(tmp_path / "in", tmp_path / "out", to, device="cpu")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    config.quantization_config["dequantize"] = True
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", config=config)
    assert largest_gap(samebits.load(tmp_path / "out", **EXACT), theirs, [40]) < 1e-4


def test_the_command_tells_what_was_lost_and_refuses_an_existing_folder(tmp_path):
    said = run("convert", "tiny-glm", str(tmp_path / "a"), "--to", "mxfp4", "--device", "cpu").stdout
    assert "loses precision" in said and "needs a multiple of 32 inputs" in said
    said = run("convert", str(tmp_path / "a"), str(tmp_path / "b"), "--to", "bf16", "--device", "cpu").stdout
    assert "No value was rounded" in said
    with pytest.raises(FileExistsError):
        convert("tiny-glm", tmp_path / "a", "fp8")
    with pytest.raises(ValueError, match="must be one of bf16"):
        convert("tiny-glm", tmp_path / "c", "int4")


@pytest.mark.parametrize("damaged", [f"{DOWN}.weight_scale_inv", f"{DOWN}.weight"])
def test_a_failure_leaves_nothing(published, tmp_path, damaged):
    source = shutil.copytree(published("glm")["scale" not in damaged], tmp_path / "in")
    edit_tensors(source, **{damaged: stored(source)[damaged] * torch.nan})
    with pytest.raises(CheckpointError, match=f"{damaged} has .* not finite"):
        convert(source, tmp_path / "out", "fp8", device="cpu", shard_bytes=10_000)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("to", ["fp8", "mxfp4"])
def test_smollm_still_answers(smollm, tmp_path, device, to):
    convert(smollm, tmp_path / to, to, device=device)
    model = samebits.load(tmp_path / to, device=device, numerics=Numerics(activations="fp8"))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (answer,) = Engine(model, cache_tokens=256).generate([question], Sampling(max_tokens=7, temperature=0))
    assert "Paris" in answer.text
