import numpy as np
import pytest
import torch

from samebits import ops
from samebits.ops.lora import Factors
from samebits.ops.matmul import slot_linear
from tests.helpers import assert_near, assert_same_bits, assert_same_bits_in_any_batch
from tests.ops.test_matmul import OAI, gated
from tests.ops.test_moe import mixture


def factors(body, weight, rank, first=0):
    *stack, outputs, depth = weight.shape
    stack = [size - first for size in stack]
    return body.randn(*stack, rank, depth, scale=depth**-0.5), body.randn(*stack, outputs, rank, scale=0.2)


def bank(by_slot, slots):
    table = np.zeros((8, 4), np.int64)
    for slot, each in by_slot.items():
        table[slot] = each.entry()
    return ops.Lora(by_slot, torch.from_numpy(table).to(slots.device), int(table[:, 2].max()), slots)


def assert_gradients_match(body, ours, formula, *inputs, frozen=()):
    leaves = [each.detach().requires_grad_(i not in frozen) for i, each in enumerate(inputs)]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    got, exact = ours(*leaves), formula(*wide)
    assert body.interpreted or torch.equal(ours(*inputs), got)
    upstream = torch.randn_like(got)
    got.backward(upstream)
    exact.backward(upstream.double())
    assert_near(got.detach(), exact.detach(), 2 * body.tolerance)
    for leaf, expected in zip(leaves, wide, strict=True):
        if leaf.requires_grad:
            assert_near(leaf.grad, expected.grad, 3 * body.tolerance)


SMOOTH = ops.Gate(alpha=1.702, shift=1.0)  # rounding moves a value across a limit, and the gradient jumps there


@pytest.mark.parametrize(("rows", "gate", "fp32"), [(5, None, True), (150, SMOOTH, False), (150, None, False)])
def test_linear_and_its_gradients_match_float64(body, rows, gate, fp32):
    weight = body.randn(108, 176, scale=0.1)

    def formula(x, weight, bias, a, b):
        y = x @ (weight + b @ a).T + bias
        return gated(y, gate) if gate else y

    assert_gradients_match(
        body,
        lambda x, weight, bias, a, b: ops.linear(x, weight, bias, gate=gate, fp32=fp32, lora=ops.Lora.of(a, b, rows)),
        formula,
        *(body.randn(rows, 176), weight, body.randn(108), *factors(body, weight, 70)),
    )


def test_clamped_outputs_match_a_gradient_of_zero(body):
    identity = torch.eye(64, device=body.device, dtype=body.dtype)
    assert_gradients_match(
        body, lambda x: ops.linear(x, identity, gate=OAI), lambda x: gated(x, OAI), body.randn(9, 64)
    )


def test_detached_outputs_match_no_gradient(body):
    weight = body.randn(72, 64, scale=0.1)

    def formula(x, a, b):
        y = x @ (weight.double() + b @ a).T
        return torch.cat([y[:, :48], y[:, 48:].detach()], 1)

    def ours(x, a, b):
        return ops.linear(x, weight, lora=ops.Lora.of(a, b, 20), detached=24)

    assert_gradients_match(body, ours, formula, body.randn(20, 64), *factors(body, weight, 4))


def test_head_linear_gradients_match_float64(body):
    weight = body.randn(3, 48, 40, scale=0.2)
    assert_gradients_match(
        body,
        lambda x, weight, a, b: ops.head_linear(x[..., :40], weight, lora=ops.Lora.of(a, b, 70)),
        lambda x, weight, a, b: torch.einsum("rhk,hnk->rhn", x[..., :40], weight + b @ a),
        *(body.randn(70, 3, 64), weight, *factors(body, weight, 8)),
    )


@pytest.mark.parametrize(("rows", "weigh_first"), [(3, False), (100, True), (150, False)])
def test_expert_gradients_match_float64(body, rows, weigh_first):
    (x, ids, weights), (gate_up, down) = mixture(body, rows, 7, 80, 48)

    def ours(x, weights, gate_up, down, *low):
        lora = ops.Lora.of(*low[:2], rows), ops.Lora.of(*low[2:], rows)
        return ops.experts(x, ids, weights, gate_up, down, SMOOTH, weigh_first=weigh_first, lora=lora)

    def formula(x, weights, gate_up, down, a, b, c, d):
        inner = gated(torch.einsum("rsnk,rk->rsn", (gate_up + b @ a)[ids], x), SMOOTH)
        return torch.einsum("rshn,rsn,rs->rh", (down + d @ c)[ids], inner, weights)

    low = *factors(body, gate_up, 20), *factors(body, down, 4)
    assert_gradients_match(body, ours, formula, x, weights, gate_up, down, *low)


@pytest.mark.parametrize(("count", "frozen"), [(1, (1, 2, 3)), (1, (1,)), (3, ())])
def test_logprob_gradients_match_float64(body, count, frozen):
    weight, heat = body.randn(2101, 64, scale=0.2), torch.rand(21, device=body.device) + 0.5
    tokens = torch.randint(2101, (21, count), dtype=torch.int32, device=body.device)
    assert_gradients_match(
        body,
        lambda x, weight, a, b: ops.linear_logprobs(x, weight, tokens, heat, lora=ops.Lora.of(a, b, 21)),
        lambda x, weight, a, b: (x @ (weight + b @ a).T / heat[:, None]).log_softmax(1).gather(1, tokens.long()),
        *(body.randn(21, 64), weight, *factors(body, weight, 4)),
        frozen=frozen,
    )


def test_rows_of_several_slots_match_their_own_factors(body):
    x, weight = body.randn(40, 64), body.randn(48, 64, scale=0.1)
    by_slot = {slot: Factors.padded(*factors(body, weight[None], rank)) for slot, rank in [(2, 8), (5, 80)]}
    slots = body.tensor([0, 2, 5, 7] * 10, torch.int32)
    deltas = torch.zeros(8, 48, 64, dtype=torch.float64, device=body.device)
    for slot, (a, b, _) in by_slot.items():
        deltas[slot] = b[0].double() @ a[0].double()
    exact = torch.einsum("rk,rnk->rn", x.double(), weight + deltas[slots])
    assert_near(ops.linear(x, weight, lora=bank(by_slot, slots)), exact, body.tolerance)
    replaced = slot_linear(x, bank({5: Factors(weight[None, :20], None)}, slots), fp32=True)
    assert_near(replaced, x.double() @ weight[:20].double().T * (slots == 5)[:, None], 1e-6)


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_a_row_keeps_its_bits_whatever_the_other_slots_hold(body, kind):
    (x, ids, weights), matrices = mixture(body, 600, 9, 512, 256)
    matrices = matrices if kind == "experts" else [matrices[0][:1]]
    ranks = {1: (16, 0), 3: (80, len(matrices[0]) - 1), 4: (4, 0)}
    banks = [{s: Factors.padded(*factors(body, m, *how), how[1]) for s, how in ranks.items()} for m in matrices]

    def op(x, ids, weights, slots, kept=tuple(ranks)):
        lora = tuple(bank({slot: each[slot] for slot in kept}, slots) if kept else None for each in banks)
        if kind == "experts":
            return ops.experts(x, ids, weights, *matrices, OAI, lora=lora)
        return ops.linear(x, matrices[0][0], gate=OAI, lora=lora[0])

    rows = x, ids, weights, torch.randint(5, (600,), dtype=torch.int32, device=body.device)
    assert_same_bits_in_any_batch(op, *rows)
    mixed, base = op(*rows), op(*rows, ())
    for slot in range(5):
        mine = rows[3] == slot
        assert_same_bits(op(*(each[mine] for each in rows), {slot} & set(ranks)), mixed[mine])
        assert torch.equal(mixed[mine], base[mine]) == (slot not in ranks)


@pytest.mark.parametrize("kind", ["linear", "experts", "head"])
def test_a_rows_gradient_keeps_its_bits_in_any_batch(body, kind):
    (x, ids, weights), (gate_up, down) = mixture(body, 300, 9, 576, 1536 if kind == "linear" else 64)
    low, head = factors(body, gate_up, 16), body.randn(49152 if kind == "head" else 8, 576, scale=0.1)

    def gradient(x, ids, weights, upstream):
        x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
        if kind == "experts":
            y = ops.experts(x, ids, weights, gate_up, down, OAI, lora=(ops.Lora.of(*low, len(x)), None))
        elif kind == "linear":
            y = ops.linear(x, gate_up[0], gate=OAI, lora=ops.Lora.of(low[0][0], low[1][0], len(x)))[:, :576]
        else:
            y = ops.linear_logprobs(x, head, ids[:, :1], weights.detach()[:, 0] + 0.5)
        y.backward(upstream[:, : y.shape[1]].to(y.dtype))
        return x.grad if weights.grad is None else torch.cat([x.grad, weights.grad], 1)

    assert_same_bits_in_any_batch(gradient, x, ids, weights, body.randn(300, 576), sizes=(1, 3, 17, 64))


def test_backward_refuses_a_weight_that_has_changed():
    x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(4, 8)
    y = ops.linear(x, weight)
    weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
