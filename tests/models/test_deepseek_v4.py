import pytest
import torch

import samebits
from samebits import Engine, Numerics, Sampling
from samebits.check.oracle import oracle_scores
from tests.helpers import assert_same_bits, assert_same_rollouts, random_prompts
from tests.saved import save

EDGES = [3, 4, 5, 127, 128, 129]


def test_lengths_and_cuts_at_the_edges_of_groups(tmp_path):
    oracle, (sequence,) = save(tmp_path, "tiny-v4"), random_prompts([300])
    model = samebits.load(tmp_path, device="cpu")
    whole = model.logprobs([sequence])[0]
    for edge in EDGES:
        short = model.logprobs([sequence[: edge + 1]])[0]
        assert (short - oracle_scores(oracle, sequence[: edge + 1])).abs().max() < 1e-4
        assert_same_bits(short, whole[:edge])
        assert_same_bits(model.logprobs([sequence], chunk_tokens=edge)[0], whole)


def test_a_running_sequence_holds_a_constant_number_of_window_pages_and_still_hits(device):
    model = samebits.load("tiny-v4", device=device)
    engine = Engine(model, max_batch_tokens=128, max_running=1, cache_tokens=4096, graphs=False)
    pages, held = engine._pool.pages, []

    def count(*_):
        held.append(sum(each.count - each.available for window, each in pages.items() if window))

    prompts, sampling = random_prompts([2000]), Sampling(max_tokens=3, seed=0, ignore_eos=True)
    with engine.model.embed.register_forward_hook(count):
        first = engine.generate(prompts, sampling)
    assert max(held) == held[1] == 13
    again = engine.generate(prompts, sampling)
    assert again[0].cached_tokens == 1920
    assert_same_rollouts(again, first)


@pytest.mark.parametrize(
    ("name", "index", "sizes"), [("slice-glm", "fp8", {656, 132}), ("slice-v4", "mxfp4", {583, 68, 2048, 4096, 8192})]
)
def test_packed_rows_take_the_familys_bytes(name, index, sizes):
    model = samebits.load(name, device="meta", numerics=Numerics(kv="fp8", index=index))
    assert {state.row_bytes for state in model.states} == sizes


def test_packed_caches_hold_more_tokens():
    plain, rounded = (
        samebits.load("tiny-glm", device="cpu", numerics=n) for n in (None, Numerics(kv="fp8", index="fp8"))
    )
    tokens = [Engine(model, max_running=4096).stats.cache_tokens for model in (plain, rounded)]
    assert tokens[1] / tokens[0] == pytest.approx((3 * 96 + 2 * 64) / (3 * 68 + 2 * 36), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "numerics", "message"),
    [
        ("tiny-llama", Numerics(index="fp8"), "no indexer"),
        ("tiny-m3", Numerics(index="mxfp4"), "not mxfp4"),
        ("tiny-m3", "fp8", "Numerics"),
    ],
)
def test_numerics_that_a_model_cannot_honour_are_refused(name, numerics, message):
    with pytest.raises(ValueError, match=message):
        samebits.load(name, numerics=numerics)


def test_a_model_cannot_be_cast():
    with pytest.raises(TypeError, match="dtype= to load"):
        samebits.load("tiny-v4").to(torch.bfloat16)
