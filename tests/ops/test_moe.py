import pytest
import torch

from samebits import ops
from samebits.ops.grouped import multiply_pairs
from tests.helpers import assert_near, assert_same_bits, assert_same_bits_in_any_batch
from tests.ops.test_matmul import OAI, gated

ROUTINGS = [
    ops.Routing(3, "sqrtsoftplus"),
    ops.Routing(3, "sigmoid", groups=4, top_groups=2),
    ops.Routing(3, "sigmoid", scale=2.0, shared=2),
    ops.Routing(2, "softmax", normalize=False),
]


@pytest.mark.parametrize("routing", ROUTINGS)
def test_route_matches_float64(body, routing):
    x, weight = body.randn(70, 1104), torch.randn(12, 1104, device=body.device) * 0.03
    bias = torch.randn(12, device=body.device) * 0.1
    ids, weights = ops.route(x, weight, bias, routing)

    logits = x.double() @ weight.double().T
    softplus = torch.nn.functional.softplus(logits)
    scores = {"softmax": logits.softmax(1), "sigmoid": logits.sigmoid(), "sqrtsoftplus": softplus.sqrt()}[
        routing.scoring
    ]
    groups = (scores + bias).view(70, routing.groups, -1)
    ranks = groups.topk(2).values.sum(2).argsort(descending=True).argsort()
    best = (groups - 9 * (ranks >= routing.top_groups)[..., None]).flatten(1).topk(routing.top_k).indices.sort().values
    chosen = scores.gather(1, best)
    assert ids.tolist() == [[*row, *range(12, 12 + routing.shared)] for row in best.tolist()]
    exact = chosen / (chosen.sum(1, keepdim=True) if routing.normalize else 1) * routing.scale
    assert_near(weights, torch.nn.functional.pad(exact, (0, routing.shared), value=1), 3e-6)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_route_gives_the_same_bits_in_any_batch(body, routing):
    weight = torch.randn(24, 2048, device=body.device) * 0.03
    weight = weight if routing.scoring == "sigmoid" else weight.to(body.dtype)
    assert_same_bits_in_any_batch(lambda x: ops.route(x, weight, None, routing)[1], body.randn(300, 2048))


def test_given_experts_match_their_scores_and_repeats_add_up(body):
    x, weight = body.randn(2, 64), body.randn(8, 64, scale=0.1)
    ids, weights = ops.route(
        x, weight, None, ops.Routing(3, "sigmoid", False), body.tensor([[7, 2, 4], [5, 1, 5]], torch.int32)
    )
    assert ids.tolist() == [[2, 4, 7], [0, 1, 5]]
    scores = (x.double() @ weight.double().T).sigmoid().gather(1, ids.long())
    assert_near(weights, scores * body.tensor([[1, 1, 1], [0, 1, 2]]), 1e-6)


def mixture(body, rows, experts, hidden, width):
    """Skewed: expert 0 gets nothing, and the last one every row."""
    ids = torch.rand(rows, experts - 2).argsort(1)[:, :2] + 1
    ids = body.tensor(torch.cat([ids, torch.full((rows, 1), experts - 1)], 1), torch.int32)
    matrices = body.randn(experts, 2 * width, hidden, scale=hidden**-0.5), body.randn(experts, hidden, width, scale=0.1)
    return (body.randn(rows, hidden), ids, torch.rand(rows, 3, device=body.device)), matrices


@pytest.mark.parametrize("rows", [1, 16, 19, 100, 333])
def test_experts_match_float64(body, rows):
    (x, ids, weights), (gate_up, down) = mixture(body, rows, 7, 80, 48)
    inner = gated(torch.einsum("rsnk,rk->rsn", gate_up.double()[ids], x.double()), OAI)
    exact = torch.einsum("rshn,rsn,rs->rh", down.double()[ids], inner, weights.double())
    assert_near(ops.experts(x, ids, weights, gate_up, down, OAI, weigh_first=rows % 3 == 0), exact, body.tolerance)


def test_experts_give_the_same_bits_in_any_batch(body):
    rows, matrices = mixture(body, 2000, 9, 512, 256)
    assert_same_bits_in_any_batch(lambda *rows: ops.experts(*rows, *matrices, OAI), *rows)


@pytest.mark.gpu
def test_every_tiling_gives_the_same_bits_as_linear():
    from samebits.ops.kernels import moe
    from tests.conftest import Body

    (x, ids, weights), (gate_up, down) = mixture(Body("cuda", torch.bfloat16), 300, 9, 512, 256)
    weights = torch.tensor([0.0, 0.0, 1.0], device="cuda").expand_as(weights)
    alone = ops.linear(ops.linear(x, gate_up[-1], gate=OAI), down[-1])
    for tiles in moe.TILINGS.values():
        pairs = moe.plan(ids, 9, False, tiles)
        inner = multiply_pairs(x, pairs, [gate_up], None, None, True, False, None, OAI)
        assert_same_bits(moe.combine(multiply_pairs(inner, pairs, [down], None, None, False, False), 3, weights), alone)
