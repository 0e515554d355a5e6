import pytest
import torch

from samebits import ops
from samebits.ops import select
from tests.helpers import Paged, assert_near, assert_same_bits, defined, threads


@pytest.mark.parametrize("local", [0, 2])
def test_block_scores_match_float64(monkeypatch, body, local):
    monkeypatch.setattr("samebits.ops.tiles._SCORED_KEYS", 128)
    lengths, block = [150, 1, 45], 16
    paged = Paged(body, lengths)
    q, k = body.randn(196, 3, 32), body.randn(196, 1, 32)
    exact, first = torch.zeros(196, 3, 10, dtype=torch.float64, device=body.device), 0
    for length in lengths:
        for position in range(length):
            products = q[first + position].double() @ k[first : first + position + 1, 0].double().T
            best = torch.stack([keys.amax(1) for keys in products.split(block, 1)], 1)
            best[:, max(0, best.shape[1] - local) :] = torch.inf
            exact[first + position, :, : best.shape[1]] = best
        first += length
    for spans in [paged.whole(), next(paged.batchings())]:
        rows, paging = paged.rows(spans), paged.paging(spans)
        scores, seen = ops.block_scores(q[rows], paged.cache(k), paging, block, local)
        assert seen.tolist() == [position // block + 1 for span in spans.values() for position in span]
        assert_near(defined(scores, seen).nan_to_num(1e9, -7), exact[rows].nan_to_num(0, -7), 1e-6)


@pytest.mark.parametrize(("heads", "width", "block"), [(4, 128, 128), (2, 16, 16)])
def test_block_scores_give_the_same_bits_in_any_batch(body, heads, width, block):
    paged = Paged(body, [1500, 1, 63, 257])
    q, k = body.randn(1821, heads, width), paged.cache(body.randn(1821, 1, width))
    whole = defined(*ops.block_scores(q, k, paged.paging(paged.whole()), block, 1))
    for spans, count in zip(paged.batchings(8), [1, 3, 8] * 3, strict=True):
        with threads(count):
            rows = paged.rows(spans)
            got = defined(*ops.block_scores(q[rows], k, paged.paging(spans), block, 1))
        assert_same_bits(got, whole[rows, :, : got.shape[2]])


@pytest.mark.parametrize(("width", "k"), [(5, 16), (100, 1), (512, 16), (16384, 16), (40000, 300)])
def test_topk_matches_sorting_by_score_then_index(body, width, k):
    scores = (torch.randn(4, 2, width) * 8).round() / 8  # many ties, and both zeros
    scores[0, 0, ::7], scores[1, 1, ::3], scores[2, 0, 1] = torch.inf, -torch.inf, torch.nan
    lengths = [width, width, width // 2 + 1, 0]
    got = ops.topk(body.tensor(scores), k, body.tensor(lengths, torch.int32)).tolist()
    for row, length, answers in zip(scores.nan_to_num(1e9, 1e9).tolist(), lengths, got, strict=True):
        for values, answer in zip(row, answers, strict=True):
            best = sorted(sorted(range(length), key=lambda i, values=values: (-values[i], i))[:k])
            assert answer == best + [-1] * (k - len(best))


def awkward_rows(width):
    normal = torch.randn(width)
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-45, -1e-45, 3.4e38, -3.4e38])
    rows = [
        normal,
        normal.sort().values,
        normal.sort(descending=True).values,
        normal.cumsum(0),
        (normal - 3).relu(),
        (normal * 20).exp(),
        normal * 1e-42,
        1 + torch.randperm(width) * 2.0**-23,
        torch.randint(-(2**31), 2**31, (width,)).int().view(torch.float32),
        torch.full((width,), 0.25),
        normal.where(normal > 3, -torch.inf),
        special[torch.randint(9, (width,))],
        special[torch.randint(2, 7, (width,))].where(normal > 2.5, -0.0),
    ]
    return torch.stack(rows)


def assert_matches_the_reference(scores, k, lengths, device):
    """Past each length lies NaN, which would win."""
    scores = scores.where(torch.arange(scores.shape[1]) < lengths[:, None], torch.nan)
    expected = select._topk.__wrapped__(scores, k, lengths)
    assert_same_bits(ops.topk(scores.to(device), k, lengths.to(device)).cpu(), expected)


@pytest.mark.parametrize(
    ("width", "k"),
    [(500, 16), (2048, 512), (8192, 2048), (9001, 1), (32768, 500), (50257, 20), (131072, 2048), (70000, 8192)],
)
def test_topk_of_awkward_rows_matches_the_reference(body, width, k):
    if body.device == "cpu" and not body.interpreted:
        pytest.skip("this is the reference")
    scores = awkward_rows(width)
    edges = torch.tensor([0, 1, k - 1, k, k + 1, 2 * k + 1, 4 * k - 1, width - 1, width + 1]).repeat(2)
    for lengths in torch.full((13,), width), torch.randint(width, (13,)), edges[:13], edges[5:]:
        assert_matches_the_reference(scores, k, lengths, body.device)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "k"), [(4096, 16), (32768, 2048), (65536, 512)])
def test_topk_of_many_rows_matches_the_reference(width, k):
    scores = torch.cat([awkward_rows(width) for _ in range(60)])
    assert_matches_the_reference(scores, k, torch.randint(2 * width, (len(scores),)), "cuda")


def test_equal_scores_match_the_lowest_indices_in_any_row(body):
    scores = torch.randn(3, 4096)
    scores[1] = 0.25
    assert ops.topk(body.tensor(scores), 2048)[1].tolist() == list(range(2048))


def test_scores_one_bit_apart_match_their_order(body):
    steps = torch.randperm(8192)
    chosen = ops.topk(body.tensor(1 + steps[None] * 2.0**-23), 2048)[0]
    assert sorted(steps[chosen.cpu()].tolist()) == list(range(6144, 8192))


def test_fewer_scores_than_k_match_all_then_padding(body):
    assert ops.topk(body.tensor(torch.randn(1, 249)), 2048)[0].tolist() == [*range(249), *[-1] * 1799]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16384, 131072])
def test_topk_replays_in_a_graph(width):
    scores, lengths = torch.randn(8, 4, width, device="cuda"), torch.full((8,), width, device="cuda").int()
    ops.topk(scores, 16, lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        picks = ops.topk(scores, 16, lengths)
    scores.normal_(), lengths[1::2].fill_(700)
    graph.replay()
    assert_same_bits(picks.cpu(), ops.topk(scores.cpu(), 16, lengths.cpu()))
