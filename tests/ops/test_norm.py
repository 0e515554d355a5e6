import pytest
import torch

from samebits import ops
from tests.helpers import assert_near, assert_same_bits, assert_same_bits_in_any_batch
from tests.ops.rowwise import (
    assert_gradients_near,
    assert_same_bits_with_grad,
    assert_same_gradients_in_any_batch,
    gradients,
)


def normed(x, weight, offset):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (weight.double() + offset)


@pytest.mark.parametrize(("add", "offset"), [(False, 0.0), (True, 1.0)])
def test_add_norm_matches_float64(body, add, offset):
    x, residual, weight = body.randn(7, 576), body.randn(7, 576), body.randn(576)
    out, total = ops.add_norm(x, residual if add else None, weight, 1e-6, offset)
    assert_same_bits(total, x + residual if add else x)
    assert_near(out, normed(total, weight, offset), body.tolerance)


@pytest.mark.parametrize("width", [72, 6144])
def test_4096_rows_at_once_and_in_chunks_of_255_give_the_same_bits(body, width):
    x, residual, weight = body.randn(4096, width), body.randn(4096, width), body.randn(width)

    def op(x, residual):
        return ops.add_norm(x, residual, weight, 1e-6)[0]

    assert_same_bits(torch.cat(list(map(op, x.split(255), residual.split(255)))), op(x, residual))
    assert_same_bits_in_any_batch(op, x, residual)


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("used", [(0, 1), (0,), (1,)], ids=str)
def test_add_norm_gradients_match_float64(body, add, used):
    def op(x, residual, weight):
        return ops.add_norm(x, residual if add else None, weight, 1e-6, 1.0)

    def formula(x, residual, weight):
        total = x + residual if add else x
        return normed(total, weight, 1.0), total

    inputs = body.randn(5, 576), body.randn(5, 576), body.randn(576)
    grads = [body.randn(5, 576) if i in used else None for i in range(2)]
    assert_gradients_near(op, formula, inputs, grads, body.tolerance)
    assert_same_bits_with_grad(op, *inputs)


@pytest.mark.parametrize("width", [72, 6144])
def test_add_norm_gradients_keep_their_bits_in_any_batch_and_order(body, width):
    (x, residual, *grads), weight = body.randn(4, 70, width), body.randn(width)
    assert_same_gradients_in_any_batch(lambda *rows: ops.add_norm(*rows, weight, 1e-6), [x, residual], grads)

    def d_weight(rows):
        return gradients(lambda weight: ops.add_norm(x[rows], None, weight, 1e-6), [weight], [grads[0][rows], None])[0]

    assert_same_bits(d_weight(torch.randperm(70)), d_weight(torch.arange(70)))


@pytest.mark.gpu
def test_a_row_past_element_2_to_the_31_equals_that_row_alone():
    x = torch.randn(65537, 64 * 512, device="cuda", dtype=torch.bfloat16)
    weight, matrix = x[0], x[:32] / 100
    assert_same_bits(ops.add_norm(x, None, weight, 1e-6)[0][-1:], ops.add_norm(x[-1:], None, weight, 1e-6)[0])
    assert_same_bits(ops.linear(x, matrix)[-1:], ops.linear(x[-1:], matrix))
    whole, alone = (
        gradients(lambda x: ops.add_norm(x, None, weight, 1e-6), [rows], [rows, None])[0] for rows in (x, x[-1:])
    )
    assert_same_bits(whole[-1:], alone)
