"""The `k` best of a row that sits in registers, by searching for a cut-off that `k` scores reach.

Scores are compared as floats, so -0 equals +0. `~(scores < x)` lets NaN reach every `x`, as infinity does.
"""

import triton
import triton.language as tl

GUESSES = tl.constexpr(16)  # twice what smoothly distributed scores need on average


@triton.jit
def choose(scores: tl.tensor, length: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which of the first `length` scores are among the `k` best, and how many such come before each."""
    live = tl.arange(0, scores.shape[0]) < length
    scores = tl.where(live, scores, -float("inf"))
    cutoff, tied = _cutoff(scores, length, k)
    chosen = live & ~(scores < cutoff)
    if tied:
        above = _above(scores, cutoff)
        chosen &= above | (tl.cumsum((chosen & ~above).to(tl.int32), 0) <= k - _count(above))
    return chosen, tl.cumsum(chosen.to(tl.int32), 0) - 1


@triton.jit
def choose_among_many(scores: tl.tensor, length: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`choose` for more than `k` scores, padded with -inf. It packs 32 flags in a word, as long scans are slow."""
    cutoff, tied = _cutoff(scores, length, k)
    words = _pack(~(scores < cutoff))
    if tied:
        above = _pack(_above(scores, cutoff))
        ties, words = words ^ above, above
        wanted = k - tl.sum(_ones(above)) - _ones_before(ties)
        for taken in range(32):
            words |= tl.where(taken < wanted, ties & -ties, 0)
            ties &= ties - 1
    so_far = words[:, None] << (31 - tl.arange(0, 32)[None, :])  # a score's own flag is the sign
    rank = (_ones_before(words) - 1)[:, None] + _ones(so_far)
    return (so_far < 0).reshape(scores.shape), rank.reshape(scores.shape)


@triton.jit
def _cutoff(scores: tl.tensor, length: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A value that the `k` best reach, and whether others tie with it. Scores past `length` must be -inf."""
    low, high = tl.full((), -float("inf"), tl.float32), tl.full((), float("inf"), tl.float32)
    reach_low, reach_high = length + tl.zeros((), tl.int32), tl.zeros((), tl.int32)

    # Interpolate between the bounds. The first range leaves out scores that force or forbid a choice.
    ordinary = tl.where(tl.abs(scores) < 1e30, scores, float("nan"))
    least, most = tl.min(ordinary), tl.max(ordinary)
    guesses, caution = tl.zeros((), tl.int32), tl.full((), 1.0, tl.float32)
    while (reach_low > k) & (least < most) & (guesses < GUESSES):
        # Scores are evenly spread only within a narrow range, so guesses lean to the middle until `low` has moved.
        share = (reach_low - k).to(tl.float32) / (reach_low - reach_high).to(tl.float32)
        guess = least + (most - least) * (share + (0.5 - share) * caution)
        reach = _count(~(scores < guess))
        if reach >= k:
            low, least, reach_low = guess, guess, reach
        else:
            high, most, reach_high = guess, guess, reach
        guesses += 1
        caution = tl.where(reach_low < length, tl.maximum(0.4 * caution, 0.1), 1.0)

    # Bisect on the bits, which takes at most 32 steps. A bound moves on to the nearest score, so ties take few.
    while (reach_low > k) & (low < high):
        guess = _between(low, high)
        reach = _count(~(scores < guess))
        if reach >= k:
            low, reach_low = tl.min(tl.where(scores >= guess, scores, high)), reach
        else:
            high = tl.max(tl.where(scores < guess, scores, low))
    return low, reach_low > k


@triton.jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The middle one of the floats that are above `low` and at most `high`. Adding zero turns -0 into +0."""
    a, b = _ordered((low + 0.0).to(tl.int32, bitcast=True)), _ordered(high.to(tl.int32, bitcast=True))
    return _ordered((a | b) - ((a ^ b) >> 1)).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """From the bits of floats to integers in their order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _above(scores: tl.tensor, cutoff: tl.tensor) -> tl.tensor:
    return tl.where(cutoff < float("inf"), ~(scores <= cutoff), False)


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    """Floats add faster within a thread, which holds four neighbours, and integers add faster across threads."""
    if flags.shape[0] >= 1024:
        flags = tl.sum(tl.where(flags, 1.0, 0.0).reshape(flags.shape[0] // 4, 4), 1)
    return tl.sum(flags.to(tl.int32))


@triton.jit
def _pack(flags: tl.tensor) -> tl.tensor:
    words = tl.sum(tl.where(flags.reshape(flags.shape[0] // 32, 32), 1 << tl.arange(0, 32)[None, :], 0), 1)
    # The sum leaves a copy of each word in eight threads. Gathering deals them out, one to a thread.
    return tl.gather(words, tl.arange(0, words.shape[0]), 0)


@triton.jit
def _ones(words: tl.tensor) -> tl.tensor:
    """The number of set bits, in the form that LLVM turns into one instruction."""
    x = words.to(tl.uint32, bitcast=True)
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _ones_before(words: tl.tensor) -> tl.tensor:
    return tl.cumsum(_ones(words), 0) - _ones(words)
