import contextlib
import random

import torch

from samebits import ops
from samebits.ops.formats import planes


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    differ = a.contiguous().view(torch.uint8) != b.contiguous().view(torch.uint8)
    assert not differ.any(), f"{int(differ.sum())} of {differ.numel()} bytes differ"


def assert_near(got, exact, tolerance):
    assert got.shape == exact.shape
    error = float((got.double() - exact).norm() / exact.norm())
    assert error < tolerance, f"relative error {error:.2e}"


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_same_bits_in_any_batch(op, *rows, sizes=(1, 3, 16, 17, 64, 255)):
    """`op` of all the rows equals `op` of shuffled subsets of them, at 1, 3 and 8 threads."""
    whole = op(*rows)
    for size, count in zip(sizes, [1, 3, 8] * len(sizes), strict=False):
        some = torch.randperm(len(rows[0]))[:size].to(rows[0].device)
        with threads(count):
            assert_same_bits(op(*(tensor[some] for tensor in rows)), whole[some])


def defined(scores, lengths):
    return scores.where(
        torch.arange(scores.shape[-1], device=scores.device) < lengths.view(-1, *[1] * (scores.ndim - 1)), 0
    )


def packed(x, format):
    return x if format is None else ops.pack(x, format)


class Paged:
    """Sequences in shuffled pages, among slots full of NaN."""

    def __init__(self, body, lengths, page_size=128):
        self.body, self.lengths, self.page_size = body, lengths, page_size
        counts = [-(-length // page_size) for length in lengths]
        free = random.Random(0).sample(range(1, sum(counts) + 3), sum(counts))
        self.pages = [[free.pop() for _ in range(count)] for count in counts]
        self.slots = (sum(counts) + 3) * page_size

    def paging(self, spans):
        """`spans` maps a sequence to a range of its positions."""
        return ops.Paging.build(list(spans.values()), [self.pages[s] for s in spans], self.page_size, self.body.device)

    def whole(self):
        return {s: range(length) for s, length in enumerate(self.lengths)}

    def rows(self, spans):
        """Where `spans` lie among the rows of `whole`."""
        rows = [sum(self.lengths[:s]) + position for s, span in spans.items() for position in span]
        return torch.tensor(rows, device=self.body.device)

    def cache(self, rows, every=1, format=None):
        """`[all rows, heads, width]` as a cache, which keeps the last of each `every`."""
        paging = self.paging(self.whole())
        kept = paging.positions % every == every - 1
        cache = rows.new_full((rows.shape[1], self.slots // every, rows.shape[2]), torch.nan)
        cache.index_copy_(1, paging.row_slots[kept] // every, rows[kept].transpose(0, 1))
        return packed(cache, format)

    def batchings(self, count=6):
        """Decode steps, and random chunks of random sequences."""
        rng = random.Random(1)
        yield {s: range(length - 1, length) for s, length in enumerate(self.lengths)}
        for attempt in range(count):
            spans = {}
            for s in rng.sample(range(len(self.lengths)), rng.randint(1, len(self.lengths))):
                first = rng.randrange(self.lengths[s])
                spans[s] = range(first, first + 1 if attempt % 2 else rng.randint(first + 1, self.lengths[s]))
            yield spans


def poison(engine):
    """NaN in every page: all bits set is NaN in each of the formats that have one."""
    for state in engine._pool.cache.values():
        for plane in planes(state):
            plane.view(torch.uint8).fill_(255)


def random_prompts(lengths, vocabulary=512, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(vocabulary) for _ in range(length)] for length in lengths]


def assert_same_rollouts(got, expected):
    assert [rollout.token_ids for rollout in got] == [rollout.token_ids for rollout in expected]
    for a, b in zip(got, expected, strict=True):
        assert_same_bits(a.logprobs, b.logprobs)


def assert_scoring_agrees(model, rollouts):
    scores = model.logprobs([r.prompt_ids + r.token_ids for r in rollouts], [r.temperature for r in rollouts])
    for rollout, score in zip(rollouts, scores, strict=True):
        assert_same_bits(score[len(rollout.prompt_ids) - 1 :], rollout.logprobs)
