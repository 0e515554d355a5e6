import numpy as np
import pytest
import torch

from samebits import ops
from samebits.ops import gumbel
from tests.helpers import assert_near, assert_same_bits, assert_same_bits_in_any_batch


@pytest.mark.parametrize("vocabulary", [2, 5003])
def test_logprobs_match_float64(body, vocabulary):
    logits, heat = body.tensor(torch.randn(3, vocabulary) * 4), body.tensor([1.0, 0.7, 2.0])
    tokens = body.tensor(torch.randint(vocabulary, (3, 2)), torch.int32)
    exact = (logits.double() / heat[:, None]).log_softmax(1).gather(1, tokens.long())
    assert_near(ops.logprobs(logits, tokens, heat), exact, 1e-6)


def test_logprobs_match_the_definition_at_a_temperature(body):
    got = ops.logprobs(body.tensor([[2, 0]]), body.tensor([[0]], torch.int32), body.tensor([0.5]))
    assert float(got) == pytest.approx(-0.01815, abs=1e-6)


def test_chunked_logprobs_give_the_same_bits_in_any_batch(body):
    x, weight, heat = body.randn(300, 64), body.randn(49152, 64, scale=0.3), body.tensor(torch.rand(300) + 0.5)
    tokens = body.tensor(torch.randint(49152, (300, 1)), torch.int32)
    whole = ops.logprobs(ops.linear(x, weight, fp32=True), tokens, heat)
    assert_same_bits(ops.linear_logprobs(x, weight, tokens, heat), whole)
    assert_same_bits_in_any_batch(lambda x, *rest: ops.linear_logprobs(x, weight, *rest), x, tokens, heat)


def draws(body, logits, heat, limits=None):
    """One draw for each row, each with a key and a position of its own."""
    rows = len(logits)
    keys = torch.randint(-(2**63), 2**63 - 1, (rows,))
    filters = limits and ops.Filters(*(body.tensor([v] * rows, t) for v, t in zip(limits, DTYPES, strict=True)))
    positions = torch.arange(rows, dtype=torch.int32) * 997
    each = (body.tensor([heat] * rows), keys.to(body.device), positions.to(body.device))
    return ops.sample(body.tensor(logits), *each, filters).cpu(), keys, positions


DTYPES = (torch.int32, torch.float32, torch.float32)
LIMITS = [None, (7, 1, 0), (0, 0.6, 0), (0, 1, 0.2), (40, 0.7, 0.05), (1, 1, 0), (10**6, 1e-9, 0), (5000, 0.999, 0)]


def allowed_probabilities(logits, heat, limits):
    from transformers.generation import logits_process as hf

    scores = logits.double() / heat
    top_k, top_p, min_p = limits or (0, 1, 0)
    for warper in [hf.TopKLogitsWarper(top_k or 10**9), hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)]:
        scores = warper(None, scores)
    return scores.softmax(-1)


@pytest.mark.parametrize("limits", LIMITS)
def test_draws_match_the_noise_and_the_filters_of_transformers(body, limits):
    logits = torch.randn(12, 9000) * 2
    logits[:, 5::11] = -torch.inf
    tokens, keys, positions = draws(body, logits, 0.8, limits)
    noise = gumbel._noise(gumbel._words(keys.cpu(), positions.cpu(), 9000))
    assert tokens.tolist() == (allowed_probabilities(logits, 0.8, limits).log() + noise).argmax(1).tolist()


def test_the_reference_skips_no_token_that_could_win():
    """One token is likely, and the others, far behind, are together as likely."""
    logits, keys, positions = torch.full((300, 3000), -8.0), torch.arange(300), torch.zeros(300, dtype=torch.int32)
    logits[:, 0] = 0
    tokens = ops.sample(logits, torch.ones(300), keys, positions)
    assert tokens.tolist() == (logits + gumbel._noise(gumbel._words(keys, positions, 3000))).argmax(1).tolist()
    assert 100 < tokens.count_nonzero() < 200
    most, least = gumbel._noise(np.array([gumbel._LUCKY, 2**52 - 1], np.uint64)).tolist()
    assert most - least < gumbel._BEHIND


def test_greedy_matches_the_lowest_of_the_best_and_nan_stays_in_range(body):
    logits = torch.randn(3, 3000)
    logits[0, [2900, 1500, 1400]], logits[1], logits[2, 7] = 9.0, torch.nan, 9.0
    assert draws(body, logits, 0.0, (5, 0.5, 0.1))[0].tolist() == [1400, 0, 7]
    assert draws(body, logits[1:2], 1.0, (5, 0.5, 0.1))[0].tolist() == [0]


@pytest.mark.parametrize("limits", [None, (12, 0.9, 0.01)])
@pytest.mark.parametrize("varied", ["keys", "positions"])
def test_draws_pass_a_chi_square_test(body, limits, varied):
    rows, logits = 6000, torch.randn(20)
    steps, zeros = torch.arange(rows, device=body.device), torch.zeros(rows, device=body.device).long()
    keys, positions = (steps, zeros) if varied == "keys" else (zeros, steps)
    filters = limits and ops.Filters(*(body.tensor([v] * rows, t) for v, t in zip(limits, DTYPES, strict=True)))
    tokens = ops.sample(body.tensor(logits).expand(rows, -1), body.tensor([1.3] * rows), keys, positions.int(), filters)
    expected, seen = allowed_probabilities(logits[None], 1.3, limits)[0] * rows, tokens.cpu().bincount(minlength=20)
    assert seen[expected == 0].sum() == 0
    chi_square = ((seen - expected).square() / expected)[expected > 0].sum()
    assert torch.special.gammaincc(((expected > 0).sum() - 1) / 2, chi_square / 2) > 1e-3
