"""The compressor and hyper-connections."""

import pytest
import torch

from samebits import ops
from tests.helpers import Paged, assert_near, assert_same_bits, assert_same_bits_in_any_batch
from tests.ops.test_norm import normed


@pytest.mark.parametrize(("ratio", "overlap"), [(4, True), (128, False)])
def test_compress_matches_float64_and_itself_under_any_cut(body, ratio, overlap):
    paged, width = Paged(body, [260, 3, 129]), 48
    raw, bias = (torch.randn(*shape, width * (1 + overlap), device=body.device) for shape in [(392, 2), (ratio,)])
    state, paging = paged.cache(raw), paged.paging(paged.whole())
    whole, closing = ops.compress(state, bias, paging, overlap), paging.positions % ratio == ratio - 1
    for row in closing.nonzero()[:, 0].tolist():
        values, gates = raw[row + 1 - ratio : row + 1, :, -width:].double().unbind(1)
        gates = gates + bias[:, -width:]
        if overlap and paging.positions[row] >= ratio:
            before = raw[row + 1 - 2 * ratio : row + 1 - ratio, :, :width].double()
            values, gates = torch.cat([before[:, 0], values]), torch.cat([before[:, 1] + bias[:, :width], gates])
        assert_near(whole[row], (values * gates.softmax(0)).sum(0), 2e-6)
    for spans in paged.batchings(2):
        rows = paged.rows(spans)
        assert_same_bits(
            ops.compress(state, bias, paged.paging(spans), overlap)[closing[rows]], whole[rows][closing[rows]]
        )


def connection(body, count, width):
    fn, base, scale = (
        torch.randn(*shape, device=body.device) for shape in [(count, 4 * width), (count,), (1 + 2 * (count > 4),)]
    )
    return ops.Hyper(fn * width**-0.5, base, scale, 1e-6, 20)


@pytest.mark.parametrize("count", [4, 24])
def test_hyper_connections_match_float64(body, count):
    streams, branch, weight, hyper = (
        body.randn(5, 4, 328),
        body.randn(5, 328),
        body.randn(328),
        connection(body, count, 328),
    )
    x, coefficients = ops.hyper_read(streams, hyper, weight, 1e-6)
    wide = streams.double()
    logits = normed(wide.flatten(1), torch.ones(()), 0) @ hyper.fn.double().T
    reads = (logits[:, :4] * hyper.scale[0] + hyper.base[:4]).sigmoid() + 1e-6
    assert_near(x, normed(torch.einsum("rs,rsw->rw", reads, wide), weight, 0), body.tolerance)
    if count > 4:
        writes = 2 * (logits[:, 4:8] * hyper.scale[1] + hyper.base[4:8]).sigmoid()
        remix = (logits[:, 8:] * hyper.scale[2] + hyper.base[8:]).view(5, 4, 4).softmax(2) + 1e-6
        for dim in [1, *[2, 1] * 19]:
            remix = remix / (remix.sum(dim, keepdim=True) + 1e-6)
        assert_near(coefficients, torch.cat([writes, remix.flatten(1)], 1), 5e-6)
        exact = writes[..., None] * branch[:, None] + remix.mT @ wide
        assert_near(ops.hyper_write(streams, branch, coefficients), exact, body.tolerance)


def test_hyper_connections_give_the_same_bits_as_the_row_count_crosses_multiples_of_64(body):
    weight, hyper = body.randn(1024), connection(body, 24, 1024)

    def op(streams):
        return ops.hyper_write(streams, *ops.hyper_read(streams, hyper, weight, 1e-6))

    assert_same_bits_in_any_batch(op, body.randn(200, 4, 1024), sizes=(1, 63, 64, 65, 127, 129))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("outputs", "depth", "dtype"), [(24, 1536, torch.float32), (4, 128, torch.float32), (200, 1536, torch.bfloat16)]
)
def test_narrow_products_keep_fp32s_accuracy_and_their_bits_in_every_tiling(outputs, depth, dtype):
    from samebits.ops.kernels.routing import segment_logits

    x, weight = torch.randn(1100, depth, device="cuda").bfloat16(), torch.randn(outputs, depth, device="cuda").to(dtype)
    assert_near(segment_logits(x, weight).sum(1), x.double() @ weight.double().T, 5e-6)
    assert_same_bits_in_any_batch(lambda rows: segment_logits(rows, weight), x, sizes=(16, 17, 1024))
