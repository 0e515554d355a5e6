"""The pool's memory budget, from the same declarations that allocate it."""

import bisect
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from samebits.layers.batch import SMALL_PAGE, State, Window

CPU_BYTES = 1 << 30


@dataclass(frozen=True)
class Sizing:
    """How many pages each window gets. State behind a window is dropped, so a window needs fewer."""

    states: Sequence[State]
    page: int
    max_running: int
    max_batch_tokens: int

    def page_for(self, window: Window) -> int:
        return SMALL_PAGE if window is not None and window <= SMALL_PAGE else self.page

    def pages(self, window: Window, tokens: int) -> int:
        page = self.page_for(window)
        pages = -(-tokens // self.page) * self.page // page
        if window is None:
            return pages
        in_use = self.max_running * (window // page + 2) + self.max_batch_tokens // page
        return min(pages, 2 * in_use)  # and as many again for prefix hits

    def bytes(self, tokens: int, windowed_only: bool = False) -> int:
        states = (state for state in self.states if state.window is not None or not windowed_only)
        return sum(self.pages(s.window, tokens) * self.page_for(s.window) // s.every * s.row_bytes for s in states)

    def choose(self, wanted: int | None, share: float, max_length: int, device: torch.device) -> tuple["Sizing", int]:
        """`wanted` tokens, if they fit; otherwise what the budget holds, up to a full batch of the longest sequences.

        Where other state has no window, windows are sized for fewer sequences until they take at most half the budget.
        """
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
            return self, wanted
        budget = CPU_BYTES if device.type == "cpu" else share * free
        sizes = range(self.page, self.max_running * max_length + self.page, self.page)
        sizing, mixed = self, any(state.window is None for state in self.states)
        while True:
            pages = bisect.bisect_right(sizes, budget, key=sizing.bytes)
            if (
                not mixed
                or sizing.max_running == 1
                or sizing.bytes(pages * self.page, windowed_only=True) <= budget / 2
            ):
                break
            sizing = replace(sizing, max_running=sizing.max_running // 2)
        if not pages:
            raise ValueError(f"a budget of {budget / 2**20:.1f} MiB on {device} does not hold one page of the cache")
        return sizing, pages * self.page


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
