import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import samebits
from samebits.checkpoint.adapters import read_adapter
from samebits.cli import main
from samebits.runs.order import rows_of_step
from tests.cli.test_cli import run
from tests.helpers import assert_same_bits, random_prompts
from tests.runs.chats import tokenizer
from tests.saved import edit_json, save

ROWS = random_prompts([9, 30, 5, 17, 12])
GRPO = "--reward rewards.py:low --group 3 --max-tokens 4"
REWARDS = """
import os

calls = 0

def low(rollout, row):
    '''A file named `fault` holds a line of code to run in step 4.'''
    global calls
    calls += 1
    score = sum(token < 256 for token in rollout.token_ids) + row.pop("bonus")
    if calls == 20 and os.path.exists("fault"):
        return eval(open("fault").read())
    return score
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("rows.jsonl", [{"input_ids": ids, "bonus": i} for i, ids in enumerate(ROWS)])
    Path("rewards.py").write_text(REWARDS)


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def arguments(out, flags, model="tiny-llama"):
    return ["train", model, *f"--data rows.jsonl --out {out} --batch 2 --lr 0.01 {flags}".split()]


def train(out, flags="", model="tiny-llama", status=0):
    result = run(*arguments(out, flags, model))
    assert result.exit_code == status, result.output
    return result


def adapter(out):
    return Path(out, "adapter_model.safetensors").read_bytes()


def log(out, name="log.jsonl"):
    records = map(json.loads, Path(out, name).read_text().splitlines())
    return [{key: value for key, value in record.items() if key != "tokens_per_second"} for record in records]


def test_it_is_the_trainer_on_the_steps_rows(device):
    printed = train("out", f"--seed 3 --rank 4 --eval rows.jsonl --device {device}", "tiny-m3").stdout
    model = samebits.load("tiny-m3", device=device)
    trainer = samebits.Trainer(model, samebits.LoRA(rank=4, seed=3), lr=0.01)
    for step, record in zip(range(3), log("out"), strict=True):
        trainer.forward_backward([samebits.Example(ROWS[i]) for i in rows_of_step(5, 2, 3, step)])
        assert (record["loss"], record["grad_norm"], record["lr"]) == trainer.step()[:3]
    trainer.save("own")
    assert adapter("out") == adapter("own")
    with torch.no_grad():
        assert record["eval_loss"] == pytest.approx(-torch.cat(model.logprobs(ROWS)).double().mean().item(), rel=1e-12)
    assert "step 3/3  loss " in printed

    flags = f"--ids --json --max-tokens 3 --adapter out --device {device}".split()
    rollout = json.loads(run("generate", "tiny-m3", "1,2", *flags).stdout)
    assert_same_bits(torch.tensor(rollout["logprobs"]), model.logprobs([[1, 2, *rollout["token_ids"]]])[0][1:].detach())


@pytest.mark.parametrize(
    ("model", "flags"),
    [("tiny-v4", "--indexer-loss sparse --warmup 3"), ("tiny-llama", f"{GRPO} --kl 0.1 --updates 2 --keep-rollouts")],
)
def test_a_longer_resume_with_other_micro_batches_equals_an_unbroken_run(model, flags, device):
    flags += f" --device {device}"
    train("whole", f"{flags} --steps 4", model)
    train("parts", f"{flags} --steps 2 --resume --micro-batch-tokens 1", model)
    train("parts", f"{flags} --steps 4 --resume --save-every 1", model)
    assert adapter("parts") == adapter("whole")
    assert log("parts") == log("whole")


def test_a_killed_run_resumes_to_the_bytes_of_an_unbroken_one(pytestconfig):
    def process(out, more=""):
        command = [sys.executable, "-m", "samebits", *arguments(out, f"{flags} {more}")]
        environment = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath / "src")}
        return subprocess.run(command, env=environment, capture_output=True).returncode

    flags = "--reward rewards:low --group 3 --max-tokens 4 --steps 5 --save-every 2 --keep-rollouts --schedule cosine"
    assert process("whole") == 0
    Path("fault").write_text("os.kill(os.getpid(), 9)")
    assert process("parts") == -signal.SIGKILL
    assert len(log("parts")) == 3
    Path("fault").unlink()
    with open("parts/log.jsonl", "a") as file:
        file.write('{"step": 4, "lo')
    assert process("parts", "--resume --micro-batch-tokens 20") == 0
    assert log("parts") == log("whole")
    for name in "adapter_model.safetensors", "training_state.safetensors", "rollouts.jsonl":
        assert Path("parts", name).read_bytes() == Path("whole", name).read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_steps_that_are_done(number):
    train("three", f"{GRPO} --steps 3")
    Path("fault").write_text(f"os.kill(os.getpid(), {number:d})")
    result = train("out", f"{GRPO} --steps 9", status=128 + number)
    assert "Step 3 is saved in out; the same command with --resume" in result.stderr
    assert (adapter("out"), log("out")) == (adapter("three"), log("three"))


def test_a_kill_among_a_saves_renames_is_repaired():
    train("one", "--steps 1")
    train("two", "--steps 2")
    shutil.copytree("one", "later")
    shutil.copy("two/adapter_model.safetensors", "later")
    shutil.copytree("one", "first")
    Path("first/.saving-x").mkdir()
    shutil.move("first/training_state.safetensors", "first/.saving-x")
    for out in "first", "later":
        train(out, "--steps 1 --resume")
        assert (adapter(out), log(out), sorted(os.listdir(out))) == (
            adapter("one"),
            log("one"),
            sorted(os.listdir("one")),
        )


@pytest.mark.parametrize(
    ("fault", "message"),
    [("{}['[b]']", "raised KeyError: '[b]' (at "), ("float('nan')", "returned nan"), ("'1'", "returned '1'")],
)
def test_a_bad_reward_names_its_row_and_leaves_the_last_save(fault, message, monkeypatch, capsys):
    train("two", f"{GRPO} --steps 2")
    Path("fault").write_text(fault)
    monkeypatch.setattr(sys, "argv", ["samebits", *arguments("out", f"{GRPO} --steps 9 --save-every 2")])
    with pytest.raises(SystemExit, match="2"):
        main()
    error, advice = capsys.readouterr().err.splitlines()
    line = rows_of_step(5, 2, 0, 3)[0] + 1
    assert error.startswith(f"error: rows.jsonl, line {line}: the reward rewards.py:low {message}")
    assert advice.startswith("Step 2 is saved")
    assert adapter("out") == adapter("two")


def test_a_reward_that_changes_its_rollout_changes_nothing_that_is_learnt():
    Path("rewards.py").write_text(
        REWARDS + "\ndef vandal(rollout, row):\n    score = low(rollout, row)\n"
        "    rollout.token_ids.reverse(), rollout.prompt_ids.pop(), rollout.logprobs.zero_()\n    return score\n"
    )
    for out in "low", "vandal":
        train(out, f"{GRPO.replace('low', out)} --steps 1")
    assert (adapter("vandal"), log("vandal")) == (adapter("low"), log("low"))


def test_a_gradient_that_is_not_finite_leaves_the_last_save():
    train("one", "--steps 1 --lr 1e30")
    with pytest.raises(FloatingPointError, match="not finite"):
        train("out", "--steps 3 --lr 1e30 --save-every 1")
    assert adapter("out") == adapter("one")


def test_equal_prompts_get_other_samples_in_each_place_and_step():
    write("rows.jsonl", [{"prompt": [1, 2, 3], "bonus": 0}])
    train("out", f"{GRPO} --steps 2 --lr 0 --keep-rollouts --temperature 0.9 --eval rows.jsonl --eval-every 1")
    rollouts, (first, second) = log("out", "rollouts.jsonl"), log("out")
    assert len({tuple(rollout["token_ids"]) for rollout in rollouts}) == len(rollouts) == 12
    assert first["reward"] == pytest.approx(sum(rollout["reward"] for rollout in rollouts[:6]) / 6)
    assert first["mismatches"] == second["mismatches"] == 0
    assert first["eval_reward"] == second["eval_reward"]


def test_chats_are_learnt():
    save("model", "tiny-llama")
    tokenizer().save_pretrained("model")
    write("rows.jsonl", [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]}])
    train("out", "--steps 8", "model")
    assert log("out")[0]["learnt_tokens"] == 2 * 3
    assert run("generate", "model", "Hi", "--adapter", "out", "--temperature", "0").stdout == "Yo\n"


def test_span_changes_that_field_alone_and_a_starting_adapter_is_continued():
    train("first", "--steps 1 --kv fp8 --rank 2")
    train("second", "--steps 1 --adapter first --span 128 --lr 0")
    first, second = read_adapter("first"), read_adapter("second")
    assert second.numerics == replace(first.numerics, span=128) == samebits.Numerics(kv="fp8", span=128)
    assert first.tensors.keys() == second.tensors.keys()
    for name, tensor in first.tensors.items():
        assert torch.equal(second.tensors[name], tensor)


def test_a_result_is_replaced_only_when_asked_and_resumed_only_as_it_was():
    train("out", "--steps 2")
    write("other.jsonl", [{"input_ids": [1, 2]}])
    before = adapter("out"), log("out")
    changes = "--lr 0.1", "--batch 3", "--seed 1", "--rank 2", "--span 128", "--dtype float16", "--data other.jsonl"
    for change in *changes, "--schedule linear", GRPO:
        with pytest.raises(ValueError, match=f"would change: {change.split()[0]} was"):
            train("out", f"--steps 3 --resume {change}")
    for flags, model, message in [
        ("--resume", "tiny-qwen3", "MODEL was"),
        ("--resume --steps 1", "tiny-llama", "already at step 2"),
        ("", ".", "already holds an adapter"),
    ]:
        with pytest.raises(ValueError, match=message):
            train("out", flags, model)
    with open("out/log.jsonl", "a") as file, pytest.raises(ValueError, match="another run"):
        fcntl.flock(file, fcntl.LOCK_EX)
        train("out", "--overwrite")
    Path("out/training_state.safetensors").unlink()
    with pytest.raises(ValueError, match="no save"):
        train("out", "--resume")
    assert (adapter("out"), log("out")) == before
    train("out", "--steps 1 --overwrite")
    assert adapter("out") != before[0]
    assert log("out") == before[1][:1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data absent.jsonl", "cannot read absent.jsonl"),
        ("--eval rewards.py", "rewards.py, line 2"),
        ("--out rows.jsonl", "its own input"),
        ("--out rewards.py", "must be a folder"),
        ("--span 100", "multiple of 128"),
        ("--steps 0", "--steps must be"),
        ("--lr nan", "learning rate"),
        ("--kl 0.1", "need --reward"),
        ("--targets indexer", "needs --indexer-loss"),
        ("--device meta", "must be cpu"),
        ("--reward rewards.py", "module:function"),
        ("--reward rewards.py:high", "no function 'high'"),
        ("--reward absent:low", "No module named 'absent'"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(flags, message):
    with pytest.raises(ValueError, match=message):
        train("out", flags, ".")
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["log.jsonl", "rollouts.jsonl"])
def test_another_programs_log_is_left_alone(name):
    Path("out").mkdir()
    write(f"out/{name}", [{"step": 1, "loss": 2.5}])
    with pytest.raises(ValueError, match=f"{name} is not from"):
        train("out", "--resume")
    assert log("out", name) == [{"step": 1, "loss": 2.5}]


def test_a_run_that_cannot_take_a_step_overwrites_nothing():
    train("out", "--steps 1")
    before = adapter("out"), log("out")
    write("rows.jsonl", [{"input_ids": [1, 2]}])
    with pytest.raises(ValueError, match="raised KeyError"):
        train("out", f"{GRPO} --overwrite")
    assert (adapter("out"), log("out")) == before


def test_a_changed_template_or_config_is_not_resumed():
    save("model", "tiny-llama")
    tokenizer().save_pretrained("model")
    train("out", "--steps 1", "model")
    tokenizer("{{ messages }}").save_pretrained("model")
    with pytest.raises(ValueError, match="chat template was"):
        train("out", "--resume", "model")
    edit_json(Path("model/config.json"), rms_norm_eps=0.1)
    with pytest.raises(ValueError, match="config was"):
        train("out", "--resume", "model")


def test_every_row_is_checked_before_the_first_step():
    write("rows.jsonl", [*[{"input_ids": [1, 2]}] * 50, {"input_ids": [1] * 8193}])
    with pytest.raises(ValueError, match=r"rows.jsonl, line 51: it is too long: it has 8193 tokens"):
        train("out", "--steps 1")
    assert not Path("out").exists()


def test_a_finished_run_is_scored_again_however_its_paths_are_spelt():
    train("first", "--steps 1")
    flags = "--steps 1 --group 2 --max-tokens 2 --resume"
    train("out", f"{flags} --adapter first --reward rewards.py:low")
    before = adapter("out"), log("out")
    for reward in "rewards:low", f"{Path.cwd()}/rewards.py:low":
        printed = train("out", f"{flags} --adapter {Path.cwd()}/first/ --reward {reward} --eval rows.jsonl").stdout
        assert "step 1/1  eval reward" in printed
    assert (adapter("out"), log("out")) == before
    train("first", "--steps 2 --resume")
    with pytest.raises(ValueError, match="--adapter was"):
        train("out", f"{flags} --adapter first --reward rewards:low")
