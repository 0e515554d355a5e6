import pytest
import torch

from samebits import ops
from tests.helpers import Paged, assert_near, assert_same_bits, assert_same_bits_in_any_batch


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


def rotated(x, angles):
    half = angles.shape[1]
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles.double())[:, None]
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)


@pytest.mark.parametrize("half", [8, 16])
def test_norm_rope_store_matches_float64(body, half):
    paged = Paged(body, [20, 3], page_size=16)
    paging = paged.paging(paged.whole())
    x, q_norm, k_norm = body.randn(23, 6 * 32 + 2 * 2 * 32), body.randn(32), body.randn(32)
    angles = torch.randn(23, half, device=body.device) * 5
    k, v = (x.new_zeros(2, paged.slots, 32) for _ in "kv")
    parts = [ops.Heads(6, 32, q_norm), ops.Heads(2, 32, k_norm, cache=k), ops.Heads(2, 32, rotate=False, cache=v)]
    (q,) = ops.norm_rope_store(x, parts, angles.cos(), angles.sin(), paging, 1e-6, 1.0)

    raw_q, raw_k, raw_v = x.view(23, 10, 32).split([6, 2, 2], 1)
    assert_near(q, rotated(normed(raw_q, q_norm, 1), angles), body.tolerance)
    assert_near(k, paged.cache(rotated(normed(raw_k, k_norm, 1), angles)).nan_to_num(), body.tolerance)
    assert_same_bits(v, paged.cache(raw_v).nan_to_num())


@pytest.mark.gpu
def test_a_row_past_element_2_to_the_31_equals_that_row_alone():
    x = torch.randn(65537, 64 * 512, device="cuda", dtype=torch.bfloat16)
    weight, matrix = x[0], x[:32] / 100
    assert_same_bits(ops.add_norm(x, None, weight, 1e-6)[0][-1:], ops.add_norm(x[-1:], None, weight, 1e-6)[0])
    assert_same_bits(ops.linear(x, matrix)[-1:], ops.linear(x[-1:], matrix))
