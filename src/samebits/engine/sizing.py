"""The pool's memory budget, from the same declarations that allocate it."""

import bisect
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from samebits.layers.batch import SMALL_PAGE, State, Window
from samebits.models.checks import check_count

CPU_BYTES = 1 << 30
# What the pool leaves for scratch and graphs, and for each row's activations: about twice what the slices take.
HEADROOM_BYTES, ROW_BYTES = 2 << 30, 512 << 10


@dataclass(frozen=True)
class Sizing:
    """How many pages each window gets. State behind a window is dropped, so its need follows what is in flight."""

    states: Sequence[State]
    page: int
    sequences: int
    rows: int  # in a step

    def page_for(self, window: Window) -> int:
        return SMALL_PAGE if window is not None and window <= SMALL_PAGE else self.page

    def pages(self, window: Window, tokens: int) -> int:
        page = self.page_for(window)
        pages = -(-tokens // self.page) * self.page // page
        if window is None:
            return pages
        # Each sequence has its window, and may leave two behind for prefix hits: at its prompt's end and at its own.
        return min(pages, self.sequences * (window // page + 2 + 2 * -(-window // page)) + self.rows // page)

    def bytes(self, tokens: int, windowed_only: bool = False) -> int:
        states = (state for state in self.states if state.window is not None or not windowed_only)
        # Each kind of page has a spare.
        return sum(
            (self.pages(s.window, tokens) + 1) * self.page_for(s.window) // s.every * s.row_bytes for s in states
        )

    def choose(self, wanted: int | None, share: float, max_length: int, device: torch.device) -> tuple["Sizing", int]:
        """`wanted` tokens, if they fit; otherwise what the budget holds, up to a batch of the longest sequences."""
        if not 0 < share <= 1:
            raise ValueError(f"memory_share must be above 0 and at most 1, not {share!r}")
        wanted = None if wanted is None else check_count(wanted, "cache_tokens")
        free = _free_bytes(device)
        budget = min(share * free, max(free / 2, free - HEADROOM_BYTES - self.rows * ROW_BYTES))
        sizing, tokens = self.within(CPU_BYTES if device.type == "cpu" else budget, wanted, max_length)
        if not tokens:
            raise ValueError(f"the memory budget on {device} does not hold one page of the cache; raise memory_share")
        if (needed := sizing.bytes(tokens)) > free:
            raise ValueError(
                f"cache_tokens={wanted} needs {needed / 2**30:.1f} GiB, and {device} has {free / 2**30:.1f}"
            )
        return sizing, tokens

    def within(self, budget: float, wanted: int | None, max_length: int) -> tuple["Sizing", int]:
        """Where other state has no window, windows are sized for less in flight until they take 3/4 of the budget."""
        sizes = range(self.page, self.sequences * max_length + self.page, self.page)
        sizing, mixed = self, any(state.window is None for state in self.states)
        while True:
            tokens = wanted or bisect.bisect_right(sizes, budget, key=sizing.bytes) * self.page
            if not mixed or sizing.bytes(tokens, windowed_only=True) <= 0.75 * budget:
                return sizing, tokens
            if sizing.sequences == 1 and sizing.rows <= self.page:
                return sizing, tokens
            rows = min(sizing.rows, max(self.page, sizing.rows * 7 // 8))
            sizing = replace(sizing, sequences=max(1, sizing.sequences * 3 // 4), rows=rows)


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
