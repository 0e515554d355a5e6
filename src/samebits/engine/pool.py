"""The paged pool that holds all the state that layers declare, and the prefix cache in it."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from samebits.engine.pages import Pages
from samebits.engine.request import Request
from samebits.engine.sizing import Sizing
from samebits.layers.batch import State, Window
from samebits.ops.formats import Rows

_CHECKPOINT_TOKENS = 8192  # a window is also favoured this often, so that a new fork recomputes no more


@dataclass
class Lease:
    """One request's pages. For each window, the entries of `tables` before `dropped` are stale."""

    tables: dict[Window, "array[int]"]
    dropped: dict[Window, int]
    published: int  # pages
    forks: set[int]  # page boundaries at which a later prompt is likely to part from this one


class Pool:
    def __init__(self, sizing: Sizing, tokens: int, device: torch.device, prefix_cache: bool) -> None:
        self.page, self.prefix_cache = sizing.page, prefix_cache
        self.tokens = sizing.pages(None, tokens) * self.page
        self.bytes = sizing.bytes(tokens)
        self.pages = {s.window: Pages(sizing.pages(s.window, tokens), sizing.page_for(s.window)) for s in sizing.states}
        self._states, self._device = sizing.states, device
        self.leases: dict[Request, Lease] = {}
        self.cache: dict[State, Rows] = {}
        self.allocate()

    def allocate(self) -> None:
        """Take the memory, unless the pool has it. Each kind of page has a spare at the end, for idle rows."""
        if not self.cache:
            tokens = {window: (pages.count + 1) * pages.size for window, pages in self.pages.items()}
            self.cache = {state: state.allocate(tokens[state.window], self._device) for state in self._states}

    def release(self) -> None:
        self.reset()
        self.cache = {}

    def reset(self) -> None:
        self.pages = {window: Pages(pages.count, pages.size) for window, pages in self.pages.items()}
        self.leases.clear()

    def _first_needed(self, window: Window, position: int) -> int:
        """The first page that a query at `position` reads."""
        return 0 if window is None else max(0, position - window + 1) // self.pages[window].size

    def _digest(self, request: Request, pages: int) -> list[bytes]:
        digests, origin = request.digests, ascii((request.version_number, request.sampling.cache_salt)).encode()
        for i in range(len(digests), pages):
            chain = digests[-1] if digests else hashlib.blake2b(origin).digest()
            chain += request.tokens[i * self.page : (i + 1) * self.page].tobytes()
            digests.append(hashlib.blake2b(chain, digest_size=16).digest())
        return digests[:pages]

    def _longest_hit(self, digests: Sequence[bytes]) -> int:
        """The last page boundary at which every window still has all the pages that it reads."""
        best, present_from = 0, dict.fromkeys(self.pages, 0)
        for end, digest in enumerate(digests, 1):
            for window, pages in self.pages.items():
                if digest not in pages.by_digest:
                    present_from[window] = end
            if present_from.get(None):
                break
            needed = {w: self._first_needed(w, end * self.page) * pages.size for w, pages in self.pages.items()}
            if all(first * self.page <= needed[window] for window, first in present_from.items()):
                best = end
        return best

    def _favour(self, request: Request, boundary: int) -> None:
        """Windows have too few pages to stay cached at every boundary. Keep those that a hit at this one needs."""
        for window, pages in self.pages.items():
            if window is not None:
                first = self._first_needed(window, boundary * self.page) * pages.size // self.page
                for digest in request.digests[first:boundary]:
                    pages.favour(digest)

    def cached(self, request: Request) -> int:
        """How many of its tokens a request would find now."""
        return self._longest_hit(self._digest(request, len(request.tokens) // self.page)) * self.page

    def open(self, request: Request) -> None:
        """Start a lease with the cached prefix. A position whose logits are wanted is always computed."""
        reusable = request.unscored.start if request.unscored else len(request.tokens) - 1
        digests = self._digest(request, reusable // self.page) if self.prefix_cache else []
        hit = self._longest_hit(digests)
        request.computed = hit * self.page
        known = self.pages[None].by_digest if None in self.pages else {}
        matched = next((i for i, digest in enumerate(digests) if digest not in known), len(digests))
        lease = self.leases[request] = Lease({}, {}, hit, {matched, (len(request.prompt_ids) - 1) // self.page})
        self._favour(request, hit)
        for window, pages in self.pages.items():
            first = lease.dropped[window] = self._first_needed(window, request.computed)
            starts = range(first * pages.size, request.computed, pages.size)
            lease.tables[window] = array("i", [0] * first + [pages.share(digests[at // self.page]) for at in starts])

    def room(self, request: Request, window: Window) -> int:
        """The position up to which the request's state for `window` could grow now."""
        return (len(self.leases[request].tables[window]) + self.pages[window].available) * self.pages[window].size

    def holds_windows(self, requests: Sequence[Request]) -> bool:
        """Whether these could all keep their windows between steps."""
        return all(
            len(requests) * (most := window // pages.size + 2) <= pages.count
            or sum(min(most, -(-len(request.tokens) // pages.size)) for request in requests) <= pages.count
            for window, pages in self.pages.items()
            if window is not None
        )

    def reserve(self, request: Request, stop: int) -> bool:
        """Take pages for the positions before `stop`, if there are enough."""
        if enough := all(self.room(request, window) >= stop for window in self.pages):
            self.grow(request, stop)
        return enough

    def grow(self, request: Request, stop: int) -> None:
        for window, table in self.leases[request].tables.items():
            pages = self.pages[window]
            while len(table) * pages.size < stop:
                table.append(pages.take())

    def publish(self, request: Request, stop: int) -> None:
        """Offer the full pages before `stop` to other requests. They are written, or will be by the coming step.

        A layer writes all keys before it reads any, so even a request in the same step may use them. Of small pages, a
        hit needs only the last before a boundary.
        """
        lease = self.leases[request]
        if self.prefix_cache and lease.published < stop // self.page:
            digests = self._digest(request, stop // self.page)
            for window, table in lease.tables.items():
                for i in range(lease.published, len(digests)):
                    self.pages[window].publish(table[(i + 1) * self.page // self.pages[window].size - 1], digests[i])
            for boundary in range(lease.published + 1, len(digests) + 1):
                if boundary in lease.forks or boundary * self.page % _CHECKPOINT_TOKENS == 0:
                    self._favour(request, boundary)
            lease.published = len(digests)

    def slide(self, request: Request) -> None:
        """Let go of the pages that have left their window."""
        lease = self.leases[request]
        for window, table in lease.tables.items():
            if (first := self._first_needed(window, request.computed)) > lease.dropped[window]:
                for page in table[lease.dropped[window] : first]:
                    self.pages[window].release(page)
                lease.dropped[window] = first

    def close(self, request: Request) -> None:
        """The last pages go idle first, so they are evicted first and a prefix outlives its continuations."""
        lease = self.leases.pop(request)
        self._favour(request, lease.published)
        for window, table in lease.tables.items():
            for page in reversed(table[lease.dropped[window] :]):
                self.pages[window].release(page)
        request.computed, request.draft = 0, []
