import pytest
import torch

from samebits import ops
from tests.helpers import Paged, assert_near, assert_same_bits, threads


def exact_attention(q, k, v, lengths, allowed):
    """`allowed(rows, queries, keys)` says which keys a query may see, besides causality: [kv_heads or 1, n, n]."""
    outs, first = [], 0
    for length in lengths:
        rows, at = slice(first, first + length), torch.arange(length, device=q.device)
        mask = (at <= at[:, None]) & allowed(rows, at[:, None], at)
        scores = torch.einsum("qhgd,khd->hgqk", q[rows].double().unflatten(1, (k.shape[1], -1)), k[rows].double())
        weights = (scores / q.shape[2] ** 0.5).masked_fill(~mask[:, None], -torch.inf).softmax(-1)
        outs.append(torch.einsum("hgqk,khd->qhgd", weights, v[rows].double()).flatten(1, 2))
        first += length
    return torch.cat(outs)


def operands(body, lengths, heads, kv_heads, width):
    return (body.randn(sum(lengths), count, width) for count in (heads, kv_heads, kv_heads))


def random_picks(paging, kv_heads, count, block):
    seen = paging.positions // block + 1
    return ops.topk(torch.rand(len(seen), kv_heads, int(seen.max()), device=seen.device), count, seen)


@pytest.mark.parametrize("window", [None, 5, 300])
def test_attention_matches_float64(body, window):
    lengths = [2200, 1, 63, 111]
    paged = Paged(body, lengths)
    q, k, v = operands(body, lengths, 6, 2, 16)
    exact = exact_attention(q, k, v, lengths, lambda _, query, key: (query - key < (window or 1e9))[None])
    for spans in [{0: range(2000, 2200), 1: range(1), 2: range(63), 3: range(40, 111)}, next(paged.batchings())]:
        rows = paged.rows(spans)
        got = ops.attention(q[rows], paged.cache(k), paged.cache(v), paged.paging(spans), window)
        assert_near(got, exact[rows], body.tolerance)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "window"), [(9, 3, 64, None), (16, 1, 128, None), (2, 2, 16, 700), (20, 1, 32, 9)]
)
def test_attention_gives_the_same_bits_in_any_batch(body, heads, kv_heads, width, window):
    lengths = [9000 if body.device == "cuda" else 900, 1, 63, 257, 300]
    paged = Paged(body, lengths)
    q, k, v = operands(body, lengths, heads, kv_heads, width)
    k, v = paged.cache(k), paged.cache(v)
    whole = ops.attention(q, k, v, paged.paging(paged.whole()), window)
    assert whole.isfinite().all()
    for spans, count in zip(paged.batchings(8), [1, 3, 8] * 3, strict=True):
        with threads(count):
            rows = paged.rows(spans)
            assert_same_bits(ops.attention(q[rows], k, v, paged.paging(spans), window), whole[rows])


def test_fp8_caches_match_their_unpacked_values(body):
    paged, layout = Paged(body, [300, 45]), ops.Format("e4m3", 32)
    q, k, v = operands(body, [300, 45], 4, 2, 32)
    k, v = paged.cache(k, format=layout), paged.cache(v, format=layout)
    for spans in [paged.whole(), next(paged.batchings())]:
        rows, paging = q[paged.rows(spans)], paged.paging(spans)
        assert_same_bits(ops.attention(rows, k, v, paging), ops.attention(rows, ops.unpack(k), ops.unpack(v), paging))
        rest = random_picks(paging, 2, 3, 32), paging, 32
        sparse = ops.block_sparse_attention(rows, k, v, *rest)
        assert_same_bits(sparse, ops.block_sparse_attention(rows, ops.unpack(k), ops.unpack(v), *rest))


def test_narrow_heads_give_the_same_bits_in_any_batch_on_cpu():
    q, k, v = torch.randn(100, 7, 10), torch.randn(1, 128, 10), torch.randn(1, 128, 10)

    def op(span):
        return ops.attention(q[span.start : span.stop], k, v, ops.Paging.build([span], [[0]], 128, "cpu"))

    assert_same_bits(torch.cat([op(range(row, row + 1)) for row in range(100)]), op(range(100)))


def test_pages_before_the_window_match_anything(body):
    paged = Paged(body, [700])
    q, k, v = operands(body, [700], 4, 2, 16)
    paging = paged.paging({0: range(690, 700)})
    before = ops.attention(q[690:], paged.cache(k), paged.cache(v), paging, 100)
    k[:512], v[:512] = torch.nan, torch.nan
    assert_same_bits(ops.attention(q[690:], paged.cache(k), paged.cache(v), paging, 100), before)


@pytest.mark.parametrize(("heads", "block"), [(6, 16), (32, 32)])
def test_block_sparse_attention_matches_float64(body, heads, block):
    lengths = [200, 1, 45]
    paged = Paged(body, lengths)
    q, k, v = operands(body, lengths, heads, 2, 16)
    picks = random_picks(paged.paging(paged.whole()), 2, 3, block)
    exact = exact_attention(
        q, k, v, lengths, lambda rows, _, key: (picks[rows, :, :, None] == key // block).any(2).transpose(0, 1)
    )
    for spans in [paged.whole(), next(paged.batchings())]:
        rows = paged.rows(spans)
        got = ops.block_sparse_attention(
            q[rows], paged.cache(k), paged.cache(v), picks[rows], paged.paging(spans), block
        )
        assert_near(got, exact[rows], body.tolerance)


@pytest.mark.parametrize(
    ("heads", "width", "block"), [(32, 128, 128), (6, 16, 16), pytest.param(6, 128, 128, marks=pytest.mark.slow)]
)
def test_block_sparse_attention_gives_the_same_bits_in_any_batch(body, heads, width, block):
    lengths = [7 * block + 3, 1, 63, 257]
    paged = Paged(body, lengths)
    q, k, v = operands(body, lengths, heads, 2, width)
    k, v, paging = paged.cache(k), paged.cache(v), paged.paging(paged.whole())
    picks = random_picks(paging, 2, 4, block)
    whole = ops.block_sparse_attention(q, k, v, picks, paging, block)
    assert whole.isfinite().all()
    for spans, count in zip(paged.batchings(8), [1, 3, 8] * 3, strict=True):
        with threads(count):
            rows = paged.rows(spans)
            got = ops.block_sparse_attention(q[rows], k, v, picks[rows], paged.paging(spans), block)
        assert_same_bits(got, whole[rows])


@pytest.mark.gpu
def test_a_page_past_element_2_to_the_31_equals_an_early_one():
    q, rows = (torch.randn(100, heads, 128, device="cuda").bfloat16() for heads in (16, 1))
    cache = rows.new_empty(1, 2**24 + 128, 128)
    picks, outs = torch.zeros(100, 1, 1, dtype=torch.int32, device="cuda"), []
    for page in (0, 2**17):
        paging = ops.Paging.build([range(100)], [[page]], 128, "cuda")
        turn = torch.ones(100, 32, device="cuda")
        ops.norm_rope_store([ops.Heads(rows, rope=ops.Rope(turn, turn), out=cache, paging=paging)], rows.dtype)
        scores = ops.block_scores(q, cache, paging, 128, 0)[0]
        sparse = ops.block_sparse_attention(q, cache, cache, picks, paging, 128)
        latent = ops.token_sparse_attention(q, [ops.Keys(cache, paging)], 0.1)
        lightning = ops.token_scores(q, turn[:, :16], cache, paging)[0].tril()
        outs.append([ops.attention(q, cache, cache, paging), sparse, latent, scores, lightning])
        cache[:, :128] = torch.nan
    for early, late in zip(*outs, strict=True):
        assert_same_bits(late, early)


def test_packed_values_beside_plain_keys_equal_their_unpacked_values(body):
    paged, (q, k, v) = Paged(body, [300]), operands(body, [300], 4, 2, 128)
    k, v, paging = paged.cache(k), paged.cache(v, format=ops.Format("e4m3", 128)), paged.paging(paged.whole())
    sparse = random_picks(paging, 2, 2, 128), paging, 128
    for op, rest in (ops.attention, [paging]), (ops.block_sparse_attention, sparse):
        assert_same_bits(op(q, k, v, *rest), op(q, k, ops.unpack(v), *rest))
