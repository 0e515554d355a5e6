"""Attention's gradients, and the loss that trains M3's indexer, which goes through the same keys."""

from dataclasses import replace

import pytest
import torch

from samebits import ops
from samebits.ops.block_loss import block_loss
from tests.helpers import Paged, assert_near, assert_same_bits, packed, threads
from tests.ops.test_attend import random_picks

FP8 = ops.Format("e4m3")


class Case:
    """Whole sequences. `kind` is "dense", a window's length, or "sparse"."""

    def __init__(self, body, lengths, kind, heads=6, kv_heads=2, width=16, block=16, span=128):
        self.body, self.paged, self.block, self.span = body, Paged(body, lengths), block, span
        self.whole, self.window = self.paged.whole(), kind if isinstance(kind, int) else None
        self.q, self.grad, self.k, self.v, self.index_q, self.index_k = (
            body.randn(sum(lengths), count, width) for count in (heads, heads, kv_heads, kv_heads, kv_heads, 1)
        )
        self.loss_grad = torch.randn(sum(lengths), device=body.device)
        self.at = self.paging(self.whole)
        self.picks = random_picks(self.at, kv_heads, 3, block) if kind == "sparse" else None

    def paging(self, spans):
        return replace(self.paged.paging(spans), span=self.span)

    def attend(self, q, k, v, spans, heads=slice(None), **options):
        if self.picks is None:
            return ops.attention(q, k, v, self.paging(spans), self.window, return_lse=True, **options)
        picks = self.picks[self.paged.rows(spans), heads]
        return ops.block_sparse_attention(q, k, v, picks, self.paging(spans), self.block, return_lse=True, **options)

    def loss(self, index_q, index_k, spans, **options):
        rows, k = self.paged.rows(spans), self.paged.cache(self.k)
        lse = self.attend(self.q[rows], k, k, spans)[1]
        picks = None if self.picks is None else self.picks[rows]
        return block_loss(index_q, index_k, self.q[rows], k, lse, picks, self.paging(spans), self.block, **options)

    def exact_scores(self, q, k):
        """float64 `[heads, rows, rows]`, minus infinity where a query does not look."""
        distance = self.at.positions[:, None] - self.at.positions
        visible = (self.at.sequences[:, None] == self.at.sequences) & (distance >= 0)
        visible = (visible & (distance < (self.window or 1e9))).expand(self.k.shape[1], -1, -1)
        if self.picks is not None:
            visible = visible & (self.picks[..., None] == self.at.positions // self.block).any(2).transpose(0, 1)
        scores = torch.einsum("qhd,khd->hqk", q.double(), spread(k, q.shape[1], 1).double()) / q.shape[2] ** 0.5
        return scores.masked_fill(~spread(visible, q.shape[1], 0), -torch.inf)

    def in_calls(self, calls, heads=slice(None)):
        """out, lse, dQ, dK and dV of some KV heads, from one backward pass for each call."""
        k, v = (self.paged.cache(rows[:, heads]) for rows in (self.k, self.v))
        q, grad = (x.unflatten(1, (self.k.shape[1], -1))[:, heads].flatten(1, 2) for x in (self.q, self.grad))
        sums = tuple(ops.ExactSum.zeros(k.shape, k.device) for _ in "kv")

        def call(spans, rows):
            some = q[rows].requires_grad_()
            out, lse = self.attend(some, k, v, spans, heads, sums=sums)
            out.backward(grad[rows].mT.contiguous().mT if len(calls) > 1 else grad[rows])
            return out.detach(), lse, some.grad

        return *self._by_row(call, calls), *(total.value().transpose(0, 1) for total in sums)

    def loss_in_calls(self, calls):
        index_k = self.paged.cache(self.index_k)
        total = ops.ExactSum.zeros(index_k.shape, index_k.device)

        def call(spans, rows):
            some = self.index_q[rows].requires_grad_()
            loss = self.loss(some, index_k, spans, sums=total)
            loss.backward(self.loss_grad[rows])
            return loss.detach(), some.grad

        return *self._by_row(call, calls), total.value()

    def _by_row(self, call, calls):
        rows = [self.paged.rows(spans) for spans in calls]
        return [torch.cat(each)[torch.cat(rows).argsort()] for each in zip(*map(call, calls, rows), strict=True)]

    def cut(self, step):
        """Calls of `step` positions, late ones first, with the sequences in reverse."""
        lengths = list(enumerate(self.paged.lengths))[::-1]
        firsts = range(0, max(self.paged.lengths), step)[::-1]
        return [{s: range(first, min(first + step, n)) for s, n in lengths if first < n} for first in firsts]


def spread(x, heads, dim):
    return x.repeat_interleave(heads // x.shape[dim], dim)


def leaves(*tensors):
    return [tensor.clone().requires_grad_() for tensor in tensors]


def assert_all_same_bits(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert b.isfinite().all()
        assert_same_bits(a, b)


def sized(body, kind, real):
    """The tiny models' widths, or real ones on a GPU."""
    if not real:
        return Case(body, [135, 1, 9], kind, block=32) if body.interpreted else Case(body, [400, 1, 63, 130], kind)
    if body.device != "cuda":
        pytest.skip("too slow without a GPU")
    return Case(body, [1700, 1, 63, 600], kind, heads=32, width=128, block=128, span=512)


SIZES = pytest.mark.parametrize("real", [False, True], ids=["tiny", "real"])


@SIZES
@pytest.mark.parametrize("kind", ["dense", 5, 140, "sparse"])
def test_gradients_match_float64(body, kind, real):
    case = sized(body, kind, real)
    q, k, v = inputs = leaves(case.q, case.k, case.v)
    out, lse = case.attend(q, case.paged.cache(k), case.paged.cache(v), case.whole)
    q, k, v = wide = leaves(*(x.detach().double() for x in inputs))
    scores = case.exact_scores(q, k)
    exact = torch.einsum("hqk,khd->qhd", scores.softmax(2), spread(v, q.shape[1], 1))
    assert not lse.requires_grad
    assert_near(lse, scores.detach().logsumexp(2).T, body.tolerance / 4)
    expected = torch.autograd.grad(exact, wide, case.grad.double())
    for got, wanted in zip(torch.autograd.grad(out, inputs, case.grad), expected, strict=True):
        assert_near(got, wanted, body.tolerance)


@SIZES
@pytest.mark.parametrize("kind", ["dense", 140, "sparse"])
def test_gradients_keep_their_bits_in_any_calls(body, kind, real):
    case = sized(body, kind, real)
    whole = case.in_calls([case.whole])
    for step, count in [(case.span, 3), (2 * case.span, 8)]:
        with threads(count):
            assert_all_same_bits(case.in_calls(case.cut(step)), whole)
    assert_all_same_bits(case.in_calls(case.cut(case.span - 29))[:3], whole[:3])
    with torch.no_grad():
        caches = case.paged.cache(case.k), case.paged.cache(case.v)
        assert_all_same_bits(case.attend(case.q, *caches, case.whole), whole[:2])


@pytest.mark.parametrize("size", [4, 2, 1])
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_gradients_keep_their_bits_when_groups_are_sharded(body, kind, size):
    width = 128 if body.device == "cuda" else 16
    case = Case(body, [20 * width if body.device == "cuda" else 150, 9], kind, 16, 8, width, block=width)
    shards = [case.in_calls([case.whole], slice(first, first + size)) for first in range(0, 8, size)]
    assert_all_same_bits([torch.cat(each, 1) for each in zip(*shards, strict=True)], case.in_calls([case.whole]))


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_many_small_passes_give_the_bits_of_one(body, kind, monkeypatch):
    if body.device == "cpu":
        pytest.skip("only the kernels have scratch")
    case = sized(body, kind, False)
    calls = [case.whole]
    whole = *case.in_calls(calls), *case.loss_in_calls(calls)
    monkeypatch.setattr("samebits.ops.kernels.key_major.SCRATCH_BYTES", 40_000)
    assert_all_same_bits((*case.in_calls(calls), *case.loss_in_calls(calls)), whole)


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_fp8_caches_get_the_gradients_of_their_unpacked_values(body, kind):
    case = Case(body, [200, 45], kind, width=32)

    def gradients(rounded):
        q, k, v = inputs = leaves(case.q, case.paged.cache(case.k), case.paged.cache(case.v))
        return torch.autograd.grad(case.attend(q, rounded(k), rounded(v), case.whole)[0], inputs, case.grad)

    def unpacked(cache):
        cache.data = ops.unpack(ops.pack(cache, layout))
        return cache

    layout = ops.Format("e4m3", 32)
    assert_all_same_bits(gradients(lambda cache: ops.pack(cache, layout)), gradients(unpacked))


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_each_gradient_alone_and_at_any_scale_has_the_same_bits(body, kind):
    case = Case(body, [150], kind)
    operands = case.q, case.paged.cache(case.k), case.paged.cache(case.v)
    expected = case.in_calls([case.whole])[2:]
    for index, scale in enumerate([2.0**-32, 2.0**32, 2.0**-32]):
        inputs = [x.clone().requires_grad_(i == index) for i, x in enumerate(operands)]
        (got,) = torch.autograd.grad(case.attend(*inputs, case.whole)[0], inputs[index], case.grad * scale)
        assert_same_bits((got.transpose(0, 1) if index else got) / scale, expected[index].to(body.dtype))


def test_a_cache_that_changed_since_the_forward_pass_is_refused(body):
    case = Case(body, [20], "dense")
    k = case.paged.cache(case.k, format=ops.Format("e4m3", 16))
    out = case.attend(*leaves(case.q), k, k, case.whole)[0]
    k.codes.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(case.grad)


@SIZES
@pytest.mark.parametrize(("kind", "layout"), [("dense", None), ("sparse", None), ("sparse", FP8)])
def test_block_loss_matches_float64(body, kind, layout, real):
    case = sized(body, kind, real)
    index_q, index_k = inputs = leaves(case.index_q, case.index_k)
    loss = case.loss(packed(index_q, layout), case.paged.cache(index_k, format=layout), case.whole)
    wide = leaves(*(ops.unpack(packed(x.detach(), layout), torch.float64) for x in inputs))
    teacher = case.exact_scores(case.q, case.k).softmax(2).unflatten(0, (2, -1)).mean(1)
    student = case.exact_scores(*wide).log_softmax(2).masked_fill(teacher == 0, 0)
    exact = (teacher.xlogy(teacher) - teacher * student).sum(2).mean(0)
    assert_near(loss.detach(), exact.detach(), min(body.tolerance, 1e-3))
    expected = torch.autograd.grad(exact, wide, case.loss_grad.double())
    for got, wanted in zip(torch.autograd.grad(loss, inputs, case.loss_grad), expected, strict=True):
        assert_near(got, wanted, body.tolerance)


@SIZES
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_block_loss_keeps_its_bits_in_any_calls(body, kind, real):
    case = sized(body, kind, real)
    whole = case.loss_in_calls([case.whole])
    for step, count in [(case.span, 3), (2 * case.span, 8)]:
        with threads(count):
            assert_all_same_bits(case.loss_in_calls(case.cut(step)), whole)
    assert_all_same_bits(case.loss_in_calls(case.cut(case.span - 29))[:2], whole[:2])
    assert_same_bits(case.loss(case.index_q, case.paged.cache(case.index_k), case.whole), whole[0])


def test_the_teacher_and_the_block_scores_record_no_graph(body):
    case = Case(body, [40], "dense")
    case.q.requires_grad_(), case.k.requires_grad_()
    assert not case.loss(case.index_q, case.paged.cache(case.index_k), case.whole).requires_grad
    assert not ops.block_scores(*leaves(case.index_q, case.paged.cache(case.index_k)), case.at, 16, 1)[0].requires_grad
