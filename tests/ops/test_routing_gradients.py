import pytest
import torch
import torch.nn.functional as F

from samebits import ops
from tests.ops.rowwise import (
    assert_gradients_near,
    assert_same_bits_with_grad,
    assert_same_gradients_in_any_batch,
    gradients,
)

SCORES = {"softmax": lambda z: z.softmax(1), "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda z: F.softplus(z).sqrt()}


@pytest.mark.parametrize("scoring", SCORES)
@pytest.mark.parametrize(("normalize", "hashed"), [(True, False), (False, False), (True, True)])
def test_route_gradients_match_float64(body, scoring, normalize, hashed):
    routing, bias = ops.Routing(3, scoring, normalize, 2.5, shared=1), torch.randn(12, device=body.device) * 0.1
    given = body.tensor([[7, 2, 4], [5, 1, 5], [0, 11, 11], [3, 3, 3]], torch.int32) if hashed else None
    inputs = body.randn(4, 520), torch.randn(12, 520, device=body.device) * 0.05
    ids = ops.route(*inputs, bias, routing, given)[0][:, :3].long()

    def op(x, weight):
        return ops.route(x, weight, bias, routing, given)[1:]

    def formula(x, weight):
        chosen = SCORES[scoring](x @ weight.T).gather(1, ids)
        chosen = chosen * (ids[..., None] == given[:, None]).sum(2) if hashed else chosen
        return [F.pad(2.5 * chosen / (chosen.sum(1, keepdim=True) if normalize else 1), (0, 1), value=1)]

    assert_gradients_near(op, formula, inputs, [body.randn(4, 4)], body.tolerance)
    assert_same_bits_with_grad(op, *inputs)


@pytest.mark.parametrize("scoring", SCORES)
def test_route_gradients_keep_their_bits_in_any_batch_and_stay_finite_at_extreme_logits(body, scoring):
    weight, x, grad = body.randn(24, 2048, scale=0.03), body.randn(70, 2048), body.randn(70, 6).float()

    def op(x):
        return ops.route(x, weight, None, ops.Routing(6, scoring))[1:]

    assert_same_gradients_in_any_batch(op, [x], [grad])
    assert gradients(op, [x * 100], [grad])[0].isfinite().all()
