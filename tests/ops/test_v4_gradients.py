"""Gradients of the compressor and hyper-connections."""

import pytest
import torch
import torch.nn.functional as F

from samebits import ops
from tests.helpers import Paged, assert_same_bits, threads
from tests.ops.rowwise import (
    assert_gradients_near,
    assert_same_bits_with_grad,
    assert_same_gradients_in_any_batch,
    gradients,
)
from tests.ops.test_v4 import connection


def compressor(body, lengths, ratio, overlap, width, each_row):
    """The incoming gradient is NaN in the rows that end no group."""
    paged, rows, columns = Paged(body, lengths, page_size=16), sum(lengths), width * (1 + overlap)
    paging = paged.paging(paged.whole())
    closing = paging.positions % ratio == ratio - 1
    shapes = (rows, 2, columns), (*[rows] * each_row, ratio, columns), (rows, width)
    raw, bias, grad = (torch.randn(*shape, device=body.device) for shape in shapes)
    return paged, paging, closing, paged.cache(raw), bias, grad.where(closing[:, None], torch.nan)


@pytest.mark.parametrize("each_row", [False, True])
@pytest.mark.parametrize(("ratio", "overlap", "lengths"), [(4, True, [18, 3, 4, 9]), (128, False, [3, 257])])
def test_compress_gradients_match_float64(body, ratio, overlap, lengths, each_row):
    _, paging, closing, state, bias, grad = compressor(body, lengths, ratio, overlap, 24, each_row)

    def formula(state, bias):
        out, raw = state.new_zeros(grad.shape), state[:, paging.row_slots]
        for row in closing.nonzero()[:, 0].tolist():
            own = bias[row] if each_row else bias
            values, gates = raw[:, row + 1 - ratio : row + 1, -24:]
            gates = gates + own[:, -24:]
            if overlap and paging.positions[row] >= ratio:
                before = raw[:, row + 1 - 2 * ratio : row + 1 - ratio, :24]
                values, gates = torch.cat([before[0], values]), torch.cat([before[1] + own[:, :24], gates])
            out[row] = (values * gates.softmax(0)).sum(0)
        return [out]

    assert_gradients_near(lambda *both: [ops.compress(*both, paging, overlap)], formula, [state, bias], [grad], 2e-6)


@pytest.mark.parametrize(("ratio", "overlap", "width"), [(4, True, 128), (4, True, 20), (128, False, 72)])
def test_compress_keeps_its_bits_under_any_cut_and_with_a_bias_for_each_row(body, ratio, overlap, width):
    paged, paging, closing, state, bias, grad = compressor(body, [260, 3, 129], ratio, overlap, width, True)

    def backward(paging, bias, grad):
        return gradients(lambda *both: [ops.compress(*both, paging, overlap)], [state, bias], [grad])

    d_state, d_bias = backward(paging, bias, grad)
    cuts = [{2: range(128, 129), 0: range(130, 260)}, {0: range(130)}, {1: range(3), 2: range(128)}]
    pieces = []
    for spans, count in zip(cuts, [1, 3, 8], strict=True):
        rows = paged.rows(spans)
        with threads(count):
            piece, terms = backward(paged.paging(spans), bias[rows], grad[rows].T.contiguous().T)
        assert_same_bits(terms, d_bias[rows])
        pieces.append(piece)
    assert_same_bits(sum(pieces), d_state + 0)

    alike = bias[0], bias[0].expand_as(bias)
    assert_same_bits(*(ops.compress(state, each, paging, overlap)[closing] for each in alike))
    assert_same_bits(*(backward(paging, each, grad)[0] for each in alike))


@pytest.mark.parametrize(("count", "used"), [(4, (0,)), (24, (0, 1)), (24, (0,)), (24, (1,))], ids=str)
def test_hyper_read_gradients_match_float64(body, count, used):
    def op(streams, weight, *hyper):
        return ops.hyper_read(streams, ops.Hyper(*hyper, 1e-3, 3), weight, 1e-6)

    def formula(streams, weight, fn, base, scale):
        logits = F.rms_norm(streams.flatten(1), [4 * 72], eps=1e-6) @ fn.T
        reads = (logits[:, :4] * scale[0] + base[:4]).sigmoid() + 1e-3
        x = F.rms_norm(torch.einsum("rs,rsw->rw", reads, streams), [72], weight, 1e-6)
        if count == 4:
            return x, None
        remix = (logits[:, 8:] * scale[2] + base[8:]).view(-1, 4, 4).softmax(2) + 1e-3
        for dim in [1, 2, 1, 2, 1]:
            remix = remix / (remix.sum(dim, keepdim=True) + 1e-3)
        return x, torch.cat([2 * (logits[:, 4:8] * scale[1] + base[4:8]).sigmoid(), remix.flatten(1)], 1)

    inputs = body.randn(5, 4, 72, scale=3), body.randn(72), *connection(body, count, 72)[:3]
    grads = [body.randn(5, width) if i in used else None for i, width in enumerate([72, 20])]
    assert_gradients_near(op, formula, inputs, grads, body.tolerance)
    assert_same_bits_with_grad(op, *inputs)


@pytest.mark.parametrize("wanted", [(0, 1, 2), (1,), (2,)], ids=str)
def test_hyper_write_gradients_match_float64(body, wanted):
    def only(write):
        return lambda *inputs: [write(*(x if i in wanted else x.detach() for i, x in enumerate(inputs)))]

    def formula(streams, branch, coefficients):
        return coefficients.view(3, 5, 4).mT @ torch.cat([branch[:, None], streams], 1)

    inputs = body.randn(3, 4, 1096), body.randn(3, 1096), body.randn(3, 20).float()
    assert_gradients_near(only(ops.hyper_write), only(formula), inputs, [body.randn(3, 4, 1096)], body.tolerance)


@pytest.mark.parametrize("width", [72, 4096])
def test_hyper_connection_gradients_keep_their_bits_in_any_batch_and_scale_with_the_loss(body, width):
    weight, hyper, (streams, grad) = body.randn(width), connection(body, 24, width), body.randn(2, 150, 4, width)

    def op(streams):
        return [ops.hyper_write(streams, *ops.hyper_read(streams, hyper, weight, 1e-6))]

    assert_same_gradients_in_any_batch(op, [streams], [grad])
    plain, small, large = (gradients(op, [streams[:3]], [grad[:3] * 2.0**k])[0] / 2.0**k for k in (0, -30, 30))
    assert_same_bits(small, plain)
    assert_same_bits(large, plain)
