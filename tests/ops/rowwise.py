"""Checks that the row-by-row ops' gradient tests share."""

import torch

from tests.helpers import assert_near, assert_same_bits, threads


def leaves(tensors, dtype=None):
    return [each.detach().to(dtype or each.dtype).requires_grad_() for each in tensors]


def gradients(op, inputs, grads):
    """`op` returns a sequence, and an output whose entry in `grads` is None gets no gradient."""
    inputs = leaves(inputs)
    pairs = [(out, grad.to(out.dtype)) for out, grad in zip(op(*inputs), grads, strict=True) if grad is not None]
    outputs, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, grads, allow_unused=True, materialize_grads=True)


def assert_gradients_near(op, formula, inputs, grads, tolerance):
    exact = gradients(formula, leaves(inputs, torch.float64), grads)
    for got, expected in zip(gradients(op, inputs, grads), exact, strict=True):
        if expected.any():
            assert_near(got, expected, tolerance)
        else:
            assert not got.any()


def assert_same_gradients_in_any_batch(op, rows, grads, sizes=(1, 3, 17, 64, 65, 2, *[1] * 24)):
    """In shuffled subsets of the rows, at 1, 3 and 8 threads, with incoming gradients in either order in memory."""
    whole = gradients(op, rows, grads)
    for attempt, size in enumerate(sizes):
        some = torch.randperm(len(rows[0]))[:size].to(rows[0].device)
        incoming = [grad[some].mT.contiguous().mT if attempt % 2 else grad[some] for grad in grads]
        with threads([1, 3, 8][attempt % 3]):
            for got, expected in zip(gradients(op, [each[some] for each in rows], incoming), whole, strict=True):
                assert_same_bits(got, expected[some])


def assert_same_bits_with_grad(op, *inputs):
    for got, expected in zip(op(*leaves(inputs)), op(*inputs), strict=True):
        assert_same_bits(got.detach(), expected)
