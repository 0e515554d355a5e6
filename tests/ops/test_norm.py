import pytest
import torch

from samebits import ops
from tests.helpers import assert_near, assert_same_bits, assert_same_bits_in_any_batch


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


@pytest.mark.gpu
def test_a_row_past_element_2_to_the_31_equals_that_row_alone():
    x = torch.randn(65537, 64 * 512, device="cuda", dtype=torch.bfloat16)
    weight, matrix = x[0], x[:32] / 100
    assert_same_bits(ops.add_norm(x, None, weight, 1e-6)[0][-1:], ops.add_norm(x[-1:], None, weight, 1e-6)[0])
    assert_same_bits(ops.linear(x, matrix)[-1:], ops.linear(x[-1:], matrix))
