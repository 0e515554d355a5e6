"""Which rows a step takes, and its seeds. They follow from the run's seed and the step's number alone."""

import hashlib
from functools import lru_cache

import numpy as np


def derived_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def rows_of_step(count: int, batch: int, seed: int, step: int) -> list[int]:
    """Each pass over the `count` rows is shuffled anew, and a step may straddle two passes. Steps count from 0."""
    places = (divmod(place, count) for place in range(step * batch, (step + 1) * batch))
    return [int(_shuffled(count, seed, epoch)[i]) for epoch, i in places]


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    """Sorted by hashes, as a library's shuffle may change with its version."""
    keys = hashlib.shake_128(f"{seed},{epoch}".encode()).digest(8 * count)
    return np.frombuffer(keys, "<u8").argsort(kind="stable")
