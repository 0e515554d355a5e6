import math
from fractions import Fraction

import pytest
import torch

from samebits.ops import ExactSum
from samebits.ops.exact import exact_total
from samebits.ops.outer import Members, add_outer
from samebits.ops.paging import Spans
from tests.helpers import assert_near, assert_same_bits, threads


def wild(count, size, spread):
    """Terms of both signs whose exponents lie far apart, subnormal ones among them."""
    exponents = torch.randint(-140, 100, (size,)) + torch.randint(-spread, spread + 1, (count, size)).clamp(max=20)
    return (torch.randn(count, size).double() * 2.0 ** exponents.double()).float()


@pytest.mark.parametrize("spread", [0, 20, 90])
def test_sums_match_rational_arithmetic(body, spread):
    terms = wild(150, 40, spread)
    got = exact_total(terms.to(body.device), torch.float64).tolist()
    for value, column in zip(got, terms.T.tolist(), strict=True):
        assert abs(Fraction(value) - sum(map(Fraction, column))) <= len(column) * 2**-32 * max(map(abs, column))


def test_any_order_and_grouping_match_the_integers_of_one_call(body):
    terms, whole = wild(90, 33, 60).to(body.device), ExactSum.zeros([33], body.device)
    whole.add(terms)
    for size in 1, 7, 64:
        first, second = (ExactSum.zeros([33], body.device) for _ in range(2))
        for i, some in enumerate(terms[torch.randperm(90)].split(size)):
            (second if i % 3 else first).add(some)
        first.merge(second)
        assert torch.equal(first.high, whole.high) and torch.equal(first.low, whole.low)
    assert not torch.equal(sum(terms.unbind()), sum(terms.flip(0).unbind()))  # floats do depend on the order


@pytest.mark.gpu
@pytest.mark.parametrize("size", [100, 40000])
def test_the_gpu_holds_the_same_integers_as_the_cpu(size):
    terms = wild(70, size, 60)
    assert_same_bits(exact_total(terms.cuda(), torch.float64).cpu(), exact_total(terms, torch.float64))


def test_cancellation_and_terms_that_are_not_finite_match(body):
    terms = body.tensor(
        [[2.0**20, 1, 1, 1, 0], [2.0**-10, math.inf, math.nan, math.inf, 0], [-(2.0**20), 1, 1, -math.inf, 0]]
    )
    value = exact_total(terms).tolist()
    assert value[::4] == [2.0**-10, 0] and all(map(math.isnan, value[1:4]))


@pytest.mark.parametrize("shape", [(2, 16, 200), (1, 136, 48), (1, 72, 80)])
def test_outer_products_match_float64(body, shape):
    left, right = body.randn(300, *shape[:2]), body.randn(300, *shape[::2])
    total = ExactSum.zeros(shape, body.device)
    add_outer(total, left, right, Spans.build([range(5), range(128, 423)], 128, left.device))
    assert_near(total.value(), torch.einsum("rgn,rgk->gnk", left.double(), right.double()), 2e-6)


def test_outer_products_of_listed_rows_match_float64(body):
    left, right, rows = body.randn(100, 1, 16), body.randn(50, 1, 72), torch.randperm(100, device=body.device).int()
    total = ExactSum.zeros((3, 16, 72), body.device)
    bounds = body.tensor([[0, 0, 9], [9, 9, 9], [9, 80, 100]], torch.int32)
    add_outer(total, left, right, Members(bounds, rows, rows // 2))
    exact = [left[some, 0].double().T @ right[some // 2, 0].double() for some in rows.split([9, 0, 91])]
    assert_near(total.value(), torch.stack(exact), 2e-6)


def test_outer_products_keep_their_bits_in_any_order_and_cut(body):
    lengths = [700, 3, 129, 512]
    operands = [(body.randn(n, 1, 48, scale=10.0**i), body.randn(n, 1, 576)) for i, n in enumerate(lengths)]

    def total(*calls):
        result = ExactSum.zeros((1, 48, 576), body.device)
        for call in calls:
            sides = (torch.cat([operands[s][side][r.start : r.stop] for s, r in call]) for side in (0, 1))
            add_outer(result, *sides, Spans.build([r for _, r in call], 256, torch.device(body.device)))
        return result.value()

    whole = total([(s, range(n)) for s, n in enumerate(lengths)])
    for count in 1, 3, 8:
        with threads(count):
            cut = [(3, range(256, 512)), (1, range(3)), (0, range(512))], [(2, range(129)), (0, range(512, 700))]
            assert_same_bits(total(*cut, [(3, range(256))]), whole)
