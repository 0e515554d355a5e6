"""The pool's memory budget, from the same declarations that allocate it."""

import bisect
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from samebits.layers.batch import State, Window

CPU_BYTES = 1 << 30


@dataclass(frozen=True)
class Sizing:
    """How many pages each window gets. State behind a window is dropped, so a window needs fewer."""

    states: Sequence[State]
    page: int
    max_running: int
    max_batch_tokens: int

    def pages(self, window: Window, tokens: int) -> int:
        pages = -(-tokens // self.page)
        if window is None:
            return pages
        in_use = self.max_running * (window // self.page + 2) + self.max_batch_tokens // self.page
        return min(pages, 2 * in_use)  # and as many again for prefix hits

    def bytes(self, tokens: int) -> int:
        return sum(state.bytes(self.pages(state.window, tokens) * self.page) for state in self.states)

    def choose_tokens(self, wanted: int | None, share: float, max_length: int, device: torch.device) -> int:
        """`wanted`, if it fits. Otherwise what the budget holds, but no more than a full batch of longest sequences."""
        if not 0 < share <= 1:
            raise ValueError(f"memory_share must be above 0 and at most 1, not {share!r}")
        free = _free_bytes(device)
        if wanted is not None:
            if not isinstance(wanted, int) or wanted < 1:
                raise ValueError(f"cache_tokens must be a positive integer, not {wanted!r}")
            if (needed := self.bytes(wanted)) > free:
                raise ValueError(
                    f"cache_tokens={wanted} needs {needed / 2**30:.1f} GiB, and {device} has {free / 2**30:.1f}"
                )
            return wanted
        budget = CPU_BYTES if device.type == "cpu" else share * free
        sizes = range(self.page, self.max_running * max_length + self.page, self.page)
        if not (pages := bisect.bisect_right(sizes, budget, key=self.bytes)):
            raise ValueError(f"a budget of {budget / 2**20:.1f} MiB on {device} does not hold one page of the cache")
        return pages * self.page


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
