import pytest
import torch

from samebits import ops
from tests.helpers import Paged, assert_near, assert_same_bits, packed, threads


def random_picks(seen, count):
    """Without `ops.topk`, which is slow in the interpreter."""
    scores = torch.rand(len(seen), int(seen.max()) + count, device=seen.device)
    best = (scores - (torch.arange(scores.shape[1], device=seen.device) >= seen[:, None]).float()).topk(count).indices
    best = best.sort().values
    return best.where(best < seen[:, None], -1).int()


class Case:
    """MLA, with picks or without, or a window with compressed entries and a sink."""

    def __init__(self, body, lengths, heads, width, rope=0, every=1, window=None, count=None, layout=None):
        self.paged, self.lengths, rows = Paged(body, lengths), lengths, sum(lengths)
        self.width, self.every, self.window, self.layout = width, every, window, layout
        self.q, self.entries, self.recent = (body.randn(rows, n, width + rope) for n in (heads, 1, 1))
        self.sink = torch.randn(heads, device=body.device) if window else None
        self.caches = self.paged.cache(self.recent, 1, layout), self.paged.cache(self.entries, every, layout)
        seen = (self.paged.paging(self.paged.whole()).positions + 1) // every
        self.picks = count and random_picks(seen, count)

    def run(self, spans):
        rows, paging = self.paged.rows(spans), self.paged.paging(spans)
        keys = [ops.Keys(self.caches[0], paging, window=self.window)] if self.window else []
        keys.append(
            ops.Keys(self.caches[1], paging, self.every, picks=None if self.picks is None else self.picks[rows])
        )
        q, rest = self.q[rows][..., : self.width], self.q[rows][..., self.width :]
        return ops.token_sparse_attention(q, keys, 0.1, q_rope=rest if rest.numel() else None, sink=self.sink)

    def exact(self, spans):
        recent, entries = (ops.unpack(packed(x[:, 0], self.layout)).double() for x in (self.recent, self.entries))
        for s, span in spans.items():
            first = sum(self.lengths[:s])
            for position in span:
                row, keys = first + position, entries[first : first + position + 1][self.every - 1 :: self.every]
                if self.picks is not None:
                    keys = keys[self.picks[row][self.picks[row] >= 0]]
                if self.window:
                    keys = torch.cat([recent[first : row + 1][-self.window :], keys])
                weights = (self.q[row].double() @ keys.T * 0.1).exp()
                total = weights.sum(1) + (0 if self.sink is None else self.sink.exp())
                yield weights @ keys[:, : self.width] / total[:, None]


KINDS = {
    "dense": {"rope": 16},
    "picks": {"rope": 8, "count": 40},
    "picks-fp8": {"rope": 16, "count": 40, "layout": ops.Format("e4m3", 16, plain=16)},
    "window-picks": {"every": 4, "window": 24, "count": 20},
    "window-all-fp8": {"every": 128, "window": 128, "layout": ops.Format("e4m3", 16, "e8m0", plain=16)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_token_sparse_attention_matches_float64(body, kind):
    case = Case(body, [2100, 1, 130], 5, 32, **KINDS[kind])
    spans = {0: range(2047, 2049), 1: range(1), 2: range(126, 128)}
    assert_near(case.run(spans), torch.stack(list(case.exact(spans))), body.tolerance)


def test_a_long_prefill_over_packed_keys_matches_float64(body):
    case = Case(body, [20, 9], 2, 32, every=4, window=128, layout=ops.Format("e4m3", 16, "e8m0", plain=16))
    assert_near(case.run(case.paged.whole()), torch.stack(list(case.exact(case.paged.whole()))), body.tolerance)


REAL = {
    "glm": {"rope": 64, "count": 2048},
    "glm-fp8": {"rope": 64, "count": 2048, "layout": ops.Format("e4m3", 128, plain=64)},
    "v3": {"rope": 64},
    "v4": {"every": 4, "window": 128, "count": 512},
    "v4-fp8": {"every": 4, "window": 128, "count": 512, "layout": ops.Format("e4m3", 64, "e8m0", plain=64)},
}


def assert_any_batch_agrees(case):
    whole = case.run(case.paged.whole())
    assert whole.isfinite().all()
    for spans, count in zip(case.paged.batchings(8), [1, 3, 8] * 3, strict=True):
        with threads(count):
            assert_same_bits(case.run(spans), whole[case.paged.rows(spans)])


@pytest.mark.parametrize("kind", KINDS)
def test_token_sparse_attention_gives_the_same_bits_in_any_batch(body, kind):
    assert_any_batch_agrees(Case(body, [400, 1, 63, 130], 5, 64, **KINDS[kind]))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "heads"), [*((kind, 64) for kind in REAL), ("glm", 8), ("v4-fp8", 96)])
def test_real_widths_are_right_and_give_the_same_bits_in_any_batch(kind, heads):
    from tests.conftest import Body

    case = Case(Body("cuda", torch.bfloat16), [4300, 1, 63, 257], heads, 512, **REAL[kind])
    assert_any_batch_agrees(case)
    # Enough rows for the fused kernel, and too few to unpack the cache first.
    assert_same_bits(case.run({0: range(4200, 4230)}), case.run({0: range(4300)})[4200:4230])
    spans = {0: range(4200, 4300), 3: range(30)}
    assert_near(case.run(spans), torch.stack(list(case.exact(spans))), 8e-3)
