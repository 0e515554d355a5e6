"""Products by packed weights."""

import pytest
import torch

from samebits import ops
from samebits.ops.formats import planes
from samebits.ops.grouped import multiply_stack, plan, shrink_pairs
from samebits.ops.lora import Factors, shrink
from samebits.ops.matmul import product
from samebits.ops.rounding import Rounding, rounded_as
from samebits.ops.scaled import MXFP4, MXFP8
from tests.conftest import Body
from tests.helpers import assert_near, assert_same_bits, assert_same_bits_in_any_batch
from tests.ops.test_lora import SMOOTH, bank, factors
from tests.ops.test_matmul import gated
from tests.ops.test_moe import mixture

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
VALUES = {
    "e4m3": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double(),
    "e2m1": torch.tensor([*FP4, *(-x for x in FP4)], dtype=torch.float64),
    "int4": torch.arange(-8.0, 8, dtype=torch.float64),
}
FP8, E8M0 = ops.Blocks("e4m3", 128, 128, torch.float32), ops.Blocks("e4m3", 128, 128, torch.uint8)
INT4 = ops.Blocks("int4", 1, 32, torch.bfloat16)
GROUPS, POWERS = ops.Format("e4m3", 128), ops.Format("e4m3", 128, "power of 2")
KINDS = {
    "fp8": (FP8, None),
    "fp8-w8a8": (FP8, GROUPS),
    "e8m0-w8a8": (E8M0._replace(rows=64), POWERS),
    "mxfp8-w8a8": (MXFP8, POWERS._replace(group=32)),
    "mxfp4": (MXFP4, None),
    "mxfp4-w4a8": (MXFP4, POWERS),
    "int4": (INT4, None),
}


def stored(codes, blocks):
    return (codes if blocks.codes == "e4m3" else codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def values_of(codes, scales, blocks):
    factors = 2.0 ** (scales.double() - 127) if blocks.scale == torch.uint8 else scales.double()
    rows, columns = torch.arange(codes.shape[-2]) // blocks.rows, torch.arange(codes.shape[-1]) // blocks.columns
    return VALUES[blocks.codes][codes] * factors[..., rows, :][..., columns]


def weight_of(body, kind, *shape):
    """A random packed weight, and its values in float64."""
    blocks, inputs = KINDS[kind]
    codes = torch.randint(len(VALUES[blocks.codes]), shape)
    codes = codes - (codes % 128 == 127).long()
    powers = torch.randint(-3, 0, blocks.grid(shape)) - (10 if blocks.codes == "e4m3" else 4)
    scales = powers + 127 if blocks.scale == torch.uint8 else 2.0**powers * (1 + torch.rand(powers.shape))
    scales = scales.to(blocks.scale)
    weight = ops.Quantized.of(stored(codes, blocks).to(body.device), scales, blocks, body.dtype, inputs)
    return weight, values_of(codes, scales, blocks).to(body.device)


def rounded(x, weight):
    """With the gradient of `x`."""
    if weight.rounding is None:
        return x
    return x + (ops.unpack(ops.pack(x.detach().to(weight.dtype), weight.rounding.format), torch.float64) - x.detach())


def tolerance(body, weight):
    """The interpreter rounds to FP8 wrongly, and FP8 tensor cores keep fewer bits of a sum."""
    return 0.1 if body.interpreted and weight.rounding else 2 * body.tolerance


@pytest.mark.parametrize("blocks", [FP8._replace(rows=3, columns=40), MXFP8, MXFP4, INT4], ids=lambda x: x.codes)
def test_every_code_matches_its_value(body, blocks):
    codes = torch.arange(7 * 1056).view(7, -1).flip(1) // 3 % len(VALUES[blocks.codes])
    codes = codes - (codes % 128 == 127).long()
    scales = torch.randint(0, 240, blocks.grid(codes.shape)).to(blocks.scale)
    scales[0, 0], expected = 0, torch.float32 if body.interpreted else body.dtype
    got = ops.dequantize(stored(codes, blocks).to(body.device), scales.to(body.device), blocks, expected)
    assert torch.equal(got.cpu(), values_of(codes, scales, blocks).to(expected))


@pytest.mark.parametrize("kind", KINDS)
def test_a_product_by_the_identity_matches_every_value_both_ways(body, kind):
    weight, values = weight_of(body, kind, 136, 256)
    x = torch.eye(256, device=body.device, dtype=body.dtype).requires_grad_()
    y = ops.linear(x, weight)
    y.backward(x.detach()[:, :136])
    assert torch.equal(x.grad[:136], values.float().to(body.dtype)) and torch.equal(weight.dequantize(), x.grad[:136])
    if kind == "fp8-w8a8":  # 1 is rounded to 448 times a scale
        assert_near(y.detach().T, values, body.tolerance)
    else:
        assert torch.equal(y.T, x.grad[:136])


@pytest.mark.gpu
def test_a_product_decodes_every_fp8_code_under_every_power_of_2():
    codes = torch.arange(256, dtype=torch.uint8).expand(247, -1)
    codes, scales = codes - (codes % 128 == 127).byte(), torch.arange(247, dtype=torch.uint8)[:, None].expand(-1, 8)
    weight = ops.Quantized.of(codes.cuda(), scales, MXFP8, torch.bfloat16)
    y = ops.linear(torch.eye(256, dtype=torch.bfloat16, device="cuda"), weight)
    assert torch.equal(y.T.cpu(), values_of(codes.long(), scales, MXFP8).bfloat16())


@pytest.mark.parametrize(("rows", "depth"), [(3, 384), (70, 96)])
@pytest.mark.parametrize("kind", KINDS)
def test_linear_and_its_gradients_match_float64(body, kind, rows, depth):
    weight, values = weight_of(body, kind, 200, depth)
    inputs = [each.requires_grad_() for each in (body.randn(rows, depth), body.randn(200), *factors(body, values, 8))]
    y = ops.linear(*inputs[:1], weight, inputs[1], gate=SMOOTH, lora=ops.Lora.of(*inputs[2:], rows))
    x, bias, a, b = wide = [each.detach().double().requires_grad_() for each in inputs]
    exact = gated(rounded(x, weight) @ values.T + bias + x @ a.T @ b.T, SMOOTH)
    upstream = torch.randn_like(y)
    got, expected = (
        [y, *torch.autograd.grad(y, inputs, upstream)],
        [exact, *torch.autograd.grad(exact, wide, upstream.double())],
    )
    for ours, theirs in zip(got, expected, strict=True):
        assert_near(ours.detach(), theirs.detach(), tolerance(body, weight))


def two_stacks(body, kind, hidden, width):
    """Six routed experts, and a shared one in another format."""
    kinds = [(kind, 6), ("e8m0-w8a8" if KINDS[kind][1] else "int4", 1)]
    return [
        [weight_of(body, each, count, *shape) for each, count in kinds]
        for shape in [(2 * width, hidden), (hidden, width)]
    ]


@pytest.mark.parametrize(("kind", "rows"), [("mxfp4", 2), ("mxfp4-w4a8", 60), ("fp8-w8a8", 2), ("fp8", 30)])
def test_experts_of_two_formats_match_float64(body, kind, rows):
    (x, ids, weights), _ = mixture(body, rows, 7, 128, 8)
    stacks = two_stacks(body, kind, 128, 128)
    gate_up, down = (torch.cat([values for _, values in each]) for each in stacks)
    first, wide = stacks[0][0][0], x.double().requires_grad_()

    def ours(x):
        return ops.experts(
            x, ids, weights, *([weight for weight, _ in each] for each in stacks), SMOOTH, weigh_first=True
        )

    inner = gated(torch.einsum("rsnk,rk->rsn", gate_up[ids], rounded(wide, first)), SMOOTH) * weights[..., None]
    exact = torch.einsum("rshn,rsn->rh", down[ids], inner)
    loose = 0.15 if first.rounding else tolerance(body, first)  # the second rounding is left out
    assert_near(ours(x), exact.detach(), loose)
    y, upstream = ours(x.requires_grad_()), torch.randn_like(x)
    assert body.interpreted or torch.equal(y, ours(x.detach()))
    assert_near(torch.autograd.grad(y, x, upstream)[0], torch.autograd.grad(exact, wide, upstream.double())[0], loose)


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_and_its_gradient_keep_their_bits_in_any_batch(body, kind):
    large = body.device != "cpu"
    (x, ids, weights), _ = mixture(body, 700 if large else 70, 7, 256, 8)
    stacks = [[weight for weight, _ in each] for each in two_stacks(body, kind, 256, 128)]
    weight = weight_of(body, kind, 4096 if large else 256, 256)[0]

    def op(x, ids, weights):
        leaves = [x.detach().requires_grad_() for _ in range(2)]
        torch.autograd.backward(
            [ops.linear(leaves[0], weight)[:, :256], ops.experts(leaves[1], ids, weights, *stacks, SMOOTH)], [x, x]
        )
        return torch.cat(
            [
                ops.linear(x, weight, fp32=True),
                ops.experts(x, ids, weights, *stacks, SMOOTH),
                *(each.grad for each in leaves),
            ],
            1,
        )

    assert_same_bits_in_any_batch(op, x, ids, weights, sizes=(1, 17, 100, 255) if large else (1, 3, 17))


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_tall_tiles_give_the_bits_of_the_others(monkeypatch, kind, transposed):
    """Tiles of 1 to 4 slabs and a ragged width, several for each program, with two adapters and rows that have none."""
    from samebits.ops.kernels import tall

    body, rows, depth = Body("cuda", torch.bfloat16), 1900, 640
    outputs = (
        2176 if transposed and KINDS[kind][1] else 2080
    )  # only then does the weight have the layout for FP8 inputs
    stack = weight_of(body, kind, 9, *((depth, outputs) if transposed else (outputs, depth)))[0]
    by_slot = {slot: Factors.padded(*factors(body, stack, rank, 2), 2) for slot, rank in [(1, 16), (3, 40)]}
    lora = bank(by_slot, torch.randint(4, (rows,), dtype=torch.int32, device="cuda"))
    single = bank({slot: Factors(a[:1], b[:1]) for slot, (a, b, _) in by_slot.items()}, lora.slots)
    ids = torch.arange(9).repeat_interleave(torch.tensor([300, 1, 0, 64, 65, 190, 256, 900, 124]))
    pairs = plan(ids[torch.randperm(rows), None].int().cuda(), 9, False)
    x, bias = body.randn(rows, depth), body.randn(outputs)
    inputs = None if transposed else rounded_as(x, stack.rounding, None)

    def results():
        yield product(
            x[:, None], stack[:1], bias, None, True, single, shrink(x[:, None], single, transposed), transposed
        )
        for spread, adapter in (True, None), (False, lora):
            out, shrunk = x.new_ones(rows, outputs), adapter and shrink_pairs(x, pairs, lora, spread, transposed)
            multiply_stack(x, stack[1:8], 1, pairs, out, adapter, shrunk, spread, transposed, inputs)
            assert (out == 1).all(1).sum() == 300 + 124  # the pairs of other stacks
            yield out

    multiply, launched = tall.multiply, []
    monkeypatch.setattr(tall, "multiply", lambda *args: launched.append(multiply(*args)))
    got = list(results())
    monkeypatch.setattr(tall, "takes", lambda *_: False)
    for ours, theirs in zip(got, results(), strict=True):
        assert_same_bits(ours, theirs)
    assert len(launched) == 3 or not tall.chip().wgmma


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "outputs"), [(3, 200), (13, 9000), (50, 200), (200, 4100)])
@pytest.mark.parametrize("kind", ["fp8", "fp8-w8a8", "e8m0-w8a8", "mxfp8-w8a8"])
def test_short_tiles_give_the_bits_of_the_others(monkeypatch, kind, rows, outputs):
    """Ragged in all three ways, with more steps than have their scales at hand, two adapters and rows with none."""
    from samebits.ops.kernels import short

    body, depth = Body("cuda", torch.bfloat16), 37 * 128 if "w8a8" in kind else 4752
    weight, x, bias = weight_of(body, kind, outputs, depth)[0], body.randn(rows, depth), body.randn(outputs)
    by_slot = {slot: Factors.padded(*factors(body, weight[None], rank)) for slot, rank in [(1, 16), (2, 40)]}
    lora = bank(by_slot, torch.arange(rows, dtype=torch.int32, device="cuda") % 3)
    multiply, launched = short.multiply, []
    monkeypatch.setattr(short, "multiply", lambda *args: launched.append(multiply(*args)))
    got = ops.linear(x, weight, bias, fp32=True, lora=lora)
    monkeypatch.setattr(short, "takes", lambda *_: False)
    assert_same_bits(got, ops.linear(x, weight, bias, fp32=True, lora=lora))
    assert len(launched) == 1 or not short.chip().wgmma


@pytest.mark.parametrize("kind", ["fp8-w8a8", "mxfp4-w4a8"])
def test_an_expert_gives_the_bits_of_linear(body, kind):
    gate_up, down = weight_of(body, kind, 2, 256, 256)[0], weight_of(body, kind, 2, 256, 128)[0]
    x, ones = body.randn(5, 256), body.tensor([[1]] * 5)
    alone = ops.linear(ops.linear(x, gate_up[1], gate=SMOOTH), down[1])
    assert_same_bits(ops.experts(x, ones.int(), ones, gate_up, down, SMOOTH), alone)


@pytest.mark.parametrize(
    "rounding", [Rounding(GROUPS, True), Rounding(POWERS, True), Rounding(POWERS._replace(group=32), False)]
)
def test_ops_emit_what_pack_gives(body, rounding):
    x, gain = body.randn(5, 2304, scale=3), body.randn(2304)
    hyper = ops.Hyper(*(body.randn(*shape).float() * 0.02 for shape in [(2, 4608), (2,), (1,)]), 1e-6, 2)
    for width, op in [
        (2304, lambda emit: ops.add_norm(x, x, gain, 1e-6, emit=emit)[0]),
        (2304, lambda emit: ops.hyper_read(torch.stack([x, x.flip(0)], 1), hyper, gain, 1e-6, emit=emit)[0]),
        (1152, lambda emit: ops.linear(x[:, :64], x.T.repeat(1, 16)[:, :64], gate=SMOOTH, emit=emit)),
    ]:
        emit = ops.Rounded.empty(rounding, x, width)
        y = op(emit)
        assert_same_bits(y, op(None))
        expected = ops.pack(y, rounding.format)
        for got, plane in zip(
            planes(emit.rows), planes(expected if rounding.packed else ops.unpack(expected)), strict=True
        ):
            assert_same_bits(got, plane)


def test_a_block_far_below_its_row_is_zero_only_under_packed_inputs():
    codes, scales = (
        torch.full((1, 64), 0x22, dtype=torch.uint8),
        torch.tensor([[127, 116, 115, 200]], dtype=torch.uint8),
    )
    codes[0, 48:] = 0
    for inputs, third in (None, 2**-12), (POWERS, 0):
        values = ops.Quantized.of(codes, scales, MXFP4, torch.float32, inputs).dequantize()
        assert values[0, ::32].tolist() == [1, 2**-11, third, 0]
