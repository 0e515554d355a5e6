import pytest
import torch

from samebits import ops
from tests.helpers import assert_near, assert_same_bits, assert_same_bits_in_any_batch

OAI = ops.Gate(alpha=1.702, limit=1.5, shift=1.0)


def gated(y, gate):
    g, u = y.chunk(2, -1)
    g, u = g.clamp(max=gate.limit), u.clamp(-gate.limit, gate.limit)
    return g * torch.sigmoid(g * gate.alpha) * (u + gate.shift)


@pytest.mark.parametrize("rows", [1, 37, 600])
@pytest.mark.parametrize("gate", [None, ops.Gate(), OAI])
def test_linear_matches_float64(body, rows, gate):
    x, weight, bias = body.randn(rows, 176), body.randn(304, 176, scale=0.1), body.randn(304)
    exact = x.double() @ weight.double().T + bias.double()
    assert_near(ops.linear(x, weight, bias, gate=gate), gated(exact, gate) if gate else exact, body.tolerance)


def test_fp32_output_matches_float64_without_rounding(body):
    x, weight = body.randn(5, 64), body.randn(1031, 64)
    assert_near(ops.linear(x, weight, fp32=True), x.double() @ weight.double().T, 1e-6)


@pytest.mark.parametrize(("outputs", "depth"), [(24, 64), (576, 1536), (128, 4096)])
@pytest.mark.parametrize("options", [{}, {"gate": OAI}, {"fp32": True}], ids=["plain", "gated", "fp32"])
def test_linear_gives_the_same_bits_in_any_batch(body, outputs, depth, options):
    weight = body.randn(outputs, depth, scale=depth**-0.5)
    assert_same_bits_in_any_batch(lambda x: ops.linear(x, weight, **options), body.randn(600, depth))


@pytest.mark.gpu
@pytest.mark.parametrize("gate", [None, OAI])
def test_every_tiling_gives_the_same_bits(gate):
    from samebits.ops.kernels import matmul

    x, weight = (torch.randn(rows, 2048, device="cuda").bfloat16() / 6 for rows in (700, 1008))
    first, *others = (
        matmul.product(x[:, None], weight[None], None, gate, gate is None, None, None, False, None, tiles)
        for tiles in matmul.TILINGS
    )
    for other in others:
        assert_same_bits(other, first)
    for tiles in matmul.WIDE if gate is None else ():
        turned = weight.T.contiguous()[None]
        assert_same_bits(matmul.product(x[:, None], turned, None, None, True, None, None, True, None, tiles), first)


@pytest.mark.parametrize("rows", [3, 150])
def test_head_linear_matches_float64_on_a_strided_view(body, rows):
    x, weight = body.randn(rows, 3, 64)[..., :40], body.randn(3, 48, 40)
    assert_near(ops.head_linear(x, weight), torch.einsum("rhk,hnk->rhn", x.double(), weight.double()), body.tolerance)


def test_head_linear_gives_the_same_bits_in_any_batch(body):
    weight = body.randn(4, 512, 192)
    assert_same_bits_in_any_batch(lambda x: ops.head_linear(x[..., :192], weight), body.randn(600, 4, 256))


def test_no_rows_match_an_empty_result(body):
    assert ops.linear(body.randn(0, 64), body.randn(32, 64)).shape == (0, 32)


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match=r"weight \[N, K\]"):
        ops.linear(torch.ones(2, 3), torch.ones(4, 5))


def test_a_weight_that_a_fused_optimizer_changes_is_read_anew():
    weight, x = torch.nn.Parameter(torch.randn(512, 512)), torch.randn(16, 512)
    optimizer = torch.optim.AdamW([weight], fused=True)
    for _ in range(24):
        assert_near((y := ops.linear(x, weight)).detach(), x.double() @ weight.detach().double().T, 2e-6)
        y.sum().backward()
        optimizer.step()
