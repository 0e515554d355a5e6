import re

import pytest

import samebits
from tests.cli.test_cli import run

pytest.importorskip("triton")


def planned(line):
    """GiB by name, of the last part shown, and the text."""
    shown = run("plan", *line.split()).stdout
    return {name: float(size) for name, size in re.findall(r"  (\w[\w ]*?) +([\d.]+) GiB", shown)}, shown


def test_context_ranks_share_activations_and_expert_ranks_weights():
    (one, shown), (four, more) = (planned(f"slice-v4 --context 16384 --gpus {n} --cp {n} --ep {n}") for n in (1, 4))
    model = samebits.load("slice-v4", device="meta")
    assert one["weights"] == round(sum(weight.nbytes for weight in model.parameters()) / 2**30, 2)
    assert one["weights"] - four["weights"] == pytest.approx(4 * 24 * 3 * 4096 * 2048 * 2 / 2**30, abs=0.011)
    assert four["activations"] < 0.6 * one["activations"]
    assert "MiB" not in shown and "for context" in more
    # Three quarters of 4,096 rows' 6 pairs leave the rank, in 5 exchanges for each of 4 layers.
    sent = float(re.search(r"16,384 tokens: ([\d,.]+) MiB for experts", more)[1].replace(",", ""))
    assert sent == pytest.approx(0.75 * 4096 * 6 * 8192 * 5 * 4 / 2**20, rel=0.01)


def test_a_pipeline_only_trains_and_tensor_ranks_only_sample():
    assert "Rollout" not in (shown := planned("tiny-m3 --context 600 --gpus 2 --pp 2")[1]) and "for pipeline" in shown
    assert "Training" not in (shown := planned("tiny-m3 --context 600 --gpus 2 --tp 2")[1]) and "for tensor" in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 3 --cp 2", "does not divide"),
        ("--cp 2", "at least 2 GPUs"),
        ("--context 9000", "the model takes 8,192"),
        ("--indexer-loss", "no indexer"),
        ("--targets experts", "nothing to train"),
    ],
)
def test_a_job_that_would_be_refused_gets_no_plan(flags, message):
    with pytest.raises(ValueError, match=message):
        planned(f"tiny-llama --context 60 --gpus 1 {flags}")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("GLM-5.2-FP8", 41.6), ("DeepSeek-V4-Flash", None), ("Kimi-K2.5", None)])
def test_real_configs(real_configs, name, size):
    found, _ = planned(f"{real_configs}/{name}.json --gpus 32 --context 131072 --cp 32 --ep 32")
    assert found["total"] < 79 and found["weights"] == (size or found["weights"])
