import pytest
import torch

from samebits import ops
from tests.helpers import Paged, assert_near, assert_same_bits, defined, packed, threads

FP8, MXFP4 = ops.Format("e4m3", 128), ops.Format("e2m1", 32, "e8m0")


@pytest.mark.parametrize(("heads", "every", "layout"), [(3, 1, None), (32, 1, FP8), (16, 4, MXFP4), (16, 4, FP8)])
def test_token_scores_match_float64(monkeypatch, body, heads, every, layout):
    monkeypatch.setattr("samebits.ops.tiles._SCORED_KEYS", 128)
    paged = Paged(body, [600, 1, 45])
    q, k, weights = body.randn(646, heads, 128), body.randn(646, 1, 128), torch.randn(646, heads, device=body.device)
    spans = {0: range(590, 600), 1: range(1), 2: range(2, 9)}
    rows, paging = paged.rows(spans), paged.paging(spans)
    scores, seen = ops.token_scores(
        packed(q[rows], layout), weights[rows], paged.cache(k, every, layout), paging, every, range(3, 18)
    )
    assert seen.tolist() == [(position + 1) // every for span in spans.values() for position in span][3:]

    wide_q, wide_k = (ops.unpack(packed(x, layout), torch.float32).double() for x in (q, k[:, 0]))
    exact = torch.zeros_like(scores, dtype=torch.float64)
    for i, (row, position) in enumerate(zip(rows[3:], paging.positions[3:], strict=True)):
        keys = wide_k[row - position : row + 1][every - 1 :: every]
        exact[i, : len(keys)] = weights[row].double() @ (wide_q[row] @ keys.T).relu()
    # Hopper adds FP8 products with fewer bits than fp32 has.
    assert_near(defined(scores, seen), exact, 1e-3 if layout and body.device == "cuda" else 2e-6)


@pytest.mark.parametrize("rows", [1, 40])
def test_mxfp4_scores_match_float64_when_blocks_differ_widely(body, rows):
    """Within a vector, by more than FP8's range. With 40 rows, a GPU lines up the keys first."""
    paged, sizes = Paged(body, [300]), torch.tensor([1.0, 2.0**-5, 2.0**-13, 0.0], device=body.device)
    q, k = body.randn(rows, 8, 128), body.randn(300, 1, 128)
    k *= sizes[torch.rand(300, 1, 4).argsort(2)].repeat_interleave(32, 2) * 2.0 ** torch.randint(-9, 9, (300, 1, 1)).to(
        sizes
    )
    weights, paging = torch.rand(rows, 8, device=body.device), paged.paging({0: range(300 - rows, 300)})
    scores, _ = ops.token_scores(packed(q, MXFP4), weights, paged.cache(k, 1, MXFP4), paging)
    wide_q, wide_k = (ops.unpack(packed(x, MXFP4), torch.float32).double() for x in (q[-1], k[:, 0]))
    norms = wide_k.norm(dim=1)
    assert_near(scores[-1] / norms, weights[-1].double() @ (wide_q @ wide_k.T).relu() / norms, 1e-3)


@pytest.mark.parametrize(
    ("heads", "every", "layout"),
    [(32, 1, None), (32, 1, FP8), (64, 4, MXFP4), (64, 4, FP8), (32, 1, MXFP4), (64, 4, None), (3, 1, FP8)],
)
def test_token_scores_give_the_same_bits_in_any_batch(body, heads, every, layout):
    paged = Paged(body, [900, 1, 63, 257])
    q, weights = body.randn(1221, heads, 128), torch.randn(1221, heads, device=body.device)
    k = paged.cache(body.randn(1221, 1, 128), every, layout)
    whole = defined(*ops.token_scores(packed(q, layout), weights, k, paged.paging(paged.whole()), every))
    for spans, count in zip(paged.batchings(8), [1, 3, 8] * 3, strict=True):
        with threads(count):
            rows = paged.rows(spans)
            got = defined(*ops.token_scores(packed(q[rows], layout), weights[rows], k, paged.paging(spans), every))
        assert_same_bits(got, whole[rows, : got.shape[1]])


def test_selection_in_chunks_equals_the_top_of_all_scores(body):
    length = 14000 if body.device == "cuda" else 2500
    paged = Paged(body, [length, 249])
    q, weights = body.randn(length + 249, 2, 16), torch.randn(length + 249, 2, device=body.device)
    operands = q, weights, paged.cache(body.randn(length + 249, 1, 16)), paged.paging(paged.whole())
    scores, seen = ops.token_scores(*operands)
    picks = ops.select_tokens(*operands, 2048)
    assert_same_bits(picks, ops.topk(scores, 2048, seen))
    assert picks[-1].tolist() == [*range(249), *[-1] * 1799]


def test_fp8_block_scores_match_their_unpacked_values_in_any_batch(body):
    paged, layout = Paged(body, [500, 45]), ops.Format("e4m3")
    q, k = body.randn(545, 4, 128), paged.cache(body.randn(545, 1, 128), format=layout)
    paging = paged.paging(paged.whole())
    whole = defined(*ops.block_scores(ops.pack(q, layout), k, paging, 128, 0))
    assert_near(
        whole, defined(*ops.block_scores(ops.unpack(ops.pack(q, layout)), ops.unpack(k), paging, 128, 0)).double(), 1e-3
    )
    for spans in [] if body.interpreted else paged.batchings():
        got = defined(*ops.block_scores(ops.pack(q[paged.rows(spans)], layout), k, paged.paging(spans), 128, 0))
        assert_same_bits(got, whole[paged.rows(spans), :, : got.shape[2]])


def test_selection_records_no_graph(body):
    paged = Paged(body, [20])
    q, k, weights = body.randn(20, 2, 16), paged.cache(body.randn(20, 1, 16)), torch.randn(20, 2, device=body.device)
    operands = q.requires_grad_(), weights.requires_grad_(), k.requires_grad_(), paged.paging(paged.whole())
    assert not ops.token_scores(*operands)[0].requires_grad
    assert ops.select_tokens(*operands, 4).shape == (20, 4)
