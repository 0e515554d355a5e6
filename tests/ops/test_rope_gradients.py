import pytest
import torch
import torch.nn.functional as F

from samebits import ops
from samebits.ops.formats import Packed
from samebits.ops.gradients import link
from tests.helpers import Paged, assert_same_bits
from tests.ops.rowwise import (
    assert_gradients_near,
    assert_same_bits_with_grad,
    assert_same_gradients_in_any_batch,
    gradients,
    leaves,
)
from tests.ops.test_norm import normed

FP8 = ops.Format("e4m3", 16)


def turned(y, angles, first=0, pairs=False):
    half, lane = angles.shape[1], torch.arange(angles.shape[1], device=y.device)
    a, b = (first + 2 * lane, first + 2 * lane + 1) if pairs else (first + lane, first + half + lane)
    z = torch.complex(y[..., a], y[..., b]) * torch.exp(1j * angles.double())[:, None]
    return y.index_copy(2, a, z.real).index_copy(2, b, z.imag)


def transformed(y):
    matrix = y.new_ones(1, 1)
    while len(matrix) < y.shape[2]:
        matrix = torch.kron(y.new_tensor([[1, 1], [1, -1]]) / 2**0.5, matrix)
    return y @ matrix


@pytest.mark.parametrize("each_row", [False, True])
@pytest.mark.parametrize(
    ("heads", "width", "channels", "centre", "first", "pairs", "inverse", "hadamard"),
    [
        (3, 32, 32, False, 0, False, False, False),
        (1, 48, 32, False, 32, True, False, False),
        (2, 32, 32, True, 0, False, False, True),
        (35, 128, 24, True, 16, True, True, True),
    ],
)
def test_gradients_match_float64(body, each_row, heads, width, channels, centre, first, pairs, inverse, hadamard):
    angles = torch.randn(3, 8, device=body.device) * 5
    rope = ops.Rope(angles.cos(), angles.sin(), first, pairs, inverse)

    def op(wide, weight, bias):
        norm = ops.HeadNorm(weight, 1e-6, 1.0, bias if centre else None)
        return ops.norm_rope_store([ops.Heads(wide[:, 1:], norm, rope, hadamard)], body.dtype)

    def formula(wide, weight, bias):
        y, rest = wide[:, 1:].split([channels, width - channels], 2)
        y = F.layer_norm(y, [channels], eps=1e-6) if centre else F.rms_norm(y, [channels], eps=1e-6)
        y = torch.cat([y * (weight[..., None, :] + 1) + centre * bias[..., None, :], rest], 2)
        y = turned(y, -angles if inverse else angles, first, pairs)
        return [transformed(y) if hadamard else y]

    wide, affine = body.randn(3, heads + 1, width), body.randn(2, *[3] * each_row, channels).float()
    inputs = wide.float() if centre else wide, *affine
    assert_gradients_near(op, formula, inputs, [body.randn(3, heads, width)], body.tolerance)
    assert_same_bits_with_grad(op, *inputs)


@pytest.mark.parametrize("used", [(0, 1, 2), (1,), (2,)], ids=str)
def test_gradients_through_caches_and_rounding_match_float64(body, used):
    paged = Paged(body, [9, 3], page_size=16)
    paging, angles = paged.paging(paged.whole()), torch.randn(12, 8, device=body.device)
    rope, skipped = ops.Rope(angles.cos(), angles.sin()), (paging.positions % 4 != 3)[:, None, None]

    def op(x, weight, before):
        k, entries = before.clone(), Packed.empty((1, paged.slots // 4, 32), FP8, body.dtype, body.device)
        pooled = x[:, 4:].float() + torch.where(skipped, torch.nan, 0)
        parts = [
            ops.Heads(x[:, :2], ops.HeadNorm(None, 1e-6), out=FP8),
            ops.Heads(x.detach()),
            ops.Heads(x[:, 2:4], rope=rope, out=k, paging=paging),
            ops.Heads(pooled, ops.HeadNorm(weight, 1e-6), rope, out=entries, paging=paging, every=4),
        ]
        q, constant = ops.norm_rope_store(parts, body.dtype)
        assert not constant.requires_grad
        return link(q), k, link(entries)

    def formula(x, weight, before):
        k = before.index_copy(1, paging.row_slots, turned(x[:, 2:4], angles).transpose(0, 1))
        entries = paged.cache(turned(normed(x[:, 4:], weight, 0), angles), every=4)
        return F.rms_norm(x[:, :2], [32], eps=1e-6), k, entries

    inputs = body.randn(12, 5, 32), body.randn(32), body.randn(2, paged.slots, 32)
    grads = body.randn(12, 2, 32), body.randn(2, paged.slots, 32), paged.cache(body.randn(12, 1, 32), every=4)
    grads = [grad if i in used else None for i, grad in enumerate(grads)]
    assert_gradients_near(op, formula, inputs, grads, body.tolerance)
    assert not gradients(op, inputs, grads)[0][:, 4:].where(skipped, 0).any()


@pytest.mark.parametrize(
    ("heads", "width", "pairs"), [(1, 128, False), (40, 128, True), (1, 512, True), (3, 24, False)]
)
def test_weights_for_each_row_give_the_shared_bits_and_gradients_keep_theirs_in_any_batch(body, heads, width, pairs):
    (x, grad), (weight, bias) = body.randn(2, 70, heads, width), body.randn(2, 70, width).float()
    angles = torch.randn(70, 8, device=body.device)

    def op(x, weight, bias, rows=slice(None)):
        rope = ops.Rope(angles[rows].cos(), angles[rows].sin(), 8, pairs)
        return ops.norm_rope_store(
            [ops.Heads(x, ops.HeadNorm(weight, 1e-6, bias=bias), rope, width == 128)], body.dtype
        )

    def own(x):
        return op(x, weight, bias)

    def shared(x):
        return op(x, weight[5].to(body.dtype), bias[5].to(body.dtype))

    assert_same_bits(own(x)[0][5], shared(x)[0][5])
    assert_same_bits(gradients(own, [x], [grad])[0][5], gradients(shared, [x], [grad])[0][5])
    rows = [x, weight, bias, body.tensor(range(70))]
    assert_same_gradients_in_any_batch(lambda *each: op(*each[:3], each[3].long()), rows, [grad])


def test_writes_that_autograd_could_not_follow_are_refused():
    (x,) = leaves([torch.randn(2, 1, 16)])
    y, out = x * 1, torch.zeros(2, 1, 16)
    with torch.no_grad():
        unlinked = Packed.empty((2, 1, 16), FP8, x.dtype, "cpu")
    for message, parts in {
        "cannot be x": [ops.Heads(y, out=y)],
        "needs a link": [ops.Heads(x, out=unlinked)],
        "view": [ops.Heads(x, out=out[:])],
        "leaf": [ops.Heads(y, out=x)],
        "its own out": [ops.Heads(x, out=out), ops.Heads(y, out=out)],
        "no gradient": [ops.Heads(out, rope=ops.Rope(x[:, 0, :8], x[:, 0, 8:]))],
        "rows, channels": [ops.Heads(x, ops.HeadNorm(torch.ones(3, 16), 1e-6))],
    }.items():
        with pytest.raises(ValueError, match=message):
            ops.norm_rope_store(parts, x.dtype)
