import pytest
import torch

import samebits
from tests.helpers import assert_same_bits, random_prompts


@pytest.fixture
def model(device):
    return samebits.load("tiny-m3", device=device)


def test_1500_tokens_score_the_same_in_any_chunks(model):
    sequence = random_prompts([1500])
    whole = model.logprobs(sequence, chunk_tokens=2048)[0]
    assert (whole.shape, whole.dtype) == ((1499,), torch.float32)
    for size in (1024, 248, 127):
        assert_same_bits(model.logprobs(sequence, chunk_tokens=size)[0], whole)


def test_a_sequence_scores_the_same_whatever_it_is_packed_with(model):
    a, other, b = random_prompts([5, 9, 130])
    alone = model.logprobs([b], 0.7)[0]
    assert_same_bits(model.logprobs([a, b], 0.7)[1], alone)
    assert_same_bits(model.logprobs([other, [3], torch.tensor(b), a], [2.0, 1.0, 0.7, 1.0])[2], alone)


def test_one_token_has_no_scores_and_no_sequences_give_no_list_items(model):
    assert model.logprobs([[7]])[0].shape == (0,)
    assert model.logprobs([]) == []


def test_the_callers_autocast_changes_nothing(model):
    sequences = random_prompts([40])
    with torch.autocast(model.device.type, torch.float16):
        inside = model.logprobs(sequences)[0]
    assert_same_bits(inside, model.logprobs(sequences)[0])


def test_the_callers_default_device_and_attention_backend_change_nothing():
    model, sequences = samebits.load("tiny-m3", device="cpu", dtype="float32"), random_prompts([90])
    with torch.device("meta"), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        inside = model.logprobs(sequences)[0]
    assert_same_bits(inside, model.logprobs(sequences)[0])


def test_a_global_setting_that_would_change_bits_is_refused():
    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.raises(ValueError, match="matmul precision"):
            samebits.load("tiny-llama", device="cpu").logprobs([[1, 2]])
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("sequences", "temperature", "message"),
    [
        ([[1], []], 1.0, "sequence 1 is empty"),
        ([[1, 512]], 1.0, "token id 512, out of range"),
        ([[1, -1]], 1.0, "token id -1, out of range"),
        ([[1.5, 2]], 1.0, "integer token ids"),
        ([1, 2, 3], 1.0, "integer token ids"),
        ([[1] * 8193], 1.0, "too long"),
        ([[1, 2]], 0.0, "temperature must be"),
        ([[1, 2]], [1.0, 1.0], "2 temperatures for 1 sequences"),
    ],
)
def test_bad_input_is_named(sequences, temperature, message):
    with pytest.raises(ValueError, match=message):
        samebits.load("tiny-llama", device="cpu").logprobs(sequences, temperature)
