import math
from dataclasses import replace

import pytest
import torch

from samebits import ops
from samebits.ops.formats import stand_in
from samebits.ops.lightning_loss import lightning_loss
from tests.conftest import Body
from tests.helpers import assert_near, assert_same_bits, packed, threads
from tests.ops.test_latent import KINDS, REAL, Case, random_picks

FP8, MXFP4 = ops.Format("e4m3", 32), ops.Format("e2m1", 32, "e8m0")
GPU = Body("cuda", torch.bfloat16)


def leaf(rows):
    """The rows as an operand, and the tensor that gets their gradient."""
    if isinstance(rows, torch.Tensor):
        return (rows.clone().requires_grad_(),) * 2
    link = stand_in(rows.shape, rows.dtype, rows.codes.device).requires_grad_()
    return replace(rows, link=link), link


def wide(rows):
    return ops.unpack(rows).double().nan_to_num().requires_grad_()


class Attention(Case):
    """`run` gives results for each row, then the caches' gradients, then any others."""

    def __init__(self, body, *args, span=128, **kwargs):
        super().__init__(body, *args, **kwargs)
        self.span, self.d_out = span, body.randn(*self.q.shape[:2], self.width)
        self.trained = self.caches if self.window else self.caches[1:]

    def keys(self, spans, caches, sums):
        paging = replace(self.paged.paging(spans), span=self.span)
        picks = None if self.picks is None else self.picks[self.paged.rows(spans)]
        last = ops.Keys(caches[-1], paging, self.every, None, picks, sums[-1])
        return [ops.Keys(caches[0], paging, window=self.window, sums=sums[0]), last] if self.window else [last]

    def split(self, q):
        return q[..., : self.width], q[..., self.width :] if q.shape[2] > self.width else None

    def run(self, spans, sums=None, factor=1.0):
        rows = self.paged.rows(spans)
        caches, links = (self.trained, ()) if sums else zip(*map(leaf, self.trained), strict=True)
        both, sinks = self.q[rows].requires_grad_(), [] if self.sink is None else [self.sink.clone().requires_grad_()]
        (q, q_rope), keys = self.split(both), self.keys(spans, caches, sums or [None])
        out, lse = ops.token_sparse_attention(q, keys, 0.1, q_rope=q_rope, sink=[*sinks, None][0], return_lse=True)
        assert not lse.requires_grad
        d_out = (self.d_out[rows] * factor).mT.contiguous().mT
        dq, *rest = torch.autograd.grad(out, [both, *links, *sinks], d_out)
        return [out.detach(), lse, dq], rest[: len(links)], rest[len(links) :]

    def slots(self, s, position, row):
        """For each cache."""
        paging = self.paged.paging({s: range(position, position + 1)})
        slots = paging.slots(0, torch.arange(position + 1, device=self.q.device))
        entries = slots[self.every - 1 :: self.every] // self.every
        if self.picks is not None:
            entries = entries[self.picks[row][self.picks[row] >= 0]]
        return [slots[-self.window :], entries] if self.window else [entries]

    def queries(self, spans):
        places = [(s, position) for s, span in spans.items() for position in span]
        return [self.slots(*place, row) for place, row in zip(places, self.paged.rows(spans), strict=True)]

    def scores(self, q, caches, slots, sink):
        values = torch.cat([cache[0, some] for cache, some in zip(caches, slots, strict=True)])
        return torch.cat([q @ values.T * 0.1, *(each[:, None] for each in sink)], 1), values

    def exact(self, spans):
        rows, caches = self.paged.rows(spans), list(map(wide, self.trained))
        q, sink, out, lse = wide(self.q[rows]), [] if self.sink is None else [wide(self.sink)], [], []
        for query, slots in zip(q, self.queries(spans), strict=True):
            scores, values = self.scores(query, caches, slots, sink)
            out.append(scores.softmax(1)[:, : len(values)] @ values[:, : self.width])
            lse.append(scores.logsumexp(1))
        out, lse = torch.stack(out), torch.stack(lse)
        dq, *rest = torch.autograd.grad(out, [q, *caches, *sink], self.d_out[rows].double())
        return [out.detach(), lse.detach(), dq], rest[: len(caches)], rest[len(caches) :]


class Window(Attention):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.trained = self.trained[:1]

    def keys(self, *args):
        return super().keys(*args)[:1]

    def slots(self, *args):
        return super().slots(*args)[:1]


class Indexer(Attention):
    def __init__(self, body, *args, index=(3, 32, None), **kwargs):
        super().__init__(body, *args, **kwargs)
        (heads, width, self.format), rows = index, len(self.q)
        self.attended, self.index_q = self.trained, body.randn(rows, heads, width)
        self.trained = [self.paged.cache(body.randn(rows, 1, width), self.every, self.format)]
        self.weights, self.d_loss = torch.randn(rows, heads, device=body.device), torch.rand(rows, device=body.device)

    def run(self, spans, sums=None, factor=1.0, shift=0.0):
        rows, keys = self.paged.rows(spans), self.keys(spans, self.attended, [None])
        q, q_rope = self.split(self.q[rows].requires_grad_())
        lse = ops.token_sparse_attention(q, keys, 0.1, q_rope=q_rope, sink=self.sink, return_lse=True)[1] + shift
        (cache, *links), weights = self.trained if sums else leaf(*self.trained), self.weights[rows].requires_grad_()
        index_q, link = leaf(packed(self.index_q[rows], self.format))
        index_keys = keys[-1]._replace(cache=cache, sums=sums and sums[0])
        loss = lightning_loss(index_q, weights, index_keys, q, keys[-1], 0.1, lse, q_rope=q_rope)
        dq, d_weights, none, *rest = torch.autograd.grad(
            loss, [link, weights, q, *links], self.d_loss[rows] * factor, allow_unused=True
        )
        assert none is None
        return [loss.detach(), dq, d_weights], rest, []

    def exact(self, spans):
        rows, caches, losses = self.paged.rows(spans), list(map(wide, self.attended)), []
        leaves = q, weights, k = [
            *map(wide, (packed(self.index_q[rows], self.format), self.weights[rows], *self.trained))
        ]
        for i, slots in enumerate(self.queries(spans)):
            scores, values = self.scores(self.q[rows[i]].double(), caches, slots, [self.sink] if self.window else [])
            taught = scores.detach().softmax(1)[:, len(values) - len(slots[-1]) : len(values)].sum(0)
            learnt = (weights[i] @ (q[i] @ k[0, slots[-1]].T).relu() / math.sqrt(q[i].numel())).log_softmax(0)
            losses.append(torch.nn.functional.kl_div(learnt, taught / taught.sum(), reduction="sum"))
        dq, d_weights, dk = torch.autograd.grad(torch.stack(losses), leaves, self.d_loss[rows].double())
        return [torch.stack(losses).detach(), dq, d_weights], [dk], []


def assert_right(case, spans, tolerance, **options):
    for got, exact in zip(case.run(spans, **options), case.exact(spans), strict=True):
        for a, b in zip(got, exact, strict=True):
            assert_near(a, b, tolerance)


def assert_any_cut_agrees(case):
    """Against one call: spans one at a time, backwards; sequences reordered and cut in two; rows cut anywhere."""
    whole, lengths = case.paged.whole(), case.lengths
    by_row, by_entry, others = case.run(whole)
    assert all(each.isfinite().all() for each in (*by_row, *by_entry))
    singly = [{s: span[first : first + case.span]} for s, span in whole.items() for first in span[:: case.span]]
    backwards = dict(reversed(whole.items()))
    halves = [{0: range(case.span, lengths[0])}, {**backwards, 0: range(case.span)}]
    for calls, count in (singly[::-1], 3), (halves, 8):
        sums = [ops.ExactSum.zeros(each.shape, case.q.device) for each in case.trained]
        with threads(count):
            for spans in calls:
                for got, expected in zip(case.run(spans, sums)[0], by_row, strict=True):
                    assert_same_bits(got, expected[case.paged.rows(spans)])
        for total, expected in zip(sums, by_entry, strict=True):
            assert_same_bits(total.value(expected.dtype), expected)
    for got, expected in zip(case.run(backwards)[2], others, strict=True):
        assert_same_bits(got, expected)
    for spans in case.paged.batchings(2):
        for got, expected in zip(case.run(spans)[0], by_row, strict=True):
            assert_same_bits(got, expected[case.paged.rows(spans)])


# With these counts, the GPU sums the first span's picks key by key, and scatters the later ones.
SMALL = {**KINDS, "picks": {"rope": 8, "count": 70}}
INDEXED = {
    "dense": {"rope": 16},
    "picks-fp8": {**KINDS["picks-fp8"], "count": 70, "index": (16, 32, FP8)},
    "window-picks-mxfp4": {**KINDS["window-picks"], "index": (5, 64, MXFP4)},
}
SOME = {0: range(254, 258), 1: range(1), 2: range(126, 128)}


@pytest.mark.parametrize("kind", SMALL)
def test_attention_gradients_match_float64(body, kind):
    assert_right(Attention(body, [260, 1, 130], 5, 32, **SMALL[kind]), SOME, 2 * body.tolerance)


def test_a_lone_window_has_gradients_that_match_float64_under_any_cut(body):
    case = Window(body, [260, 1, 130], 5, 32, window=24)
    assert_right(case, SOME, 2 * body.tolerance)
    if not body.interpreted:
        assert_any_cut_agrees(case)


@pytest.mark.parametrize("kind", INDEXED)
def test_lightning_loss_and_its_gradients_match_float64(body, kind):
    assert_right(Indexer(body, [260, 1, 130], 5, 32, **INDEXED[kind]), SOME, 2 * body.tolerance)


@pytest.mark.parametrize("make", [Attention, Indexer])
def test_kernels_with_scratch_for_one_query_match_float64(body, make, monkeypatch):
    if body.device == "cpu" and not body.interpreted:
        pytest.skip("the references have no scratch")
    for name in "latent_backward.CHUNK", "latent_plan.TERM", "lightning_loss.CHUNK", "lightning_loss.KEPT":
        monkeypatch.setattr(f"samebits.ops.kernels.{name}_BYTES", 1)
    case = make(body, [260, 1, 130], 5, 32, **KINDS["window-picks"])
    assert_right(case, {0: range(127, 129), 1: range(1), 2: range(20, 22)}, 2 * body.tolerance)


def test_gradients_match_float64_before_there_is_any_entry(body):
    case, spans = Attention(body, [5], 5, 32, **KINDS["window-all-fp8"]), {0: range(5)}
    (by_row, (recent, entries), _), exact = case.run(spans), case.exact(spans)
    assert_near(by_row[2], exact[0][2], 2 * body.tolerance)
    assert_near(recent, exact[1][0], 2 * body.tolerance)
    assert not entries.any()


@pytest.mark.parametrize("kind", SMALL)
def test_attention_gradients_keep_their_bits_under_any_cut(body, kind):
    assert_any_cut_agrees(Attention(body, [300, 1, 130], 5, 32, **SMALL[kind]))


@pytest.mark.parametrize("kind", INDEXED)
def test_lightning_loss_keeps_its_bits_under_any_cut(body, kind):
    assert_any_cut_agrees(Indexer(body, [300, 1, 130], 5, 32, **INDEXED[kind]))


@pytest.mark.parametrize("make", [Attention, Indexer])
def test_gradients_follow_the_scale_of_the_loss(body, make):
    case = make(body, [260, 1, 130], 5, 32, **KINDS["window-picks"])
    by_row, by_entry, _ = case.run(SOME)
    for factor in 2.0**-30, 2.0**30:
        scaled = case.run(SOME, factor=factor)
        for got, expected in zip([scaled[0][2], *scaled[1]], [by_row[2], *by_entry], strict=True):
            assert_near(got / factor, expected.double(), 1e-6)


def test_a_teacher_whose_weights_all_underflow_is_still_normalised(body):
    case = Indexer(body, [260, 1, 130], 5, 32, **KINDS["window-picks"])
    assert_right(case, SOME, max(1e-4, 2 * body.tolerance), shift=200.0)


def test_recording_gradients_changes_no_forward_bit(body):
    case = Attention(body, [260, 1, 130], 5, 32, **KINDS["window-picks"])
    (out, lse, _), keys = case.run(SOME)[0], case.keys(SOME, case.trained, [None])
    assert_same_bits(out, Case.run(case, SOME))
    plain = ops.token_sparse_attention(case.q[case.paged.rows(SOME)], keys, 0.1, sink=case.sink, return_lse=True)
    assert_same_bits(lse, plain[1])


def test_a_cache_that_changed_since_the_forward_pass_is_refused(body):
    case = Attention(body, [9], 2, 32)
    out = ops.token_sparse_attention(case.q.requires_grad_(), case.keys({0: range(9)}, case.trained, [None]), 0.1)
    case.trained[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(case.d_out)


LARGE = {**REAL, "v4-128": {"every": 128, "window": 128}}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", LARGE)
def test_real_widths_have_right_gradients_under_any_cut(kind):
    case = Attention(GPU, [7300, 1, 257], 128 if kind == "v3" else 64, 512, span=512, **LARGE[kind])
    assert_right(case, {0: range(7140, 7200), 1: range(1), 2: range(100, 140)}, 8e-3)
    assert_any_cut_agrees(case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "heads", "layout"), [("glm", 32, FP8._replace(group=128)), ("v4-fp8", 64, MXFP4), ("v3", 64, None)]
)
def test_real_widths_have_a_right_lightning_loss_under_any_cut(kind, heads, layout):
    case = Indexer(GPU, [7300, 1, 257], 64, 512, span=512, index=(heads, 128, layout), **REAL[kind])
    assert_right(case, {0: range(7140, 7200), 1: range(1), 2: range(100, 140)}, 8e-3)
    assert_any_cut_agrees(case)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [REAL["v3"], {"window": 128}])
def test_lists_that_several_programs_share_have_right_gradients_under_any_cut(kind):
    case = Attention(GPU, [8400, 1, 257], 64, 512, span=512, **kind)
    assert_right(case, {0: range(8188, 8196)}, 8e-3)
    assert_any_cut_agrees(case)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [None, 2048])
def test_the_end_of_the_longest_sequence_has_right_gradients_under_any_cut(count, monkeypatch):
    case, end = Attention(GPU, [131072], 1, 512, 64, span=512), range(131072 - 1536, 131072)
    case.q, case.d_out = GPU.randn(len(end), 64, 576), GPU.randn(len(end), 64, 512)
    case.picks = count and random_picks(GPU.tensor(end, torch.int32) + 1, count)
    monkeypatch.setattr(case.paged, "rows", lambda spans: GPU.tensor(spans[0], torch.int64) - end.start)
    assert_right(case, {0: end[510:514]}, 8e-3)
    sums = [ops.ExactSum.zeros(case.trained[0].shape, "cuda")]
    for part in end[512:], end[:512]:
        case.run({0: part}, sums)
    assert_same_bits(sums[0].value(GPU.dtype), case.run({0: end})[1][0])
